"""The demo, with its real model."""

from pathlib import Path

import pytest

import sapwood
from sapwood.runs.doctor.diagnosis import diagnose_run


@pytest.mark.outside
def test_the_demo_learns_and_is_not_accused_of_forgetting(tmp_path):
    run = sapwood.train(Path(sapwood.__file__).parent / "examples/calculator", out=tmp_path, quiet=True)
    result = run.result
    assert result.baseline.reward < 0.2 and result.final.reward > 0.8
    assert result.drift.answered >= 8 and result.drift.kl > 0 and not result.drift.forgot
    assert diagnose_run(run) == []
