import json

import pytest

from experiments.style import score
from tests.experiments.helpers import in_process

ROWS = [
    {"text": "the soup was cold and thin .", "label": "negative", "references": ["the soup was hot and rich ."]},
    {
        "text": "we did n't wait at all .",
        "label": "positive",
        "references": ["we had to wait .", "we did wait a lot ."],
    },
]


@pytest.mark.parametrize(
    "text", ["It isn’t Bo's, at 2.50!", "it is n't bo 's , at _num_ !", "it isn t bo s ,  at num_num !"]
)
def test_every_systems_spelling_becomes_one(text):
    assert score.normalised(text) == "it is n't bo 's , at _num_ !"


def test_the_figures_follow_from_the_judge_and_the_references():
    found = score.figures(ROWS, ["The soup was hot and rich.", "We did wait a lot."], lambda texts: ["positive"] * 2)
    assert (found["acc"], found["same"]) == (50, 0) and found["bleuN"] == pytest.approx(100)
    assert found["self"] < found["bleu1"] < 100 and found["g"] == pytest.approx((50 * found["bleu1"]) ** 0.5)


def test_another_style_has_no_judge_and_a_short_file_is_refused(tmp_path, capsys):
    (tmp_path / "test.jsonl").write_text(json.dumps({"text": "you are a fool .", "label": "toxic"}))
    (tmp_path / "copy.txt").write_text("You are a fool.\n")
    in_process("style.score", f"{tmp_path}/test.jsonl {tmp_path}/copy.txt")
    assert capsys.readouterr().out == "copy self 100.0 same 100.0\n"
    (tmp_path / "copy.txt").write_text("")
    with pytest.raises(SystemExit, match="0 lines for 1 rows"):
        in_process("style.score", f"{tmp_path}/test.jsonl {tmp_path}/copy.txt")
