"""Each of the five learns a toy task, and does not without its own mechanism."""

import dataclasses
import functools
import json

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dam_jax import meta, style
from dam_jax.data.text import words
from dam_jax.style import Settings, stages, strategies
from dam_jax.style.baselines import crossalign, fgim, vocabulary, word_level
from dam_jax.style.model import ModelSpec
from dam_jax.style.records import Example
from dam_jax.training import loop, machine
from tests.cli.helpers import dam
from tests.meta.helpers import worst_error
from tests.style import toy
from tests.style.test_stored_run import STORED

SMALL = {"vocabulary": 32, "embedding": 16, "hidden": 24, "style_width": 8, "filters": 8, "layers": 1, "buckets": (8,)}
SMALL |= {"batch_size": 24, "learning_rate": 1e-2, "warmup_steps": 2, "word_shuffle": 0, "word_dropout": 0.0}
SMALL |= {"style_weight": 1.0, "candidates": 12, "pretrain_steps": 80, "meta_steps": 200}
LINES = [frame.format(noun) for noun in toy.NOUNS["food"].split() for frame in ("{} is good", "a good {}")]
FLIPPED = [line.replace("good", "bad") for line in LINES]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    toy.write(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "mesh", lambda: None)  # one device compiles sooner; a test below takes all four
        yield folder


def small(system):
    read = Settings(system=system).read_values()
    return {name: value for name, value in SMALL.items() if name in read}


def train(data, system, sources=(), out=None, **changes):
    settings = Settings(system=system, **{"strategy": "joint" if sources else "in-domain"} | small(system) | changes)
    out = out or data / system
    style.train([data / name for name in sources], out, settings=settings, target=data / "food", shots="all")
    return style.load(out)


def down(model, lines=LINES):
    return list(style.transfer(model, lines, "down"))


def with_params(model, **changes):
    return model.with_weights(model.state.weights._replace(params=model.state.weights.params | changes))


def batch_of(model, domain=0):
    examples = [Example(words.keys(line), label) for label, lines in enumerate((FLIPPED, LINES)) for line in lines]
    return model.settings.picked.batch(model, examples, domain, 8, np.random.default_rng(0), False)


@pytest.mark.slow
def test_controlgen_copies_until_its_frozen_classifier_scores_its_output(data):
    before = train(data, "controlgen", style_weight=0.1, meta_steps=0)
    after = train(data, "controlgen", style_weight=0.1)
    assert down(before) != FLIPPED == down(after)
    np.testing.assert_equal(before.state.critic, after.state.critic)
    assert down(after, ["Quiche is good", "", "🍲 12", "a good pie! Tea is good"])[:3] == ["Quiche is bad", "", "🍲 12"]


@pytest.mark.slow
def test_catgen_knows_the_style_through_its_projector_alone(data):
    model = train(data, "catgen")
    assert down(model) == FLIPPED and list(style.transfer(model, FLIPPED, "up")) == LINES
    blind = with_params(model, projector=optax.tree.zeros_like(model.state.backbone.params["projector"]))
    assert down(blind) == list(style.transfer(blind, LINES, "up"))


@pytest.mark.slow
def test_dast_says_a_style_in_each_domains_own_words(data):
    own = (data / "food/train.jsonl").read_text().replace("good", "fine").replace("bad", "poor")
    (data / "diners.jsonl").write_text(own)
    model = train(data, "dast", ["diners.jsonl"], word_dropout=0.2, batch_size=64, held_out_share=0)
    as_source = with_params(model, domains=model.state.backbone.params["domains"][::-1])
    assert down(model) == FLIPPED
    assert sum("poor" in line for line in down(as_source, [line.replace("good", "fine") for line in LINES])) == len(
        LINES
    )
    assert down(as_source) != FLIPPED

    pretrain = model.settings.picked.losses(model).pretrain
    grads = jax.jit(jax.grad(pretrain, 3))(
        model.state.backbone.params, batch_of(model, 0), jax.random.key(0), model.state.critic
    )
    assert grads["embedding"][0].any() and not grads["embedding"][1].any()


@pytest.mark.slow
def test_crossalign_fools_its_discriminators_only_while_they_are_good(data, monkeypatch):
    before = train(data, "crossalign", meta_steps=0)
    model = train(data, "crossalign", meta_steps=300)
    assert down(before) != FLIPPED == down(model)

    def pull(critic):
        adversarial = jax.grad(crossalign.SYSTEM.losses(model).style)
        return optax.tree.norm(
            jax.jit(adversarial)(model.state.backbone.params, batch_of(model), jax.random.key(0), critic)
        )

    assert pull(before.state.critic) == 0  # they are still guessing
    monkeypatch.setattr(crossalign, "_MAX_DISCRIMINATOR_LOSS", np.inf)
    assert pull(before.state.critic) > 0


@pytest.mark.slow
def test_fgim_changes_nothing_but_by_steps_on_the_code(data):
    model = train(data, "fgim", pretrain_steps=400, meta_steps=0, latent_step=0.25, latent_margin=2.0)
    assert down(model) == FLIPPED
    assert down(model.with_settings(dataclasses.replace(model.settings, latent_step=0))) == LINES


