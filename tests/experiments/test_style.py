import json

import pytest

from dam_jax import cli, style
from dam_jax.style.scoring import judges
from dam_jax.training import machine
from experiments import common
from experiments.style import comparison, everyday, few_shots, headline, pairs, reading_scale
from tests.experiments.helpers import RESULTS_PAGES, experiment, in_process, write_style_data
from tests.style import test_pairs

OFFLINE = ("--judge", "tfidf", "--fluency-model", "none")
SHORT = {"pretrain_steps": 2, "meta_steps": 2, "batch_size": 4, "buckets": [24], "tasks": 2, "beams": 2}


@pytest.fixture
def data(tmp_path):
    write_style_data(tmp_path)
    return tmp_path


@pytest.fixture
def flags(data):
    return f"{data} {data}/work --scorer {data}/scorer.py --out {data}/out"


def result(data, name):
    return json.loads((data / "out" / f"{name}.json").read_text())


@pytest.mark.slow
def test_a_comparison_system_stands_beside_its_authors_outputs(data, flags):
    (data / "controlgen_100pct.txt").write_text("bad\n" * 77)
    printed = experiment("style.comparison", *f"{flags} --published {data} --only controlgen --steps 1".split())
    found = result(data, "comparison")["systems"]["controlgen"]
    assert found["ours"]["g"] == (data / "work/controlgen.test").read_text().count("bad")
    assert "| controlgen | 1 + 1 |" in printed and printed.endswith("| 77.0 | 77.0 | 77.0 |\n")


@pytest.mark.slow
def test_the_headline_scores_what_evaluate_wrote_and_trains_once(data, flags, monkeypatch, capfd):
    # First order, since a second-order step takes long to compile.
    settings = SHORT | {"method": "first_order", "adapt_steps": 1}
    (data / "short.toml").write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items()))
    commands = []

    def dam(*arguments):
        commands.append(arguments[1])
        small = ("--model", data / "model", "--config", data / "short.toml") * (arguments[1] == "train")
        capfd.readouterr()
        assert cli.run([*map(str, arguments + small + OFFLINE * (arguments[1] == "evaluate"))]) == 0
        return 2.0, capfd.readouterr().out

    monkeypatch.setattr(common, "dam", dam)
    monkeypatch.setitem(common.ONE_PERCENT, "yelp", 4)
    for _ in range(2):
        in_process("style.headline", f"{flags} --loss infill")
    found = result(data, "style_yelp_infill")
    assert commands == ["train", "adapt", *["evaluate", "transfer", "transfer"] * 2]
    assert found["evaluate"]["scorer"]["g"] == (data / "work/yelp/infill/outputs.txt").read_text().count("bad")
    assert found["train"]["stages"]["meta"]["steps"] == 2 and found["transfer"]["per_second"] == 8 / 4

    in_process("style.rewriting_speed", f"{flags} {data}/work/yelp/infill/adapted")
    assert result(data, "rewriting_speed")["second"] == found["transfer"]


@pytest.mark.slow
def test_both_strategies_are_scored_on_the_headlines_pairs(data, flags, monkeypatch, capsys):
    small = {"buckets": (24,), "batch_size": 4, "tasks": 2, "meta_steps": 2, "method": "first_order"}
    monkeypatch.setattr(few_shots, "SETTINGS", few_shots.SETTINGS | small)
    monkeypatch.setattr(few_shots, "ADAPTING_STEPS", {2: 1})
    monkeypatch.setattr(few_shots, "SEEDS", 1)
    monkeypatch.setattr(machine, "mesh", lambda: None)
    rows = map(json.loads, (data / "yelp/test.jsonl").read_text().splitlines())
    (data / "yelp/test.jsonl").write_text("".join(json.dumps(row | {"references": ["so so"]}) + "\n" for row in rows))
    labels = {"label": "positive", "to": "negative"}
    pets, cars, food = (
        [{"text": f"{noun} is good", "references": [f"{noun} is bad"], **labels} for noun in nouns]
        for nouns in (("cat", "dog"), ("van", "bus"), ("pie", "egg"))
    )
    runs = data / "work/yelp/made-pairs"
    settings = style.Settings(**small | {"loss": "made-pairs", "pretrain_steps": 1, "meta_steps": 0, "adapt_steps": 1})
    style.train([pets, cars], runs / "sources", model=f"{test_pairs.RUN}/model", settings=settings)
    style.adapt(runs / "sources", food, runs / "adapted", shots="all")
    in_process("style.few_shots", flags)
    daml, plain = (result(data, "few_shots")["cells"][name]["2"] for name in ("DAML.0", "Fine-tuning.0"))
    assert daml["loss"] == pytest.approx(plain["loss"], rel=0.2) and daml["loss"] != plain["loss"]
    bad = (data / "work/daml.2.0.txt").read_text().count("bad")
    assert f"{bad:.1f} ({bad:.1f} to {bad:.1f}) |" in capsys.readouterr().out.splitlines()[2]


