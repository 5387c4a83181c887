"""The recurrence of the gated delta rule and of Mamba-2, and their causal convolution, in plain torch.

Each head keeps a state S [K, V], which a token decays, writes to and reads:

    S <- exp(dt * A) * S
    S <- S + outer(key, update)
    output = query @ S

In Mamba-2 (https://arxiv.org/abs/2405.21060) the update is `dt * value`. In the gated delta rule
(https://arxiv.org/abs/2412.06464) it is `beta * (value - key @ S)`, and queries and keys are normalized.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import silu, threshold

from sapwood.engine.transfers import to_device

NORM_EPSILON = 1e-6
_MAX_CHUNK = 64
# A smaller decay counts as zero, since a CPU is very slow on the denormal numbers that it would lead to.
_MIN_LOG_DECAY = -40.0
_CPU_CACHE_BYTES = 1 << 21


class ScanInputs(NamedTuple):
    """What T tokens give the recurrence of H heads, which share queries and keys in G groups."""

    query: Tensor
    """[T, G, K]."""
    key: Tensor
    """[T, G, K]."""
    value: Tensor
    """[T, H, V]."""
    dt: Tensor
    """[T, H], float32: the time step."""
    A: Tensor
    """[H], float32: the logarithm of the decay in one unit of time."""
    beta: Tensor | None = None
    """[T, H]: the delta rule's writing strength. Mamba-2 has none."""

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """The shape [H, K, V] of one sequence's state."""
        return self.value.shape[1], self.key.shape[2], self.value.shape[2]

    def select(self, rows: Tensor) -> "ScanInputs":
        """Return the inputs of the tokens [N]."""
        query, key, value, dt = (tensor.index_select(0, rows) for tensor in self[:4])
        beta = None if self.beta is None else self.beta.index_select(0, rows)
        return ScanInputs(query, key, value, dt, self.A, beta)

    def split(self, sizes: Sequence[int]) -> list["ScanInputs"]:
        """Split the tokens into consecutive parts."""
        query, key, value, dt = (tensor.split_with_sizes(sizes) for tensor in self[:4])
        beta = [None] * len(sizes) if self.beta is None else self.beta.split_with_sizes(sizes)
        return list(map(ScanInputs, query, key, value, dt, [self.A] * len(sizes), beta))


class Chunks(NamedTuple):
    """Sequences cut into N chunks of C tokens: every first chunk, then every second one, and so on."""

    tokens: Tensor
    """[N * C]: the token at each place. Padding repeats the sequence's last."""
    is_token: Tensor
    """[N * C, 1]: 0 for padding, and otherwise 1."""
    places: Tensor
    """[T]: each token's place."""
    counts: list[int]
    """How many sequences have a first chunk, a second one, and so on."""


