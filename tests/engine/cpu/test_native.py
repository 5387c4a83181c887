"""Building the C kernels, and giving way to torch when that fails or a kernel is wrong."""

import logging
import os
import shutil
import subprocess
import sys
from functools import cache

import pytest
import torch
from support.naive import assert_matches_reference
from support.tiny import make_engine, reference_of

from sapwood.engine.cpu import attention, head, native

pytestmark = pytest.mark.skipif(native.library() is None, reason="needs a C compiler, on Linux")


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-cc", "Install GCC"), ("false", "false failed")])
def test_a_missing_or_broken_compiler_costs_one_line_of_the_log(
    compiler, cause, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    with caplog.at_level(logging.INFO, "sapwood"):
        assert native.library.__wrapped__() is None
    [message] = caplog.messages
    assert cause in message and not [*(tmp_path / "sapwood").iterdir()]


def test_a_cached_build_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    assert native.library.__wrapped__() is not None


@pytest.mark.parametrize("problem", ["unwritable", "damaged"])
def test_a_cache_that_cannot_be_used_is_passed_over(problem, tmp_path, monkeypatch):
    built = native.library()._name
    monkeypatch.setattr(native, "_build", lambda path, flags: shutil.copy(built, path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = tmp_path / "sapwood"
    if problem == "damaged":
        path.mkdir()
        path /= built.rpartition("/")[2]
    path.write_text("not what it should be")
    assert native.library.__wrapped__().lanes() == native.lanes()


def test_kernels_that_are_wrong_give_way(model, tmp_path, monkeypatch, caplog):
    call = native.call

    def faulty(name, *arguments):
        call(name, *arguments)
        if name in ("attend_backward", "head_logits", "project_backward"):
            [*filter(torch.is_tensor, arguments)][-1].mul_(1.01)

    monkeypatch.setattr(native, "call", faulty)
    for module in (attention, head):
        monkeypatch.setattr(module, "_passes_check", cache(module._passes_check.__wrapped__))
    engine = make_engine(model)
    assert not engine.backbone.fused_layers.fused and caplog.text.count("differs from torch") == 2
    assert_matches_reference(engine, reference_of(engine, model, tmp_path), [0])


@pytest.mark.outside
def test_processes_that_start_together_share_one_build_and_torchs_threads(tmp_path):
    script = """
import os, torch
from sapwood.engine.cpu import head
torch.set_num_threads(3)
torch.ones(1 << 20).exp()
before = len(os.listdir("/proc/self/task"))
assert head.supports_native_head(torch.ones(2, 2))
assert len(os.listdir("/proc/self/task")) == before
"""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    processes = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len([*(tmp_path / "sapwood").iterdir()]) == 1
