"""`sapwood selftest` as a whole: its deadline, its report and its exit code."""

import json
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sapwood.api.selftest import runner
from sapwood.cli.app import app

# It speaks for the real worker, which would import torch again after each failure.
UNLUCKY_WORKER = """
import json, os, signal, sys, time
print("a library's greeting", flush=True)
for line in sys.stdin:
    order = json.loads(line)
    print(json.dumps({"line": "began", "figures": {"is_cpu": 1, "gap": float("nan")}}), flush=True)
    if order["kind"] == "train":
        print("waiting for", os.environ["HF_TOKEN"], "in", os.path.expanduser("~/data"), file=sys.stderr)
        time.sleep(600)
    if order["kind"] == "speed":
        os.kill(os.getpid(), signal.SIGKILL)
    print(json.dumps({"status": "passed", "is_reusable": True}), flush=True)
"""


def selftest(*words):
    return CliRunner().invoke(app, ["selftest", *words], catch_exceptions=False)


def test_a_hang_and_a_crash_are_reported_and_the_other_parts_still_run(monkeypatch):
    monkeypatch.setattr(runner, "WORKER_COMMAND", [sys.executable, "-c", UNLUCKY_WORKER])
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789abcdef")
    result = selftest("--minutes", "0.1", "--json")
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    failed = {part["name"]: part for part in report["parts"] if part["status"] != "passed"}
    assert result.exit_code == 1 and not report["ok"] and len(report["parts"]) == 7
    assert list(failed) == ["train", "speed small-Qwen3"]
    assert "did not end within" in failed["train"]["reason"] and failed["train"]["lines"] == ["began"]
    assert "waiting for ${HF_TOKEN} in ~/data" in failed["train"]["reason"]
    assert "killed by SIGKILL" in failed["speed small-Qwen3"]["reason"]

    chosen = selftest("--only", "gpt-oss", "--only", "SPEED")
    assert chosen.stdout.endswith("FAILED: speed small-Qwen3.\n") and "2 passed" in chosen.stdout


@pytest.mark.parametrize(
    ("words", "said"), [(["--only", "llama"], "The parts are: check"), (["--device", "gpu"], "cuda:N")]
)
def test_a_wrong_option_is_explained(words, said):
    result = selftest(*words)
    assert result.exit_code == 2 and said in result.stderr


@pytest.mark.outside
def test_every_part_passes_on_a_cpu():
    result = selftest("--device", "cpu", "--json")
    report = json.loads(result.stdout)
    assert [part["reason"] for part in report["parts"]] == [""] * 7
    assert (
        result.exit_code == 0 and report["ok"] and {"torch", "transformers"} <= report["environment"].keys()
    )
    figures = {part["name"]: part["figures"] for part in report["parts"]}
    assert figures["train"]["reward_after"] > 2 * figures["train"]["reward_before"]
    for name in ("speed small-Qwen3", "transformers small-Qwen3"):
        assert figures[name]["sampling_tokens_per_second"] > 0 < figures[name]["learning_peak_gb"]
    assert any("tree path" in line for line in report["parts"][1]["log"])
    assert f"{Path.home()}/" not in result.stdout and "sapwood-selftest-" not in result.stdout
