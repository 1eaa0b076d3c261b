"""Finds a model's files in a folder or on the hub, and downloads only those that it needs."""

import json
from typing import Any, NamedTuple

from etils import epath

from dam_jax.errors import InputError
from dam_jax.models.weights import tensor_files

CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
_INDEX = WEIGHTS + ".index.json"
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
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

    def need(self, file: str) -> epath.Path:
        if (path := self.find(file)) is None:
            raise InputError(f"the model {self.name} has no {file}")
        return path

    def config(self) -> dict[str, Any]:
        path = self.need(CONFIG)
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"cannot read the model {self.name}: {error}") from error

    def tensors(self) -> dict[str, Any]:
        """From one file, or from its shards."""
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

    def find(self, file: str) -> epath.Path | None:
        if not self._is_folder:
            return _download(self.name, file)
        return path if (path := epath.Path(self.name, file)).is_file() else None


def _download(name: str, file: str) -> epath.Path | None:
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
        # A mirror of the hub says so with a bare status, which the client takes for a failure to connect.
        if isinstance(error.__cause__, errors.HfHubHTTPError) and error.__cause__.response.status_code == 404:
            return None
        cause = f"the hub cannot be reached for its {file}, which is not in the cache; check the network"
        raise InputError(f"unknown model {name}: no such folder, and {cause}") from error
    except Exception as error:  # the hub's client and its HTTP library share no base class
        cause = type(error).__name__
        raise InputError(f"unknown model {name}: no such folder, and the hub did not provide it ({cause})") from error