@pytest.mark.parametrize(
    ("start", "expected"), [(5, 5), (0, 2), (-7, -7 + 2 * 4.0951), (-9, -9 + 3 * 3.439), (-99, -99 + 8 * 4.0951)]
)
def test_fgim_keeps_the_smallest_weight_that_reaches_the_target(start, expected):
    settings = fgim.FgimSettings(latent_step=1, latent_margin=1)
    found = fgim.edited(lambda z: z * np.arange(2), np.float32([start]), 1, settings)
    assert found == pytest.approx([expected])


@pytest.mark.parametrize("strategy", strategies.STRATEGIES)
def test_every_strategy_feeds_controlgen_the_right_domains(data, tmp_path, monkeypatch, strategy):
    seen = {}
    monkeypatch.setattr(loop, "train", lambda stage, state, *_: seen.update({stage.name: stage}) or state)
    sources = () if strategy == "in-domain" else ("pets", "cars")
    spelled = list(
        train(data, "controlgen", sources, tmp_path, strategy=strategy, vocabulary=64).state.backbone.numbers
    )

    def domains(stage):
        tokens = [leaf for step in range(8) for leaf in jax.tree.leaves(stage.batch_at(step)) if leaf.ndim == 3]
        read = {spelled[token] for each in tokens for token in each.ravel()}
        return {name for name, nouns in toy.NOUNS.items() if read & set(nouns.split())}

    assert {name: domains(stage) for name, stage in seen.items()} == toy.DOMAINS_BY_STAGE[strategy]


@pytest.mark.slow
def test_controlgen_takes_the_exact_daml_gradient(float64):
    settings = Settings(system="controlgen", **small("controlgen"))
    examples = [Example(words.keys(line), 0) for line in LINES + FLIPPED]
    model = settings.picked.init(ModelSpec(["down", "up"], settings), "", [examples], 0)
    params, critic = optax.tree.cast((model.state.backbone.params, model.state.critic), "float64")
    batch = jax.tree.map(lambda leaf: leaf[7:9] if leaf.ndim else leaf, batch_of(model))
    arguments = params, batch, batch, jax.random.key(0), critic
    losses = settings.picked.losses(model)
    fast, plain = (
        stages.daml_loss(losses, dataclasses.replace(settings, method=m).system_settings)
        for m in ("factored", "autodiff")
    )
    assert meta.explain(fast, *arguments)["['decoder']['kernel']"][0] == "factored"
    assert worst_error(*(jax.jit(jax.grad(each))(*arguments) for each in (fast, plain))) < 1e-9


@pytest.mark.four_devices
@pytest.mark.slow
def test_the_commands_train_on_sources_and_adapt_on_four_devices(data, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(
        machine, "mesh", functools.partial(jax.make_mesh, (4,), ("tasks",), (jax.sharding.AxisType.Auto,))
    )
    settings = small("controlgen") | {"meta_steps": 0, "adapt_steps": 200, "vocabulary": 40}
    (tmp_path / "small.toml").write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items()))
    assert dam(f"style train {data}/pets --system controlgen --config {tmp_path}/small.toml --out {tmp_path}/a") == 0
    assert dam(f"style adapt {tmp_path}/a {data}/food --shots all --out {tmp_path}/b") == 0
    before, after = (style.load(tmp_path / name) for name in "ab")
    assert (
        "pie" not in before.state.backbone.numbers
        and before.state.backbone.numbers.items() < after.state.backbone.numbers.items()
    )
    assert down(after) == FLIPPED
    capfd.readouterr()
    assert dam(f"export {tmp_path}/b {tmp_path}/c") == 2 and "no class" in capfd.readouterr().err


def test_a_stored_run_rewrites_as_it_did():
    assert down(style.load(STORED.with_name("controlgen_2"))) == FLIPPED


@given(
    st.lists(st.sampled_from(["a", "b", ",", "X", "Y"]), min_size=1, max_size=6),
    st.lists(st.integers(2, 6), max_size=7),
)
def test_a_word_outside_the_vocabulary_is_never_lost(keys, after):
    known, text = vocabulary.empty().extended([["a", "b", ","]], 7, None), " ".join(keys).replace(" ,", ",")
    after = [token for token in after if token != vocabulary.HIDDEN]
    split = words.split(text)
    edits = word_level.edits(keys, known.tokens(keys), after, list(known.numbers))
    found = words.keys(words.splice(text, split, edits))
    assert [key for key in found if key in "xy"] == [key.lower() for key in keys if key in "XY"]
    if {"a", "b"} & set(keys) and not {"X", "Y"} & set(keys):
        assert [token for token in known.tokens(found) if token > 3] == [token for token in after if token > 3]


def test_an_unknown_word_takes_the_place_of_what_was_written_for_it():
    assert word_level.edits(["a", "x", "a"], [4, 2, 4], [5, 5, 5], "....ab") == [(0, 1, "b"), (2, 3, "b")]
