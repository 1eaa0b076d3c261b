"""Keeps programs working that were written against release 0.1.0. New code needs nothing from here."""

import functools
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


class _Parts(NamedTuple):
    """The state of a model that was built from its parts. Each built-in system's state has some of these fields."""

    backbone: Any
    critic: dict[str, Any]
    markers: Any
    reranker: Any

    @property
    def weights(self) -> Any:
        from dam_jax.style.model import Weights

        return Weights(self.backbone.params, self.critic)

    def with_weights(self, weights: Any) -> "_Parts":
        return self._replace(backbone=self.backbone._replace(params=weights.params), critic=weights.critic)


class ModelFields:
    """`StyleModel` was a named tuple with a field for every system's parts."""

    _fields = ("labels", "settings", "backbone", "critic", "markers", "source_texts", "reranker")

    def __init__(
        self,
        labels: list[str],
        settings: Any,
        backbone: Any,
        critic: dict[str, Any],
        markers: Any = None,
        source_texts: Mapping[str, list[str]] = MappingProxyType({}),
        reranker: Any = None,
    ) -> None:
        state = _Parts(backbone, critic, markers, reranker)
        vars(self).update(labels=labels, settings=settings, state=state, source_texts=source_texts)

    def _part(self, name: str, absent: Any = None) -> Any:
        return getattr(vars(self)["state"], name, absent)

    backbone = property(lambda self: self._part("backbone"))
    critic = property(lambda self: self._part("critic", {}))
    markers = property(lambda self: self._part("markers"))
    reranker = property(lambda self: self._part("reranker"))
    has_subwords = property(lambda self: self.backbone.has_subwords)

    def _asdict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields}

    def _replace(self, **changes: Any) -> Any:
        return type(self)(**self._asdict() | changes)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._asdict().values())

    def __getitem__(self, index: Any) -> Any:
        return tuple(self._asdict().values())[index]

    def __len__(self) -> int:
        return len(self._fields)


def alias_field(record: Any, old: str, new: str) -> None:
    """Lets the named tuple `record` be read, built and replaced with the old name of a field."""

    def translating(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def translated(*arguments: Any, **named: Any) -> Any:
            return function(*arguments, **{new if name == old else name: value for name, value in named.items()})

        return translated

    setattr(record, old, getattr(record, new))
    record.__new__ = translating(record.__new__)
    record._replace = translating(record._replace)
