import contextlib
import gzip
import json
import shutil
import subprocess
import sys

import pytest

from dam_jax.kyc.service.registry import Registry
from tests.cli.helpers import assert_refused, dam
from tests.kyc import toy
from tests.kyc.test_stored import EXPECTED, STORED, flat


@pytest.fixture(scope="module", autouse=True)
def workspace(tmp_path_factory):
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("kyc") / "stored")
    toy.write(folder, "classify")
    (folder / "empty").mkdir()
    (folder / "in.txt").write_text("\n".join(EXPECTED["texts"]) + "\n", "utf-8")
    (folder / "negative.json").write_text('{"version": 1, "texts": 1, "words": 1, "counts": {"a": -1}}')
    with contextlib.chdir(folder):
        yield folder


def test_train_and_evaluate(workspace, capfd):
    with (workspace / "clients/c/test.jsonl").open("a") as file:  # the toy's other test rows all occur in training
        file.write('{"text": "all is joy", "label": "up"}\n')
    assert (
        dam("kyc train classify clients --model bert --head concat --steps 2 --hold-out a --hold-out b --out run") == 0
    )
    capfd.readouterr()
    assert dam("kyc evaluate run clients --limit 4 --json") == dam("kyc evaluate run clients --limit 4") == 0
    result, _, *table = capfd.readouterr().out.splitlines()
    seen = {name: own["seen"] for name, own in json.loads(result)["clients"].items()}
    assert seen == {name: name in "c" for name in (*"abc", "new")} and len(table) == 7
    assert json.loads(result)["not_scored"] == dict.fromkeys("def", "the run trained on all its rows")
    assert dam("kyc evaluate run clients/d") == 2 and "trained on all its rows" in capfd.readouterr().err


def test_predict(capfd):
    assert dam("kyc predict ner_2 in.txt --sketch sketch_1.json") == 0
    assert flat(map(json.loads, capfd.readouterr().out.splitlines())) == pytest.approx(flat(EXPECTED["ner"]), abs=5e-3)


def test_one_word_rule_serves_every_format_without_jax(workspace):
    (workspace / "a.txt").write_bytes("\ufeffZoe\u0308's cat\r\n\r\ncat 42\r\n".encode())
    (workspace / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "Zo\\u00eb\'s cat"}\n{"text": "cat 42"}'))
    (workspace / "a.conll").write_text("-DOCSTART- O\n\nZoë B-PER\n's O\ncat O\n\ncat O\n42 O\n", "utf-8")
    code = "import sys; from dam_jax import cli; sys.exit(cli.run(sys.argv[1:]) or 'jax' in sys.modules)"
    command = ["kyc", "sketch", "a.txt", "a.jsonl.gz", "a.conll", "--out", "a.json", "--force"]
    for least, counts in (("1", {"cat": 6, "42": 3, "Zoë": 3, "s": 3}), ("4", {"cat": 6})):
        subprocess.run([sys.executable, "-c", code, *command, "--min-count", least], check=True)
        assert json.loads((workspace / "a.json").read_bytes()) == {
            "version": 2,
            "texts": 6,
            "words": 15,
            "counts": counts,
        }


def test_the_operators_commands_do_not_import_jax():
    code = "import sys; from dam_jax import cli; sys.exit(cli.run(sys.argv[1:]) or 'jax' in sys.modules)"
    listed = subprocess.check_output([sys.executable, "-c", code, "kyc", "clients", "list", "--db", "clients_1.db"])
    assert json.loads(listed)["id"] == EXPECTED["client"]["id"]


def test_the_operator_adds_lists_rotates_and_removes(workspace, capfd):
    def printed(command):
        assert dam(f"kyc clients {command} --db own.db") == 0
        return [json.loads(line) for line in capfd.readouterr().out.splitlines()]

    (added,) = printed("add sketch_1.json")
    assert [each["id"] for each in printed("list")] == [added["id"]]
    (rotated,), clients = printed(f"rotate {added['id']}"), Registry(workspace / "own.db")
    assert clients.find(added["token"]) is None and clients.find(rotated["token"])[0] == added["id"]
    assert printed(f"remove {added['id']}") == printed("list") == []


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train tag clients --out new", "tag"),
        ("train classify nowhere --out new", "no such folder"),
        ("train classify empty --out new", "has no client"),
        ("train classify clients clients/a --out new", "both be the client a"),
        ("train classify clients --hold-out z --out new", "cannot hold out z"),
        ("train classify clients --head best --out new", "head"),
        ("train classify clients --model t5-tiny --out new", "only bert"),
        ("train classify clients --model lm_2 --out new", "trained for lm"),
        ("train ner clients --out new", "needs a tag for each word"),
        ("train lm clients --model bert --out new", "only gpt2"),
        ("sketch nowhere.txt --out new", "nowhere.txt: no such file"),
        ("sketch in.txt --out in.txt", "would overwrite"),
        ("predict lm_2 in.txt --sketch negative.json", "counts.a"),
        ("predict lm_2 in.txt --sketch in.txt", "is not a sketch"),
        ("predict clients in.txt", "is not a run"),
        ("evaluate lm_2 clients --split dev", "has a dev file"),
        ("serve lm_2 --db lm_2/db", "inside the run"),
        ("serve lm_2 --db new --host 0.0.0.0", "DAM_OPERATOR_KEY"),
        ("serve lm_2 --db in.txt --port 0", "not a database"),
        ("clients list --db new", "no such database"),
        ("clients remove nobody --db clients_1.db", "no client nobody"),
    ],
)
def test_a_mistake_exits_with_2_and_one_line_and_writes_nothing(workspace, capfd, command, cause):
    assert_refused(f"kyc {command}", cause, workspace, capfd)
