"""Stores distilled pairs and the teacher's drafts in the run folder, for users to read and runs to resume from."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from etils import epath

from dam_jax.errors import InputError
from dam_jax.runs import hosts, storage, training_text
from dam_jax.style import training_data
from dam_jax.style.batches import Domain
from dam_jax.style.model import StyleModel
from dam_jax.style.records import TARGET, DraftKey, Example

_log = logging.getLogger(__name__)

Drafts = Mapping[DraftKey, str]


class NoPairs(InputError):
    """The teacher wrote no usable draft for a domain."""


def drafts_of(runs: Iterable[epath.PathLike]) -> Drafts:
    """All the drafts in these runs, for their sources and their shots."""
    found: dict[DraftKey, str] = {}
    for run in map(epath.Path, runs):
        folder = run / training_text.FOLDER / training_text.DRAFTS
        if not folder.is_dir():
            raise InputError(f"--reuse-drafts: {run} has no {training_text.FOLDER}/{training_text.DRAFTS}")
        for part in ("sources", "target"):
            found |= _DraftFiles(folder / part, reused={})
    return found


def distilled_domains(
    model: StyleModel, domains: Sequence[Domain], run: epath.Path, seed: int, reused: Drafts
) -> list[Domain]:
    """The domains with pairs in place of sentences. They are distilled once: the sources together, the shots apart."""
    parts = {
        "sources": [domain for domain in domains if domain.number != TARGET],
        "target": [domain for domain in domains if domain.number == TARGET],
    }
    return [paired for name, own in parts.items() if own for paired in _paired(model, own, run, name, seed, reused)]


def _paired(
    model: StyleModel, domains: Sequence[Domain], run: epath.Path, name: str, seed: int, reused: Drafts
) -> list[Domain]:
    file = run / training_text.FOLDER / training_text.PAIRS / f"{name}.jsonl"

    def distil() -> None:
        if file.exists():
            return
        assert model.system.pairs and model.system.pairs.distil
        cache = _DraftFiles(training_text.folder(run) / training_text.DRAFTS / name, reused)
        distilled = model.system.pairs.distil(model, [domain.examples for domain in domains], cache, seed)
        for domain, pairs in zip(domains, distilled):
            _require_a_pair(domain, pairs)
        _write(file, (_as_row(model, each, domain.number) for domain, own in zip(domains, distilled) for each in own))

    # Hosts may round differently, so one host distils the pairs and all train on those.
    hosts.on_the_writer(distil, "make pairs")
    storage.forget_listings(file)
    distilled: dict[int, list[Example]] = {domain.number: [] for domain in domains}
    with _reading(file, "its pairs") as rows:
        for row in rows:
            label, own_label = model.label_number(row["to"]), model.label_number(row["label"])
            pair = Example(row["text"].split(), label, row["references"][0].split(), own_label)
            distilled[row["domain"]].append(pair)
    _log.info("%d pairs to train on are in %s", sum(map(len, distilled.values())), file)
    return [training_data.fitting_domain(model, pairs, number) for number, pairs in distilled.items()]


def _require_a_pair(domain: Domain, pairs: Sequence[Example]) -> None:
    if all(pair.label == pair.own_label for pair in pairs):
        which = "the target" if domain.number == TARGET else f"source {domain.number + 1}"
        raise NoPairs(
            f"no draft for the sentences of {which} passed the filter; give more sentences, "
            'or set styles, another teacher, or loss = "infill"'
        )


def _as_row(model: StyleModel, pair: Example, domain: int) -> dict[str, Any]:
    labels = {"label": model.labels[pair.own_label or 0], "to": model.labels[pair.label]}
    return {"domain": domain, **labels, "text": " ".join(pair.words), "references": [" ".join(pair.target)]}


def _write(file: epath.Path, rows: Iterable[Mapping[str, Any]]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    storage.replace(file, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


@contextmanager
def _reading(file: epath.Path, what: str) -> Iterator[Iterator[Any]]:
    try:
        yield map(json.loads, file.read_bytes().splitlines())
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged ({error!r}); delete it, and {what} will be made again") from error


class _DraftFiles(dict[DraftKey, str]):
    """A `DraftCache` in a folder. Each batch of drafts is a file, since an object in a bucket cannot be appended to."""

    def __init__(self, folder: epath.Path, reused: Drafts) -> None:
        super().__init__(reused)
        files = [file for file in folder.glob("*.jsonl") if file.stem.isdecimal()] if folder.exists() else []
        self._folder, self._last = folder, max((int(file.stem) for file in files), default=0)
        for file in sorted(files):
            with _reading(file, "its drafts") as rows:
                self.update({DraftKey(row["text"], row["to"], row["attempt"]): str(row["draft"]) for row in rows})

    def add(self, drafts: Drafts) -> None:
        self._last += 1
        _write(self._folder / f"{self._last:05}.jsonl", (key._asdict() | {"draft": own} for key, own in drafts.items()))
        self.update(drafts)
