"""Choosing how the sampler runs its passes, and dividing its memory.

On a GPU, the fast paths are compared with the plain one at start-up, on the model itself. One that differs or
fails gives way to the next: CUDA graphs to eager paged attention, and that to blockwise attention.
"""

import logging
import textwrap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from sapwood.core.errors import InputError
from sapwood.core.sampling import SampleRequest
from sapwood.engine.attention.flex import can_compile
from sapwood.engine.attention.paged import PagedInputs, PagedKernel, gathered_attention
from sapwood.engine.attention.state_cache import NUM_RESERVED_STATES
from sapwood.engine.inference.cuda_graphs import CudaCapture
from sapwood.engine.inference.executor import BlockwiseExecutor
from sapwood.engine.inference.paged_executor import PagedExecutor, PagedOptions
from sapwood.engine.inference.scheduler import Executor, TreeScheduler
from sapwood.engine.inference.sequence import RunningSequence
from sapwood.engine.inference.window_slots import group_window_layers
from sapwood.engine.model.backbone import Backbone
from sapwood.engine.model.rounding import perturbed_embeddings, rounding_tolerance

log = logging.getLogger(__name__)
_TABLE_BYTES_PER_TOKEN = 4 * (PagedExecutor.max_sequences + 1)
_MIN_STATES, _STATES_PER_SEQUENCE = 2, 4
# The probe's prompts are long enough for the kernel to split their keys, and it decodes a few tokens.
_PROBE_TOKENS, _PROBE_PASSES, _PROBE_SEQUENCES, _PROBE_QUERIES = 600, 6, 3, 8
# Even in float32, since Qwen2.5's scores are in the thousands, where the order of a sum moves the softmax.
_KERNEL_TOLERANCE = 0.02


@dataclass(frozen=True)
class DecodePath:
    """How a sampler runs its passes."""

    description: str
    max_tokens: int
    """The longest sequence that its memory holds."""
    new_executor: Callable[[], Executor] | None = None
    """None on the plain path."""
    has_fixed_shapes: bool = False
    smaller: Callable[[], "DecodePath | None"] = lambda: None
    """Returns the same path with less memory, unless that would not hold `max_tokens`."""


def fastest_options(backbone: Backbone) -> PagedOptions | None:
    """Return the fastest way that the device and the settings allow, or None for blockwise attention."""
    settings = backbone.files.settings
    if backbone.device.type != "cuda" or settings.attention == "tree" or not can_compile(backbone.device):
        return None
    from sapwood.engine.attention.paged_kernel import paged_attention

    weights_move = backbone.is_sharded or "parameters" in settings.offload
    return PagedOptions(paged_attention, None if weights_move else partial(CudaCapture, backbone.device))


def choose_decode_path(backbone: Backbone, cache_bytes: int) -> DecodePath:
    """Return the fastest path that passes its check, with caches that take at most `cache_bytes`."""
    context = backbone.files.context
    if not backbone.uses_tree_attention:
        return DecodePath("the plain path, one sequence at a time", context)
    options, problem = fastest_options(backbone), ""
    if options:
        with backbone.fsdp_lockstep(for_sampling=True):
            options, problem = _check(backbone, options)
    if problem:
        log.warning("The sampler is slower than it could be: %s.", problem)
    reason = f" ({problem})" if problem else ""
    if backbone.ranks.all_reduce_min([options is not None])[0] and options:
        name = "paged attention in CUDA graphs" if options.new_capture else "paged attention"
        return _sized_path(backbone, name + reason, options, cache_bytes)
    return _sized_path(backbone, "blockwise attention" + reason, None, cache_bytes)


