"""Hybrids' recurrent layers on the tree path, against transformers' own."""

import asyncio
import random

import pytest
import torch
import transformers
from support.naive import assert_matches_reference, episode_level_loss, random_examples
from support.tiny import make_engine, reference_of, take_gradient
from torch.utils._python_dispatch import TorchDispatchMode

from sapwood import InputError
from sapwood.engine.attention.state_cache import INITIAL_STATE, PADDING_STATE, StateBatch, StateCache
from sapwood.engine.model import recurrent_layers
from sapwood.engine.recurrent import sampling
from sapwood.engine.recurrent.mixers import find_mixers, mixer_shape
from sapwood.engine.recurrent.sampling import sampling_batch
from sapwood.engine.recurrent.scan import RecurrentKernels, recurrent_step

CPU = torch.device("cpu")
KINDS = ["qwen3_5", "nemotron_h", "hybrid"]
RELATIVES = ["qwen3_5_moe", "qwen3_next", "lfm2_moe", "bamba", "granite_hybrid"]
LORA_OR_FULL = pytest.mark.parametrize("lora", [{"rank": 4, "alpha": 8}, None], ids=["lora", "full"])


def mixer_of(folder):
    """Return a tiny model's recurrent layer, and the function that computes it on a flat batch."""
    [found] = find_mixers(transformers.AutoModelForCausalLM.from_pretrained(folder)).items()
    return found


@pytest.mark.parametrize("name", KINDS)
@torch.inference_mode()
def test_passes_through_the_state_cache_give_the_layers_own_outputs(name, models):
    module, mixer = mixer_of(models(name))
    rng, cache = random.Random(0), StateCache(40, CPU)
    torch.manual_seed(0)
    inputs = {INITIAL_STATE: torch.empty(0, 32)}  # by slot, all that its state has seen
    for lengths in ([2, 70], [1, 1, 1], [1, 5, 1, 2], [3, 9, 2], [1]):
        sources = rng.choices([*inputs][-4:], k=len(lengths))
        targets = [len(inputs) + 1 + index for index in range(len(lengths))]
        hidden = torch.randn(sum(lengths), 32)
        states = StateBatch(cache, torch.tensor(sources), torch.tensor(targets), lengths)
        outputs = mixer(module, hidden, sampling_batch(states, RecurrentKernels()))
        for source, target, new, output in zip(
            sources, targets, hidden.split(lengths), outputs.split(lengths), strict=True
        ):
            inputs[target] = torch.cat([inputs[source], new])
            torch.testing.assert_close(
                output, module(inputs[target][None])[0, -len(new) :], atol=1e-4, rtol=1e-4
            )
    assert mixer_shape(module).state_bytes == sum(tensor[0].nbytes for tensor in cache._tensors.values())


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((str(operator), [getattr(arg, "shape", None) for arg in args]))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_a_decoding_step_runs_the_same_operators_for_any_slots(name, models):
    (module, mixer), cache, logs = mixer_of(models(name)), StateCache(3, CPU), []
    for slots in (
        [[0, 0, 0], [2, 3, 4]],
        [[2, 3, 4], [2, 3, 4]],
        [[2, 0, 0], [3, PADDING_STATE, PADDING_STATE]],
    ):
        states, hidden = StateBatch(cache, *torch.tensor(slots), [1] * 3), torch.ones(3, 32)
        with OperatorLog() as log:
            mixer(module, hidden, sampling_batch(states, RecurrentKernels()))
        logs.append(log.calls)
    assert logs[1] == logs[2]
    assert not [name for name, _ in logs[2] if "local_scalar" in name or "lift_fresh" in name]


@LORA_OR_FULL
@pytest.mark.parametrize(
    "name", [*KINDS, *(pytest.param(name, marks=pytest.mark.outside) for name in RELATIVES)]
)
def test_trees_have_the_models_own_gradients_whole_or_cut_into_passes(name, lora, models, tmp_path):
    for budget, checkpointing in ((1024, bool(lora)), (5, not lora)):
        settings = {"lora": lora, "attention": "tree", "checkpointing": checkpointing}
        engine = make_engine(models(name), micro_batch_tokens=budget, **settings)
        assert_matches_reference(engine, reference_of(engine, models(name), tmp_path / str(budget)), [1])


@LORA_OR_FULL
@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("nemotron_h", marks=pytest.mark.outside), "hybrid"])
def test_in_bfloat16_a_tree_is_as_exact_as_the_models_own_code(name, lora, models):
    def gradient(**settings):
        learner = make_engine(models(name), lora=lora, micro_batch_tokens=16, **settings).learner
        asyncio.run(learner.accumulate(random_examples(1), episode_level_loss))
        return take_gradient(learner.parameters.items())

    exact = gradient(attention="plain")
    tree, plain = (gradient(attention=path, dtype="bfloat16") - exact for path in ("tree", "plain"))
    assert tree.norm() < 2 * plain.norm()


def forgetful_step(inputs, cache, sources, targets):
    return recurrent_step(inputs, cache, sources * 0, targets)


@pytest.mark.parametrize("fault", ["step", "conv"])
def test_a_layer_that_fails_the_comparison_at_load_keeps_its_own_code(fault, models, tmp_path, monkeypatch):
    if fault == "step":
        monkeypatch.setattr(
            recurrent_layers, "RecurrentKernels", lambda: RecurrentKernels(step=forgetful_step)
        )
    else:
        monkeypatch.setattr(sampling, "convolve", lambda window, *_: window[:, -1:])
    with pytest.raises(InputError, match="differ from its own"):
        make_engine(models("qwen3_5"), attention="tree")
    engine = make_engine(models("qwen3_5"))
    assert not (engine.backbone.uses_tree_attention or engine.backbone.state_bytes)
    assert_matches_reference(engine, reference_of(engine, models("qwen3_5"), tmp_path), [1])
