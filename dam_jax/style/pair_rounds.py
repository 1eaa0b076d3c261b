"""Before a stage, has a system make its pairs, and keeps them in the run folder to be read and to resume from."""

import json
import logging
from collections.abc import Sequence

import numpy as np
from etils import epath

from dam_jax.errors import InputError
from dam_jax.style import training_data
from dam_jax.style.batches import Domain
from dam_jax.style.model import StyleModel
from dam_jax.style.systems.interface import Example, PairOrder
from dam_jax.training import hosts, storage, training_text

_log = logging.getLogger(__name__)

_RANDOM_STREAM = 5  # after those of the stages


class PairRounds:
    """The pairs that each domain has so far."""

    def __init__(self, run: epath.Path, seed: int, is_trained: bool) -> None:
        self._run, self._seed, self._starts_trained = run, seed, is_trained
        self._pairs: dict[int, list[Example]] = {}  # by the domain's number

    def add(self, model: StyleModel, domains: Sequence[Domain], steps_so_far: int) -> None:
        """One more round for `domains`. It is named after the steps, since other weights would make other pairs."""
        is_trained = self._starts_trained or steps_so_far > 0
        file = self._run / training_text.FOLDER / training_text.PAIRS / f"after-{steps_so_far}-steps.jsonl"

        def make() -> None:
            if file.exists():
                return
            _log.info("making pairs, which can take many minutes")
            assert model.system.make_pairs
            orders = [PairOrder(domain.examples, self._pairs.get(domain.number, [])) for domain in domains]
            rng = np.random.default_rng((self._seed, _RANDOM_STREAM, steps_so_far))
            made = model.system.make_pairs(model, orders, is_trained, rng)
            if not is_trained and not any(made):
                raise InputError('no pair could be made of these sentences; give more of them, or set loss = "infill"')
            training_text.folder(self._run)
            _write(model, file, domains, made)

        # Hosts may differ in their helper models and their rounding, so all train on the pairs of one.
        hosts.on_the_writer(make, "make pairs")
        storage.forget_listings(file)
        made = _read(model, file, domains)
        for domain, pairs in zip(domains, made):
            self._pairs[domain.number] = [*self._pairs.get(domain.number, []), *pairs]
        _log.info("%d more examples to train on are in %s", sum(map(len, made)), file)

    def in_place_of(self, model: StyleModel, domains: Sequence[Domain]) -> list[Domain]:
        """A domain is left out if its pairs lead to fewer labels than another's, or to none."""
        paired = [training_data.fitting_domain(model, self._pairs[each.number], each.number) for each in domains]
        label_counts = [len({pair.label for pair in domain.examples}) for domain in paired]
        return [domain for domain, count in zip(paired, label_counts) if count == max(label_counts) > 0]


def _write(model: StyleModel, file: epath.Path, domains: Sequence[Domain], made: Sequence[Sequence[Example]]) -> None:
    rows = [
        {
            "domain": domain.number,
            "label": model.labels[pair.own_label or 0],
            "to": model.labels[pair.label],
            "text": " ".join(pair.words),
            "references": [" ".join(pair.target)],
        }
        for domain, pairs in zip(domains, made)
        for pair in pairs
    ]
    file.parent.mkdir(exist_ok=True)
    storage.replace(file, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def _read(model: StyleModel, file: epath.Path, domains: Sequence[Domain]) -> list[list[Example]]:
    made: dict[int, list[Example]] = {domain.number: [] for domain in domains}
    try:
        for row in map(json.loads, file.read_bytes().splitlines()):
            label, own_label = model.label_number(row["to"]), model.label_number(row["label"])
            made[row["domain"]].append(Example(row["text"].split(), label, row["references"][0].split(), own_label))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged ({error!r}); delete it, and its pairs will be made again") from error
    return list(made.values())
