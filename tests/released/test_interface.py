"""A program written against release 0.1.0 keeps working. The interface may grow, and nothing in it may go."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest

from dam_jax import meta, style
from dam_jax.style import systems
from dam_jax.style.systems.interface import Example
from tests.kyc.test_stored import STORED as KYC
from tests.released import interface
from tests.style.test_stored_run import STORED

RELEASED = json.loads((Path(__file__).parent / "interface_0_1_0.json").read_text())
# Each of these has an alias, which a test below uses.
RENAMED = {"dam_jax.style.systems.System": {"meet": "fit_shots"}}
# This one now hands any arguments on, the released ones among them. A test below calls it by their names.
FORWARDING = {"dam_jax.meta.explain"}


def released(part):
    return {key.partition(": ")[2]: value for key, value in RELEASED.items() if key.startswith(f"{part}: ")}


def breaks(old_parameters, new_parameters, renamed):
    """How a call that fitted the old signature could fail with the new, or mean something else."""
    places = {name: place for place, (name, _, _) in enumerate(new_parameters)}
    old_names = [renamed.get(name, name) for name, _, _ in old_parameters]
    for old_place, (name, (_, kind, default)) in enumerate(zip(old_names, old_parameters)):
        if name not in places:
            yield f"{name} is gone"
            continue
        _, new_kind, new_default = new_parameters[places[name]]
        if kind != "KEYWORD_ONLY" and (new_kind, places[name]) != (kind, old_place):
            yield f"{name} has moved"
        if default not in ("required", new_default):
            yield f"{name} has another default"
    for name, kind, default in new_parameters:
        if name not in old_names and default == "required" and not kind.startswith("VAR"):
            yield f"{name} is newly required"


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        (lambda a: 0, "gone"),
        (lambda b, a: 0, "moved"),
        (lambda a, b=2: 0, "default"),
        (lambda a, b=1, *, c: 0, "newly"),
    ],
)
def test_a_break_is_noticed(new, fault):
    assert fault in " ".join(breaks(interface._parameters(lambda a, b=1: 0), interface._parameters(new), {}))


def test_names_and_signatures():
    now = interface.names()
    for name, old in released("names").items():
        assert name in now
        if name in FORWARDING:
            continue
        assert not list(breaks(old.get("parameters", []), now[name].get("parameters", []), RENAMED.get(name, {}))), name
        assert set(old.get("members", [])) <= set(now[name].get("members", [])), name


def test_commands_and_flags():
    now = interface.commands()
    for command, old in released("commands").items():
        assert now[command]["arguments"] == old["arguments"], command
        for flag, (was_required, default) in old["flags"].items():
            assert flag in now[command]["flags"], (command, flag)
            assert was_required or now[command]["flags"][flag] == [False, default], (command, flag)
        assert not [
            flag for flag, (required, _) in now[command]["flags"].items() if required and flag not in old["flags"]
        ]


def test_routes():
    assert released("routes").items() <= interface.routes(KYC / "lm_2").items()


def test_explain_takes_its_released_keywords_whatever_the_task_loss_calls_them():
    task_loss, x = meta.maml(lambda w, x, key: (x @ w).sum() ** 2, 0.1, method="factored"), np.ones((1, 2), "float32")
    ways = meta.explain(lambda p, s, q, k: task_loss(p, s, q, k), x.T, key=jax.random.key(0), query=x, support=x)
    assert [way for way, _ in ways.values()] == ["factored"]


def test_a_style_model_is_still_a_tuple_of_its_parts():
    model = style.load(STORED)
    labels, settings, backbone, critic, markers, _, reranker = model
    assert (critic, reranker, model[0], len(model), model.has_subwords) == ({}, None, labels, 7, False)
    rebuilt = style.StyleModel(labels, settings, backbone, {}, markers=markers)
    changed = rebuilt._replace(settings=dataclasses.replace(settings, buckets=(24, 99)))
    assert changed.buckets == [24, 99] and list(style.transfer(changed, ["pie is good"], "down")) == ["pie is bad"]


def test_a_system_still_starts_from_an_empty_model_and_meets_its_shots():
    settings = style.Settings(system="controlgen", vocabulary=16, embedding=4, hidden=4, style_width=2, filters=2)
    system, shots = systems.of(settings), [Example(["good", "pie"], 1)]
    model = system.meet(system.init(style.StyleModel(["down", "up"], settings, None, {}), "", [], 0), shots)
    batch = system.batch(model, shots, 0, 8, np.random.default_rng(0), False)
    assert "pie" in model.backbone.numbers
    assert jax.jit(system.losses(model).rec)(model.backbone.params, batch, jax.random.key(0), model.critic) > 0
    fields = {name: getattr(system, name) for name in ("init", "lengths", "select", "batch", "losses", "rewriter")}
    assert systems.System(meet=print, **fields).fit_shots is system._replace(meet=print).meet is print
