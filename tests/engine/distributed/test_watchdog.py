"""A rank that dies or raises ends all the others, wherever they are waiting, and the error says why."""

import asyncio
import os
import signal
import threading
from contextlib import contextmanager
from functools import partial

import psutil
import pytest
import torch
from support.naive import episode_level_loss, random_examples
from support.tiny import make_engine

from sapwood import InputError, RunError
from sapwood.engine.distributed import launch, watchdog
from sapwood.engine.memory import OutOfMemory

pytestmark = [pytest.mark.outside, pytest.mark.timeout(120)]


@contextmanager
def doomed_ranks(count):
    """Start ranks, and check that the others exit by themselves before anything shuts them down."""
    with launch._start_locally(count) as ranks:
        others = [*map(psutil.Process, ranks.run_each([os.getpid] * count)[1:])]
        yield ranks
        assert not psutil.wait_procs(others, 20)[1]


def test_a_killed_rank_frees_those_that_wait_as_if_in_nccl(monkeypatch):
    """NCCL notices no death: rank 0 waits until its communicators are aborted, and rank 1 for ever."""
    aborted = threading.Event()
    monkeypatch.setattr(watchdog, "abort_device_collectives", aborted.set)
    with doomed_ranks(3) as ranks:
        jobs = [aborted.wait, lambda: threading.Event().wait(), lambda: os.kill(os.getpid(), signal.SIGKILL)]
        with pytest.raises(RunError, match="Rank 2 was killed by SIGKILL"):
            ranks.run_each(jobs)
        with pytest.raises(RunError, match="Rank 2 was killed"):
            ranks.run_on_all(int)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_runs_out_of_memory_while_another_reduces_ends_both(failing):
    def step(ranks):
        ranks.all_reduce_sum([torch.empty(1 << 60 if ranks.rank == failing else 1, dtype=torch.uint8)])

    def refuse():
        raise InputError("not this one")

    with doomed_ranks(2) as ranks:
        with pytest.raises(InputError, match="not this one"):  # on all ranks, which so stay in step
            ranks.run_on_all(refuse)
        assert ranks.run_on_all(ranks.all_reduce_max, [3]) == [3]
        with pytest.raises(RunError, match=f"Rank {failing} ran out of memory.*sapwood estimate"):
            ranks.run_on_all(step, ranks)


def test_an_error_in_one_ranks_sharded_pass_is_the_error_of_the_run(model):
    def run_out_in_second_layer(backbone):
        backbone.decoder.layers[1].mlp.register_forward_hook(
            lambda *_: torch.empty(1 << 60, dtype=torch.uint8)
        )

    with doomed_ranks(2) as ranks:
        engine = make_engine(model, parallel="fsdp", ranks=ranks)
        ranks.run_each([int, partial(run_out_in_second_layer, engine.backbone)])
        with pytest.raises(OutOfMemory, match="tokens ran out of memory"):
            asyncio.run(
                engine.learner.accumulate(random_examples(0) + random_examples(1), episode_level_loss)
            )
