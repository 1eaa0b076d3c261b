import runpy
import sys

import pytest

from tests.experiments.helpers import ROOT
from tests.style.test_stored_run import STORED

SCRIPT = ROOT / "examples/t5_daml.py"


@pytest.mark.slow
def test_the_script_lowers_its_loss(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), str(STORED / "model")])
    runpy.run_path(str(SCRIPT))
    losses = [float(line) for line in capsys.readouterr().out.split()]
    assert losses[-1] < losses[0]
