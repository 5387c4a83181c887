"""Hybrids' recurrent layers on the tree path, against transformers' own."""

import asyncio
import random
from functools import partial

import pytest
import torch
import transformers
from support.naive import assert_matches_reference, episode_level_loss, random_examples
from support.tiny import make_engine, reference_of, take_gradient
from support.trees import group
from torch.utils._python_dispatch import TorchDispatchMode

from sapwood import InputError
from sapwood.core.learning import Example
from sapwood.engine.attention.state_cache import INITIAL_STATE, PADDING_STATE, StateBatch, StateCache
from sapwood.engine.model import recurrent_layers
from sapwood.engine.recurrent import sampling
from sapwood.engine.recurrent.mixers import find_mixers, mixer_shape
from sapwood.engine.recurrent.sampling import sampling_batch
from sapwood.engine.recurrent.scan import RecurrentKernels, recurrent_step

CPU = torch.device("cpu")
KINDS = ["qwen3_5", "nemotron_h", "hybrid"]
LORA_OR_FULL = pytest.mark.parametrize("lora", [{"rank": 4, "alpha": 8}, None], ids=["lora", "full"])


def gradient_of(folder, **settings):
    learner = make_engine(folder, micro_batch_tokens=16, **settings).learner
    asyncio.run(learner.accumulate(random_examples(1), episode_level_loss))
    return take_gradient(learner.parameters.items())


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


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    "settings",
    [
        {"micro_batch_tokens": 1024, "checkpointing": True},
        {"micro_batch_tokens": 5, "checkpointing": True, "lora": None},
        pytest.param({"micro_batch_tokens": 2, "checkpointing": False}, marks=pytest.mark.outside),
        pytest.param(
            {"micro_batch_tokens": 9, "offload": ["activations", "parameters"]}, marks=pytest.mark.outside
        ),
    ],
    ids=["whole", "cut", "cut shorter than the convolution", "offloaded"],
)
def test_trees_have_the_models_own_gradients_whole_or_cut_into_passes(name, settings, models, tmp_path):
    engine = make_engine(models(name), attention="tree", **settings)
    assert_matches_reference(engine, reference_of(engine, models(name), tmp_path), [0])


@pytest.mark.outside
@pytest.mark.parametrize("name", KINDS)
def test_a_long_prompt_is_computed_once_for_the_plain_gradient(name, models):
    examples = [Example(trace, number - 3.5) for number, trace in enumerate(group(900, 10))]
    tree, plain = (
        make_engine(models(name), micro_batch_tokens=200, attention=path).learner
        for path in ("tree", "plain")
    )
    report, _ = (asyncio.run(learner.accumulate(examples, episode_level_loss)) for learner in (tree, plain))
    actual, expected = (take_gradient(learner.parameters.items()) for learner in (tree, plain))
    assert (actual - expected).norm() < 1e-4 * expected.norm()
    assert report.tokens_computed == 900 + 8 * 9


@pytest.mark.outside
@pytest.mark.parametrize("name", KINDS)
def test_qlora_has_the_plain_paths_gradient(name, models):
    pytest.importorskip("bitsandbytes")
    actual, expected = (
        gradient_of(models(name), quantize="nf4", attention=path) for path in ("tree", "plain")
    )
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@LORA_OR_FULL
@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("nemotron_h", marks=pytest.mark.outside), "hybrid"])
def test_in_bfloat16_a_tree_is_as_exact_as_the_models_own_code(name, lora, models):
    gradient = partial(gradient_of, models(name), lora=lora)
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
