"""The paper's six ways to use source domains and a target's shots, as one table."""

from typing import Literal, NamedTuple

from dam_jax.errors import InputError


class Strategy(NamedTuple):
    second_stage: Literal["plain", "meta"]  # rec + style by ordinary descent, or through an inner step
    # "throughout": the shots are one more domain in both stages. "last": they get their own, now or by `adapt`.
    target: Literal["throughout", "last", "never"]
    least_sources: int = 1  # 0: it takes none
    pooled: bool = False  # stage 2 draws from all the sources' rows as one domain


STRATEGIES = {
    "in-domain": Strategy("plain", "throughout", least_sources=0),
    "joint": Strategy("plain", "throughout"),
    "fine-tuning": Strategy("plain", "last"),
    "domain-shift": Strategy("plain", "never"),
    "maml": Strategy("meta", "last", pooled=True),
    "daml": Strategy("meta", "last", least_sources=2),
}


def check(name: str, sources: int, has_shots: bool) -> Strategy:
    strategy = STRATEGIES[name]
    if sources and not strategy.least_sources:
        raise InputError(f"{name} takes no source domain; name its one domain with --target")
    if sources < strategy.least_sources:
        raise InputError(
            f"{name} needs a source domain"
            if strategy.least_sources == 1
            else "DAML needs at least two source domains: it adapts on one and is judged on another"
        )
    if strategy.target == "throughout" and not has_shots:
        raise InputError(f"{name} needs --target, and --shots above 0")
    return strategy
