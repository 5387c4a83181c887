"""The self-test's parts, in this process: what they count, and that faults in the engine fail them."""

import gc
import math
import time

import pytest
import torch
from support.recorded_graphs import decode_as_on_a_gpu
from transformers import AttentionInterface

from sapwood.api.selftest import agreement, baseline, speed, worker
from sapwood.api.selftest.device import release_memory
from sapwood.api.selftest.limits import Limits
from sapwood.api.selftest.plan import FULL_WORKLOAD
from sapwood.api.selftest.random_model import count_parameters, make_config
from sapwood.engine.attention.tree_attention import TREE_ATTENTION, tree_attention
from sapwood.engine.inference.sampler import BuiltinSampler
from sapwood.engine.model import files
from sapwood.engine.model.backbone import Backbone

outside = pytest.mark.outside
RATES = {"device": {"bytes_per_second": 1e10, "flops": 1e11}}


@pytest.fixture
def run(tmp_path):
    """Run a part, and return its result with all its figures."""

    def run(kind, shape="small-Qwen3", device="cpu", seconds=60):
        order = {"kind": kind, "shape": shape, "device": device, "is_small": True, "folder": tmp_path}
        order |= {"ends_at": time.monotonic() + seconds, "earlier": RATES}
        figures = {}
        return worker.run_part(order, lambda message: figures.update(message["figures"])) | figures

    return run


@pytest.mark.parametrize(
    ("shape", "layers", "billions"),
    [
        ("Qwen3-1.7B", 28, 1.72),
        ("Qwen3-8B", 36, 8.19),
        ("Qwen3-30B-A3B", 48, 30.53),
        ("gpt-oss-20b", 24, 20.91),
        ("Qwen3.5-9B", 32, 8.95),  # without its vision encoder
    ],
)
def test_a_shape_at_its_full_depth_has_the_published_models_weights(shape, layers, billions):
    assert round(count_parameters(make_config(shape, num_hidden_layers=layers)) / 1e9, 2) == billions


def test_the_limits_of_an_h100_are_those_worked_out_by_hand():
    limits = Limits(make_config("Qwen3-8B"), FULL_WORKLOAD, 2, bytes_per_second=3e12, flops=790e12)
    # A step reads 15.1 GB of weights, and for 256 requests the keys of 456 tokens on average, at 147 kB each.
    step = (15.14e9 + 256 * 456 * 147_456) / 3e12
    assert limits.sampling_seconds([512] * 256) == pytest.approx(512 * step, rel=0.03)
    assert limits.learning_tokens_per_second == pytest.approx(790e12 / (4 * 7.57e9), rel=0.03)


def in_attention(change):
    def plant(monkeypatch):
        def faulty(module, query, key, value, mask, **options):
            # The engine's own comparison at load has fewer tokens, and would see some of these faults first.
            if query.shape[2] > 20:
                key, options = change(key, options)
            return tree_attention(module, query, key, value, mask, **options)

        monkeypatch.setitem(AttentionInterface._global_mapping, TREE_ATTENTION, faulty)

    return plant


def stale_sampler(monkeypatch):
    async def update_weights(*_):
        pass

    monkeypatch.setattr(BuiltinSampler, "update_weights", update_weights)


@pytest.mark.parametrize(
    ("shape", "plant", "said"),
    [
        pytest.param("small-Qwen3", stale_sampler, "sampler against learner.", id="a stale adapter"),
        pytest.param(
            "small-Qwen3",
            in_attention(lambda key, options: (key + 0.2 * (key.detach() - key), options)),
            "explain: gradient",
            id="a fifth of the keys' gradient is lost",
        ),
        pytest.param(
            "small-gpt-oss",
            in_attention(lambda key, options: (key, options | {"s_aux": options["s_aux"] - 1})),
            "learner against plain",
            id="weaker sinks",
            marks=outside,
        ),
        pytest.param(
            "small-gpt-oss",
            in_attention(lambda key, options: (key, options | {"sliding_window": None})),
            "learner against plain",
            id="no window",
            marks=outside,
        ),
    ],
)
def test_a_planted_fault_fails_the_check(shape, plant, said, run, monkeypatch):
    plant(monkeypatch)
    result = run("check", shape)
    assert result["status"] == "failed" and said in result["reason"]


def test_a_check_that_could_not_fail_does_not_pass(run, monkeypatch):
    monkeypatch.setattr(agreement, "TOLERANCE", 1000)
    assert "a planted fault passes too" in run("check")["reason"]


def test_a_model_is_cut_or_skipped_to_fit_the_device(run, monkeypatch):
    def skip(trial, config, dtype):
        raise agreement.Skipped("enough")

    monkeypatch.setattr(agreement, "_run_engine", skip)
    for module in (agreement, speed):
        monkeypatch.setattr(module, "available_memory", lambda _: 15 * 2**30)
    assert run("check", "Qwen3-1.7B")["layers"] == 28
    assert run("check", "Qwen3-8B")["layers"] == 2
    assert "4 layers need 22 GB, and 15 GB are free" in run("check", "Qwen3.5-9B")["reason"]
    assert run("speed", "Qwen3-8B")["status"] == "skipped"


def test_without_peft_the_baseline_is_skipped_with_a_reason(run, monkeypatch):
    monkeypatch.setattr(baseline, "find_spec", lambda name: None)
    assert run("transformers") == {"status": "skipped", "reason": "PEFT is not installed: pip install peft"}


def test_an_allocation_that_fails_is_named(run, monkeypatch):
    monkeypatch.setitem(worker.PARTS, "check", lambda trial: torch.empty(2**58))
    reason = run("check")["reason"]
    assert reason.startswith("It ran out of memory.") and "torch.empty(2**58)" in reason


def count_backbones():
    return sum(type(each) is Backbone for each in gc.get_objects())


@outside
@pytest.mark.parametrize("kind", ["check", "speed", "transformers"])
def test_a_part_runs_on_an_accelerator_even_with_no_time_left(kind, accelerator, run, monkeypatch):
    monkeypatch.setattr(worker, "choose_device", files.choose_device)  # which may be the second device's
    if kind == "check":
        decode_as_on_a_gpu(monkeypatch)
    release_memory()
    before = count_backbones()
    result = run(kind, device=accelerator, seconds=0)
    assert result.pop("status") == "passed", result
    assert len(result) > 3 and all(0 <= value < math.inf for value in result.values())
    release_memory()
    assert count_backbones() == before, "the next part would find the device's memory taken"
