"""The package as users get it: in a new environment, outside the checkout, with only its own dependencies."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parent.parent
pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]


def run(*words, cwd=None):
    return subprocess.run(
        list(map(str, words)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_init_then_train_works_after_installing(source, environment, tmp_path):
    package = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", CHECKOUT)
        [package] = (tmp_path / "dist").glob("*.whl")
    run(environment / "pip", "uninstall", "--quiet", "--yes", "sapwood")
    tested = ["--constraint", CHECKOUT / "constraints.txt"]
    run(environment / "pip", "install", "--quiet", "--no-compile", *tested, package)

    run(environment / "sapwood", "init", cwd=tmp_path)
    (tmp_path / "few.jsonl").write_text("".join((tmp_path / "eval.jsonl").read_text().splitlines(True)[:4]))
    smaller = ["train.steps=1", "train.tasks_per_step=2", "tasks.eval=few.jsonl"]
    result = json.loads(run(environment / "sapwood", "train", *smaller, "--json", cwd=tmp_path))

    assert (result["status"], result["final"]["episodes"], result["final"]["failed_episodes"]) == (
        "completed",
        4,
        0,
    )
    assert list(environment.parent.glob("lib/*/site-packages/sapwood/py.typed"))
    assert list(environment.parent.glob("lib/*/site-packages/sapwood/engine/cpu/csrc/matmul.h"))
