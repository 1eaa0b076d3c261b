"""Finds a model's files in a folder or on the hub, and downloads only those that it needs."""

import json
from typing import Any, NamedTuple

from etils import epath

from dam_jax.errors import InputError
from dam_jax.models.weights import peft_adapters, tensor_files

CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
_INDEX = WEIGHTS + ".index.json"
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_NO_ACCESS = 401, 403
_HUB_NAMES = {
    **{name: f"google-t5/{name}" for name in ("t5-small", "t5-base", "t5-large")},
    **{name: f"google-bert/{name}" for name in ("bert-base-cased", "bert-base-uncased")},
    **{name: f"FacebookAI/{name}" for name in ("roberta-base", "xlm-roberta-base")},
    **{name: f"distilbert/{name}" for name in ("distilbert-base-uncased", "distilgpt2")},
    "bert-base-multilingual-cased": "google-bert/bert-base-multilingual-cased",
    "gpt2": "openai-community/gpt2",
    **{name: f"facebook/{name}" for name in ("bart-base", "bart-large")},
}


class Files(NamedTuple):
    name: str  # a folder, or else a name on the hub
    base: "Files | None" = None  # a PEFT adapter's base model, which supplies any file that the adapter lacks
    config_path: epath.Path | None = None  # if it is known already, which saves a request to the hub

    def need(self, file: str) -> epath.Path:
        if (path := self.find(file)) is None:
            raise InputError(f"the model {self.name} has no {file}")
        return path

    def config(self) -> dict[str, Any]:
        return self._json(CONFIG)

    def _json(self, file: str) -> dict[str, Any]:
        path = self.need(file)
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"cannot read the model {self.name}: {error}") from error

    def tensors(self) -> dict[str, Any]:
        """Reads a single file or all shards, and merges a PEFT adapter."""
        if self.base:
            adapter = tensor_files.mapped(self.need(peft_adapters.WEIGHTS))
            return peft_adapters.merged(self.base.tensors(), adapter, self._json(peft_adapters.CONFIG), self.name)
        if whole := self.find(WEIGHTS):
            return tensor_files.mapped(whole)
        if index := self.find(_INDEX):
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return {name: tensor for shard in shards for name, tensor in tensor_files.mapped(self.need(shard)).items()}
        if self._is_folder and not any(map(self.find, _PICKLED)):
            raise InputError(f"the model {self.name} has no {WEIGHTS}")
        raise InputError(
            f"the model {self.name} has no {WEIGHTS}, and pickled weights are never opened, since they can run code; "
            "save it as safetensors with transformers' save_pretrained"
        )

    @property
    def _is_folder(self) -> bool:
        return epath.Path(self.name).is_dir()

    def find(self, file: str, if_reachable: bool = False) -> epath.Path | None:
        """With `if_reachable`, a file that is not cached counts as missing if the hub cannot be reached."""
        if file == CONFIG and self.config_path:
            return self.config_path
        if self._is_folder:
            found = path if (path := epath.Path(self.name, file)).is_file() else None
        else:
            found = _download(self.name, file, if_reachable)
        return found or (self.base and self.base.find(file, if_reachable))


def at(name: str) -> Files:
    """The files of a model, or of an adapter together with its base model."""
    files = Files(name)
    config_path = files.find(CONFIG, if_reachable=True)
    if config_path or not files.find(peft_adapters.CONFIG, if_reachable=True):
        return files._replace(config_path=config_path)
    return Files(name, Files(peft_adapters.base_of(files._json(peft_adapters.CONFIG), name)))


def _download(name: str, file: str, if_reachable: bool) -> epath.Path | None:
    """None if the hub, or its cache, says that the model lacks the file."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    repository = _HUB_NAMES.get(name, name)
    try:
        return epath.Path(hub.hf_hub_download(repository, file))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        if hub.try_to_load_from_cache(repository, file) is not None:  # it remembers files that do not exist
            return None
        # A mirror of the hub reports a missing file with a bare 404, which the client treats as a connection failure.
        if _status(error) == 404 or (if_reachable and _status(error) not in _NO_ACCESS):
            return None
        raise _failure(
            name, error, f"the hub cannot be reached for its {file}, which is not in the cache; check the network"
        ) from error
    except Exception as error:  # the hub's client and its HTTP library share no base class
        raise _failure(name, error, f"the hub did not provide it ({type(error).__name__})") from error


def _status(error: Exception) -> int | None:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((each.status_code for each in responses if each is not None), None)


def _failure(name: str, error: Exception, cause: str) -> InputError:
    from huggingface_hub import errors

    login = "run `hf auth login`, or set HF_TOKEN to a token that may read it"
    if isinstance(error, errors.GatedRepoError) or _status(error) == 403:
        return InputError(f"the model {name} is gated; ask for access on its page, and then {login}")
    if _status(error) == 401:  # the hub answers alike for a private model and a missing one
        cause = f"the hub has no such public model; if it is private, {login}"
    return InputError(f"unknown model {name}: no such folder, and {cause}")