@dataclass(frozen=True)
class Sequences:
    """Independent sequences that lie one after another in a flat batch, the longest first."""

    lengths: Sequence[int]
    device: torch.device

    @cached_property
    def host_offsets(self) -> Tensor:
        """[S + 1]: where each starts, and the last ends. Fused kernels call this `cu_seqlens`."""
        return torch.from_numpy(np.cumsum([0, *self.lengths]))

    @cached_property
    def offsets(self) -> Tensor:
        """`host_offsets`, on the device."""
        return indices_to_device(self.device, self.host_offsets.numpy())[0]

    @cached_property
    def padded(self) -> Chunks:
        """The sequences as a padded batch, with one chunk for each."""
        return self._cut(self.lengths[0])

    @cached_property
    def chunks(self) -> Chunks:
        """The sequences in chunks, which are short enough that padding at most doubles the tokens."""
        return self._cut(min(_MAX_CHUNK, -(-sum(self.lengths) // len(self.lengths))))

    def _cut(self, size: int) -> Chunks:
        lengths = np.array(self.lengths)
        has_chunk = np.arange(0, lengths[0], size)[:, None] < lengths
        number, sequence = np.nonzero(has_chunk)
        positions, length = number[:, None] * size + np.arange(size), lengths[sequence, None]
        tokens = ((lengths.cumsum() - lengths)[sequence, None] + np.minimum(positions, length - 1)).ravel()
        is_token = (positions < length).ravel()
        places = np.flatnonzero(is_token)[tokens[is_token].argsort()]
        sent = indices_to_device(self.device, tokens, is_token, places)
        return Chunks(sent[0], sent[1][:, None], sent[2], has_chunk.sum(1).tolist())


def indices_to_device(device: torch.device, *arrays: NDArray[Any]) -> Sequence[Tensor]:
    """Move integer arrays to the device in one copy."""
    joined = to_device(np.concatenate(arrays), device)
    return joined.split_with_sizes([len(array) for array in arrays])


Scan = Callable[[ScanInputs, Tensor, Sequences], tuple[Tensor, Tensor]]
Step = Callable[[ScanInputs, Tensor, Tensor, Tensor], Tensor]
Convolution = Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]


def chunked_scan(inputs: ScanInputs, states: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """Return the outputs [T, H, V] and final states of sequences that start from states [S, H, K, V].

    Matrix products work within all chunks at once, and a loop then passes the states from chunk to chunk.
    """
    chunks = sequences.chunks
    inputs = inputs.select(chunks.tokens)
    heads, num_chunks = len(inputs.A), sum(chunks.counts)

    def by_chunk(tensor: Tensor) -> Tensor:
        """Rearrange [N * C, H, D] as [N * H, C, D]."""
        return torch.unflatten(tensor, 0, (num_chunks, -1)).transpose(1, 2).flatten(0, 1)

    query, key = map(by_chunk, _queries_and_keys(inputs))
    value = by_chunk(inputs.value.float())
    dt = by_chunk((inputs.dt * chunks.is_token)[..., None])  # so padding neither decays nor writes
    log_decay = by_chunk((inputs.dt * chunks.is_token * inputs.A)[..., None]).cumsum(1)
    identity = torch.eye(key.shape[1], device=key.device)
    between = _decay((log_decay - log_decay.mT).tril()).tril()
    from_start, to_end = _decay(log_decay), _decay(log_decay[:, -1:] - log_decay)
    if inputs.beta is None:
        updates, erasing_keys = dt * value, None
    else:
        # Each update depends on the chunk's earlier ones, which makes a triangular system.
        beta = by_chunk((inputs.beta.float() * chunks.is_token)[..., None])
        system = beta * (key @ key.mT) * between
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * beta.mT
        updates, erasing_keys = inverse @ value, (inverse * from_start.mT) @ key

    sizes = [count * heads for count in chunks.counts]
    parts = updates, (query @ key.mT) * between, query * from_start, (key * to_end).mT, from_start[:, -1:]
    erasing = [None] * len(sizes) if erasing_keys is None else erasing_keys.split(sizes)
    state, outputs, finished = states.flatten(0, 1), [], []
    for erase, *part in zip(erasing, *(tensor.split(sizes) for tensor in parts), strict=True):
        update, scores, read, write, decay = part
        if len(update) < len(state):
            state, ended = state.split([len(update), len(state) - len(update)])
            finished.append(ended)
        if erase is not None:
            update = torch.baddbmm(update, erase, state, alpha=-1)
        outputs.append(torch.baddbmm(read @ state, scores, update))
        state = torch.baddbmm(state * decay, write, update)
    output = torch.cat(outputs).unflatten(0, (-1, heads)).transpose(1, 2).flatten(0, 1)
    final_states = torch.cat([state, *reversed(finished)]).view(states.shape)
    return output.index_select(0, chunks.places).to(inputs.value.dtype), final_states


def recurrent_step(inputs: ScanInputs, cache: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """Advance T sequences by a token each, and return their outputs [T, H, V].

    Their states move from the slots `sources` [T] of the cache [slots, H, K, V] to the slots `targets` [T].
    """
    query, key = _queries_and_keys(inputs)
    decay = (inputs.dt * inputs.A).exp()[..., None, None]
    strength = (inputs.dt if inputs.beta is None else inputs.beta.float())[..., None, None]
    # One product reads the old state for both the key and the query.
    readers = torch.stack([key, query], 2) * decay
    updates = strength * inputs.value[:, :, None]
    # A CPU takes as many rows as stay in its cache, so that each state crosses the memory bus once.
    size = max(_CPU_CACHE_BYTES // cache[0].nbytes, 1) if cache.is_cpu else len(sources)
    outputs = []
    for rows in (slice(start, start + size) for start in range(0, len(sources), size)):
        state = cache.index_select(0, sources[rows])
        recalled, output = (readers[rows] @ state).chunk(2, 2)
        if inputs.beta is not None:
            updates[rows].addcmul_(strength[rows], recalled, value=-1)
        state.mul_(decay[rows]).addcmul_(key[rows, :, :, None], updates[rows])
        cache.index_copy_(0, targets[rows], state)
        outputs.append(output)
    output = torch.cat(outputs).addcmul_((query * key).sum(-1)[..., None, None], updates)
    return output[:, :, 0].to(inputs.value.dtype)


def convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool) -> Tensor:
    """Apply a depthwise filter [C, W] to inputs [..., T, C], and return [..., T - W + 1, C]."""
    taps = weight.T.float().contiguous()  # whose dtype makes the sum float32
    length = inputs.shape[-2] - len(taps) + 1
    output = inputs[..., :length, :] * taps[0]
    for shift in range(1, len(taps)):
        output.addcmul_(inputs[..., shift : shift + length, :], taps[shift])
    output = (output if bias is None else output.add_(bias)).to(inputs.dtype)
    return silu(output) if has_silu else output


def _queries_and_keys(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    """Return every head's queries and keys [T, H, K], in float32."""
    query, key = inputs.query.float(), inputs.key.float()
    if inputs.beta is not None:
        query, key = (x * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() for x in (query, key))
        query = query * query.shape[-1] ** -0.5
    repeats = len(inputs.A) // key.shape[1]
    query, key = (x[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for x in (query, key))
    return query, key


def _decay(log_decay: Tensor) -> Tensor:
    return threshold(log_decay, _MIN_LOG_DECAY, -torch.inf).exp()


@dataclass(frozen=True)
class RecurrentKernels:
    """The functions that compute a model's recurrent layers. The defaults are the plain ones."""

    scan: Scan = chunked_scan
    step: Step = recurrent_step
    convolve: Convolution = convolve
