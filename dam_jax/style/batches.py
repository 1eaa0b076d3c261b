"""Draws each step's batch. A batch depends only on the seed and the step's number, so a resumed run repeats it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dam_jax.data import sampling
from dam_jax.style.model import StyleModel
from dam_jax.style.records import Example
from dam_jax.style.system_settings import MetaSettings

BatchAt = Callable[[int], Any]  # from a step's number to its batch


class Domain(NamedTuple):
    """One domain's usable examples."""

    examples: list[Example]
    pool: sampling.Pool  # their indices, by length bucket and label
    number: int = 0


def pooled(domains: Sequence[Domain]) -> Domain:
    pool = sampling.Pool.merged([domain.pool for domain in domains], [len(domain.examples) for domain in domains])
    return Domain([example for domain in domains for example in domain.examples], pool)


def plain_batches(model: StyleModel, domains: Sequence[Domain], seed: tuple[int, int]) -> BatchAt:
    """A batch is a stack of small groups. The domains take turns to fill them, whatever their sizes."""
    batch_size = model.system_settings.batch_size
    group_size = math.gcd(batch_size, model.system_settings.SCHEDULE.group)

    def batch_at(step: int) -> Any:
        rng = np.random.default_rng((*seed, step))
        bucket = sampling.draw_bucket([domain.pool for domain in domains], rng)
        turns = sampling.domains_in_turn(len(domains), batch_size // group_size, rng)
        return _stacked_groups(model, [domains[i] for i in turns], bucket, group_size, rng, same_shapes=False)

    return batch_at


def task_batches(model: StyleModel[MetaSettings, Any], domains: Sequence[Domain], seed: tuple[int, int]) -> BatchAt:
    """A batch is (support, query), each with a leading axis of tasks."""
    settings = model.system_settings

    def batch_at(step: int) -> Any:
        rng = np.random.default_rng((*seed, step))
        bucket = sampling.draw_bucket([domain.pool for domain in domains], rng)
        tasks = sampling.daml_domains(len(domains), settings.tasks, rng)
        support_domains = [domains[support] for support, _ in tasks]
        query_domains = [domains[query] for _, query in tasks]
        return (
            _stacked_groups(model, support_domains, bucket, settings.support_sentences, rng, same_shapes=True),
            _stacked_groups(model, query_domains, bucket, settings.query_sentences, rng, same_shapes=True),
        )

    return batch_at


def _stacked_groups(
    model: StyleModel, domains: Sequence[Domain], bucket: int, size: int, rng: np.random.Generator, same_shapes: bool
) -> Any:
    """A group of `size` sentences from each of `domains`."""
    drawn = [[domain.examples[i] for i in domain.pool.draw(bucket, size, rng)] for domain in domains]
    groups = [
        model.system.batch(model, examples, domain.number, model.buckets[bucket], rng, same_shapes)
        for domain, examples in zip(domains, drawn)
    ]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *groups)
