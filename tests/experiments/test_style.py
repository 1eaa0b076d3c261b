import json

import pytest

from tests.experiments.test_kyc import experiment
from tests.style import toy

# Stands in for the outside scorer: every metric is the number of lines that have "bad".
SCORER = """
import sys
for path in sys.argv[2:]:
    print(path, *(f"{name} {open(path).read().count('bad')}" for name in ("acc", "bleu1", "g", "same")))
"""


@pytest.fixture
def data(tmp_path):
    toy.write(tmp_path)
    (tmp_path / "food").rename(tmp_path / "yelp")
    (tmp_path / "scorer.py").write_text(SCORER)
    return tmp_path


def test_a_comparison_system_stands_beside_its_authors_outputs(data):
    (data / "controlgen_100pct.txt").write_text("bad\n" * 77)
    flags = f"--scorer {data}/scorer.py --published {data} --only controlgen --steps 1 --out {data}/out.json"
    printed = experiment("comparison", data, data / "work", *flags.split())
    found = json.loads((data / "out.json").read_text())["systems"]["controlgen"]
    assert found["ours"]["g"] == (data / "work/controlgen.test").read_text().count("bad")
    assert "| controlgen | 1 + 1 |" in printed and printed.endswith("| 77.0 | 77.0 | 77.0 |\n")
