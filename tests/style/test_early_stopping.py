"""A stage on pairs ends once held-out pairs gain no more."""

import json
import shutil

import pytest

from dam_jax import style
from dam_jax.runs import history, manifest
from dam_jax.style import early_stopping, training_data
from dam_jax.style.records import Example
from tests.style.test_pairs import RUN


@pytest.mark.parametrize(
    ("losses", "expected"),
    [([3, 3, 3], False), ([3, 3, 3, 3], True), ([3, 2, 2.5, 2.5, 1.9], False), ([3, 2, 2.5, 1.999, 2.1], True)],
)
def test_when_the_loss_has_plateaued(losses, expected):
    assert early_stopping.has_plateaued(losses) == expected


def test_a_held_out_text_is_on_neither_side_of_a_training_pair():
    model = style.load(RUN)
    forward = [Example(["a", str(number)], 1, ["b", str(number)], 0) for number in range(400)]
    pairs = forward + [Example(each.target, 0, each.words, 1) for each in forward]
    (kept,), (held,) = early_stopping.split_validation(model, [training_data.fitting_domain(model, pairs, 0)], seed=0)
    assert held.examples and len(kept.examples) + len(held.examples) == len(pairs)
    assert not {each.words[1] for each in held.examples} & {each.words[1] for each in kept.examples}
    assert early_stopping.split_validation(
        model, [few := training_data.fitting_domain(model, pairs[:99], 0)], seed=0
    ) == (
        [few],
        [],
    )


@pytest.mark.slow
def test_a_run_that_learns_nothing_ends_early_and_at_the_same_step_when_resumed(tmp_path):
    pairs = [{"source": f"bah {number}", "target": f"ok {number}"} for number in range(700)]
    settings = style.Settings(learning_rate=1e-9, meta_steps=0, batch_size=8, buckets=[24])

    def steps_taken():
        style.train([pairs], tmp_path, model=str(RUN / "model"), settings=settings)
        return [(own["step"], own.get(early_stopping.METRIC)) for own in history.read(tmp_path)]

    first = steps_taken()
    checks = [step for step, loss in first if loss]
    assert checks == [*(checks[0] * count for count in range(1, 5)), len(first)] and len(first) == 4 * checks[0] + 1
    assert manifest.read(tmp_path).stages["pretrain"] > 4 * len(first)
    for lost in ((), (len(first),)):  # as after a stop in a later stage, and in this one
        record = json.loads((tmp_path / "run.json").read_text())
        (tmp_path / "run.json").write_text(json.dumps(record | {"finished": False}))
        for step in lost:
            shutil.rmtree(tmp_path / f"checkpoints/pretrain/{step}")
        assert steps_taken() == first