def _sized_path(backbone: Backbone, description: str, paged: PagedOptions | None, budget: int) -> DecodePath:
    num_slots, num_states, max_tokens = _divide_memory(backbone, budget, paged)

    def smaller() -> DecodePath | None:
        with suppress(InputError):
            if (path := _sized_path(backbone, description, paged, budget * 3 // 4)).max_tokens == max_tokens:
                return path
        return None

    new_executor: Callable[[], Executor] = partial(BlockwiseExecutor, backbone, num_slots, num_states)
    if paged:
        new_executor = partial(PagedExecutor, backbone, num_slots, num_states, max_tokens, paged)
    return DecodePath(description, max_tokens, new_executor, paged is not None, smaller)


def _divide_memory(backbone: Backbone, budget: int, paged: PagedOptions | None) -> tuple[int, int, int]:
    """Return the KV cache's slots, the number of recurrent states, and the longest sequence that fits."""
    context, num_states = backbone.files.context, 0
    max_sequences = (PagedExecutor if paged else BlockwiseExecutor).max_sequences
    if state_bytes := backbone.state_bytes:
        half = budget // 2 // state_bytes - NUM_RESERVED_STATES
        num_states = min(max(half, _MIN_STATES), _STATES_PER_SEQUENCE * max_sequences)
        budget -= (num_states + NUM_RESERVED_STATES) * state_bytes
    slot_bytes, groups = backbone.kv_bytes_per_token, paged.window_groups if paged else None
    if backbone.routers:
        slot_bytes += 2 * backbone.routers.shape[0] * backbone.routers.shape[1]
    if groups:
        slot_bytes += 4 * groups.count - groups.bytes_saved
    if paged:
        context = min(context, budget // (slot_bytes + _TABLE_BYTES_PER_TOKEN))
        budget -= context * _TABLE_BYTES_PER_TOKEN
    slots_per_token = 1 + (groups.count if groups else 0)
    num_slots = min(budget // slot_bytes - 1, max_sequences * context * slots_per_token)  # one is for padding
    # Of a long sequence, only the last window has all of its slots.
    longest = max(num_slots // slots_per_token, num_slots - groups.count * groups.window if groups else 0)
    if (max_tokens := min(context, longest)) < 2:
        states = f", and each sequence's recurrent state {state_bytes:,}" if state_bytes else ""
        problem = f"too small: each token takes {backbone.kv_bytes_per_token:,} bytes{states}."
        raise InputError(problem, "sampler.cache_gb")
    return num_slots, num_states, max_tokens


def _check(backbone: Backbone, options: PagedOptions) -> tuple[PagedOptions | None, str]:
    """Return as much of a fast path as agrees with the plain one, and why the rest does not."""
    length = max(min(_PROBE_TOKENS, backbone.files.context), _PROBE_PASSES + 2)
    sizes = _PROBE_SEQUENCES * length, _STATES_PER_SEQUENCE * _PROBE_SEQUENCES
    expected = _probe(backbone, BlockwiseExecutor(backbone, *sizes), length)
    perturbed = expected
    if backbone.dtype != torch.float32:
        with perturbed_embeddings(backbone.decoder, backbone.dtype):
            perturbed = _probe(backbone, BlockwiseExecutor(backbone, *sizes), length)
    tolerance = rounding_tolerance(_difference(perturbed, expected))

    def compare(executor: Executor) -> str:
        try:
            difference = _difference(_probe(backbone, executor, length), expected)
        except Exception as error:  # a path that is being tried may fail in any way
            return _failure(error)
        return "" if difference <= tolerance else f"changes the model's outputs by {difference:.0%}"

    kernel = _CheckedKernel(options.kernel)
    problem = compare(PagedExecutor(backbone, *sizes, length, PagedOptions(kernel)))
    if problem := kernel.problem or problem:
        return None, f"paged attention {problem}"
    groups = group_window_layers(kernel.layers, backbone.files.context)
    options = replace(options, window_groups=groups)
    if options.new_capture:
        num_slots = sizes[0] * (1 + groups.count) if groups else sizes[0]
        executor = PagedExecutor(backbone, num_slots, sizes[1], length, replace(options, is_trial=True))
        problem = compare(executor)
        if executor.graphs and executor.graphs.error:
            problem = _failure(executor.graphs.error)
        if problem:
            return replace(options, new_capture=None), f"a CUDA graph {problem}"
    return options, ""


@torch.inference_mode()
def _probe(backbone: Backbone, executor: Executor, length: int) -> Tensor:
    """Prefill prompts that share a prefix, decode a few tokens, and return their hidden states [N, H]."""
    scheduler, adapter = TreeScheduler(backbone, executor, _PROBE_TOKENS), [*backbone.published][-1]
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(backbone.vocab_size, (_PROBE_SEQUENCES, length), generator=generator).tolist()
    prompt_length = length - _PROBE_PASSES
    prompts = [ids[0][:prompt_length], [*ids[0][: prompt_length // 2], *ids[1]][:prompt_length], ids[2][:1]]
    sequences = [RunningSequence(SampleRequest(tuple(each), length, adapter=adapter)) for each in prompts]
    hidden: dict[tuple[int, int], Tensor] = {}
    while running := [
        each for each in sequences if len(each.tokens) - len(each.request.prompt) < _PROBE_PASSES
    ]:
        output = scheduler.step(running)
        for sequence, row, _ in output.ready:
            number, position = sequences.index(sequence), len(sequence.tokens)
            hidden[number, position] = output.hidden[row].float().clone()
            sequence.tokens.append(ids[number][position - 1])
    return torch.stack([hidden[key] for key in sorted(hidden)])


class _CheckedKernel:
    """A kernel that compares some of each call's tokens with `gathered_attention`.

    It never raises, since under FSDP every rank must finish the pass.
    """

    def __init__(self, kernel: PagedKernel) -> None:
        self._kernel, self.problem = kernel, ""
        self._calls: dict[int, PagedInputs] = {}

    @property
    def layers(self) -> list[PagedInputs]:
        """One call for each attention layer, in their order."""
        return [*self._calls.values()]

    def __call__(self, inputs: PagedInputs) -> Tensor:
        self._calls[inputs.key.data_ptr()] = inputs
        query, rows, positions = inputs.query, inputs.rows, inputs.positions
        if not self.problem:
            try:
                output = self._kernel(inputs)
                some = slice(0, None, max(len(query) // _PROBE_QUERIES, 1))
                part = inputs._replace(query=query[some], rows=rows[some], positions=positions[some])
                if not (error := _errors(output[some], gathered_attention(part)).max()) <= _KERNEL_TOLERANCE:
                    self.problem = f"differs from plain attention by {error:.1%}"
            except Exception as error:
                self.problem = _failure(error)
            else:
                return output
        return query.new_zeros(*query.shape[:2], inputs.value.shape[2])


def _errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Return each token's relative error [N]."""
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    errors: Tensor = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)
    return errors


def _difference(actual: Tensor, expected: Tensor) -> float:
    """Return the relative error of hidden states [N, H].

    Rounding may send a few tokens to other experts, so a quarter of them are let off.
    """
    return float(_errors(actual, expected).quantile(0.75))


def _failure(error: Exception) -> str:
    return f"fails with {type(error).__name__}: {textwrap.shorten(str(error), 300)}"