@pytest.mark.slow
def test_pairs_are_measured_through_the_commands(data, monkeypatch, capfd):
    def dam(*arguments):
        capfd.readouterr()
        assert cli.run([*map(str, arguments + OFFLINE * (arguments[1] == "score"))]) == 0
        return 2.0, capfd.readouterr().out

    monkeypatch.setattr(common, "dam", dam)
    rows = [
        {"text": text, "label": "source", "to": "target", "references": [target]} for text, target in test_pairs.PAIRS
    ]
    (data / "toy").mkdir()
    for split in ("train", "test"):
        (data / f"toy/{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (data / "short.toml").write_text("buckets = [32]\nbatch_size = 8\nlearning_rate = 1e-6")
    training = f"--model {test_pairs.RUN}/model --steps 1 --config {data}/short.toml"
    in_process("style.pairs", f"{data}/toy {data}/work --pairs 6 --scorer {data}/scorer.py --out {data}/out {training}")
    found = result(data, "pairs_toy_test")["runs"]["6"]
    assert (found["s_acc"], found["failed"], found["lines_per_second"]) == (100, 0, 3)


def test_every_everyday_sentence_is_shown_with_its_status(capsys):
    in_process("style.everyday", str(test_pairs.STORED))
    shown = [line.split("\t") for line in capsys.readouterr().out.splitlines() if "\t" in line]
    assert len(shown) == 400  # the toy's labels are none of the file's, so each sentence goes both ways
    assert all((status == "rewritten") == (before != after) for _, _, status, _, before, after in shown)


def test_the_page_shows_the_stored_results():
    students = {"flan-t5-base": "style_yelp_made-pairs.json", "t5-small": "style_yelp_made-pairs_t5-small.json"}
    assert (
        headline.table({name: common.load(common.RESULTS / file) for name, file in students.items()}) in RESULTS_PAGES
    )
    assert everyday.table(common.RESULTS / "fresh_made-pairs.tsv") in RESULTS_PAGES
    for corpus in ("detox", "detox_unpaired"):
        assert pairs.table(common.load(common.RESULTS / f"pairs_{corpus}_test.json")) in RESULTS_PAGES
    assert few_shots.tables(common.load(common.RESULTS / "few_shots.json")) in RESULTS_PAGES
    assert comparison.table(common.load(common.RESULTS / "comparison.json")) in RESULTS_PAGES


def test_every_result_names_its_machine_and_its_commit():
    for path in (*common.RESULTS.rglob("*.json"), *common.RESULTS.glob("*.tsv")):
        text = path.read_text("utf-8")
        stored = json.loads(text if path.suffix == ".json" else text.partition("\n")[0])
        for result in stored.get("trials", {"": stored}).values():
            assert result["machine"]["cpu"] and result["machine"]["commit"], path
    assert common.machine().keys() >= {"cpu", "commit"}


def test_the_judges_are_set_against_the_scorer(data, monkeypatch):
    monkeypatch.setattr(judges, "ENCODER", judges.WORD_COUNTS)
    rows = [json.loads(line) for line in (data / "yelp/test.jsonl").read_text().splitlines()]
    for count in (0, 2, 4):  # of the four positive rows, flipped; no negative row is
        texts = [row["text"].replace("good", "bad") if i < 2 * count else row["text"] for i, row in enumerate(rows)]
        (data / f"{count}.txt").write_text("\n".join(texts))
    outputs = " ".join(f"{data}/{count}.txt" for count in (0, 2, 4))
    in_process("style.judge_agreement", f"{data}/yelp {outputs} --scorer {data}/scorer.py --out {data}/out")
    found = result(data, "judge_agreement")["yelp"]
    assert found["scorer"] == [4, 6, 8] and found[judges.WORD_COUNTS]["s_acc"] == [0, 25, 50]
    assert found[judges.WORD_COUNTS]["pearson"] == pytest.approx(1)


@pytest.mark.slow
def test_the_commands_are_timed_by_method(data, monkeypatch):
    def dam(*arguments):
        if arguments[0] == "bench":  # tests/tools runs it
            return 1.0, json.dumps({"compile_seconds": 7})
        assert cli.run([*map(str, arguments)]) == 0
        return 1000.0, ""

    monkeypatch.setattr(common, "dam", dam)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")  # restores it afterwards
    in_process("speed.commands", f"{data}/yelp {data}/imdb --model {data}/model --out {data}/out")
    found = result(data, "command_speed")
    assert found["compile_seconds"] == {"cold": 7, "cached": 7} and list(found["train"]) == ["auto", "autodiff"]
    assert all(own["outside"] == round(1000 - sum(own["steps"]), 1) < 1000 for own in found["train"].values())


@pytest.mark.slow
def test_reading_is_measured_at_both_sizes(data):
    experiment("style.reading_scale", data / "yelp", data / "work", "--model", data / "model", "--out", data / "out")
    sizes = result(data, "reading_scale")["rows"]
    assert list(sizes) == ["24", str(24 * len(reading_scale.ENDINGS))] and sizes["240"]["peak_gb"] > 0
