import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[1] / "benchmarks/soak.py"


@pytest.mark.outside
def test_a_short_soak(model):
    command = [sys.executable, SOAK, "--steps=16", "--kills=1", "--model", model]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
