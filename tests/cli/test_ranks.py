"""Runs on several ranks, from the command line."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

import sapwood
from sapwood.engine.distributed import launch

pytestmark = pytest.mark.outside


def command(*words):
    return [*words, "train", "--quiet", "--out=run", "model.lora=null", "train.checkpoint_every=1"]


def wait_for_a_checkpoint(project, process):
    while not [*project.glob("run/checkpoints/*/optimizer-*")]:
        assert process.poll() is None
        time.sleep(0.05)


def test_torchrun_stops_on_a_signal_and_the_run_goes_on_with_three_ranks_of_its_own(project, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", launch._LOOPBACK)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "sapwood"]
    with subprocess.Popen([*command(*launcher), "parallel=fsdp", "train.steps=1000"]) as launched:
        wait_for_a_checkpoint(project, launched)
        family = psutil.Process(launched.pid).children(recursive=True)
        launched.send_signal(signal.SIGTERM)
    stopped = sapwood.Run(project / "run").result
    assert stopped.status == "interrupted" and not psutil.wait_procs(family, 10)[1]
    longer = {"train": {"steps": stopped.steps + 2}, "quiet": True}
    resumed = sapwood.train("run", resume=True, parallel={"name": "fsdp", "ranks": 3}, **longer)
    unbroken = sapwood.train("run", out="unbroken", parallel=None, **longer)
    assert [metric["reward"] for metric in resumed.metrics] == [
        metric["reward"] for metric in unbroken.metrics
    ]
    assert len([*resumed.checkpoint.glob("optimizer*")]) == 3 and not psutil.Process().children()


@pytest.mark.parametrize("kind", ["data", "fsdp"])
def test_a_rank_that_is_killed_ends_the_run_with_its_checkpoint_whole(kind, project):
    words = [
        *command(sys.executable, "-m", "sapwood"),
        f"parallel={{name: {kind}, ranks: 2}}",
        "train.steps=1000",
    ]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as trainer:
        while not ((project / "run/result.json").exists() and sapwood.Run(project / "run").checkpoint):
            assert trainer.poll() is None
            time.sleep(0.05)
        [other] = [
            child for child in psutil.Process(trainer.pid).children() if launch.__name__ in child.cmdline()
        ]
        other.kill()
        stderr = trainer.communicate(timeout=60)[1]
    assert trainer.returncode == 1 and "Rank 1 was killed by SIGKILL" in stderr and "Traceback" not in stderr
    assert sapwood.evaluate("run", quiet=True).episodes == 8
