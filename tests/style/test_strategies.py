"""Which text reaches which stage under each strategy, and what each ablation removes."""

import json
from collections import defaultdict

import jax
import numpy as np
import optax
import pytest

from dam_jax import models, style
from dam_jax.models import bart
from dam_jax.style import Settings, stages, strategies, training_data
from dam_jax.style.losses import atm_losses
from dam_jax.style.systems import SYSTEMS
from dam_jax.tools import bench
from dam_jax.training import configs, loop
from tests.style import toy
from tests.style.test_stored_run import STORED


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    toy.write(folder)
    return folder


def train(data, out, model="model", shots=12, **changes):
    chosen = configs.chosen(Settings, data / "config.toml", **changes)
    sources = [] if chosen.strategy == "in-domain" else [data / "pets", data / "cars"]
    style.train(sources, out, model=str(data / model), settings=chosen, target=data / "food", shots=shots)
    return style.load(out)


@pytest.fixture
def batches(monkeypatch):
    """By stage, its first batches. No step is taken."""
    seen = defaultdict(list)

    def look(stage, state, *_):
        seen[stage.name] += map(stage.batch_at, range(8))
        return state

    monkeypatch.setattr(loop, "train", look)
    return seen


def domains_in(model, ids):
    text = " ".join(model.state.backbone.tokenizer.decode_batch(ids.reshape(-1, ids.shape[-1]).tolist()))
    return {domain for domain, nouns in toy.NOUNS.items() if set(nouns.split()) & set(text.split())}


@pytest.mark.parametrize("strategy", strategies.STRATEGIES)
def test_each_stage_reads_its_own_domains(data, tmp_path, batches, strategy):
    model = train(data, tmp_path, strategy=strategy)

    def sources(batch):
        return np.concatenate([leaf.reshape(-1, 24) for leaf in jax.tree.leaves(batch) if leaf.shape[-1] == 24])

    assert {name: domains_in(model, sources(each)) for name, each in batches.items()} == toy.DOMAINS_BY_STAGE[strategy]
    assert any(noun in model.state.markers.rows for noun in toy.NOUNS["food"].split()) == (strategy != "domain-shift")
    if "meta" in batches:
        tasks = [pair for batch in batches["meta"] for pair in zip(*(half.style.source for half in batch))]
        apart = [len(domains_in(model, a)) <= 1 and not domains_in(model, a) & domains_in(model, b) for a, b in tasks]
        assert all(apart) == (strategy == "daml")


@pytest.mark.slow
def test_the_inner_stage_takes_a_plain_sgd_step(data):
    model = style.load(STORED)
    examples = training_data.as_examples(model, training_data.read_source(data / "food", held_out_share=0).rows)
    stage, state = stages.start(stages.INNER, model, [training_data.fitting_domain(model, examples, 0)], 1, 0)
    batch, key, losses = stage.batch_at(0), jax.random.key(0), SYSTEMS["infill"].losses(model)

    def loss(params):
        return jax.vmap(lambda group: losses.rec(params, group, key, {}) + losses.style(params, group, key, {}))(batch)

    before = model.state.backbone.params
    expected = jax.jit(jax.grad(lambda params: -model.settings.inner_lr * loss(params).mean()))(before)
    after = stages.weights_in(jax.jit(stage.step)(state, batch, key)[0]).params
    assert optax.tree.norm(optax.tree.sub(optax.tree.sub(after, before), expected)) < 0.02 * optax.tree.norm(expected)


@pytest.mark.slow
def test_three_labels_of_the_users_own_with_a_reranker(tmp_path):
    tones = {"formal": "fine", "casual": "cool", "rude": "lame"}
    toy.write(tmp_path, tones)
    train(tmp_path, tmp_path / "run", shots="all", strategy="in-domain", meta_steps=60, reranker="bert-tiny")
    model = style.load((tmp_path / "run").rename(tmp_path / "moved"))
    assert model.state.reranker.head["weights"].shape[1] == 3
    for label, word in tones.items():
        lines = [f"Pie is {other} !" for other in tones.values()]
        assert list(style.transfer(model, lines, label)) == [f"Pie is {word} !"] * 3


def test_without_pretraining_the_weights_are_new(data, tmp_path, batches):
    start = models.load(str(data / "model"))
    models.save(start.with_random_weights(5), data / "other")
    kept, fresh = (train(data, tmp_path / str(flag), "other", pretrained=flag) for flag in (True, False))
    assert np.array_equal(fresh.state.backbone.params["embedding"], start.params["embedding"])  # both from seed 0
    assert not np.allclose(kept.state.backbone.params["embedding"], start.params["embedding"])


@pytest.mark.slow
def test_bart_learns_the_toy_task_in_domain(data, tmp_path):
    config = bart.BartConfig(384, 32, 2, 32, 1, 1, 32, pad_id=0, begin_id=1, end_id=1, start_id=1)
    models.save(models.load("bart-tiny")._replace(config=config).with_random_weights(0), data / "bart")
    model = train(
        data, tmp_path, "bart", "all", strategy="in-domain", pretrain_steps=0, meta_steps=300, learning_rate=5e-3
    )
    assert list(style.transfer(model, ["Pie is good !", "a good egg"], "down")) == ["Pie is bad !", "a bad egg"]
    assert json.loads((tmp_path / "model/config.json").read_text())["model_type"] == "bart"


@pytest.mark.slow
def test_the_ablations_of_the_papers_loss():
    work = bench.workload("t5-tiny", Settings(tasks=1), tokens=4)
    params, support, _, key, critic = work.arguments
    batch = jax.tree.map(lambda leaf: leaf[0], support)

    def losses(**changes):
        return atm_losses(models.T5(work.config), **changes)

    def values(each, key=key):
        return np.array(
            jax.jit(lambda: [loss(params, batch, key, critic) for loss in (each.pretrain, each.rec, each.style)])()
        )

    whole, no_rec, no_style = (
        values(losses()),
        values(losses(reconstruction=False)),
        values(losses(discriminator=False)),
    )
    assert no_rec[1] == 0 == no_style[2] and whole.all()
    np.testing.assert_allclose(no_rec + no_style, whole, rtol=1e-5)
    sampled = jax.jit(jax.value_and_grad(losses(gumbel=True).style))
    (first, grads), (second, _) = (sampled(params, batch, jax.random.key(seed), critic) for seed in (0, 1))
    assert first != second and optax.tree.norm(grads["encoder"]) > 0
