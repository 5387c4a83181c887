"""The LM head, with float32 results and in chunks of rows, so that a whole batch's logits never exist."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from sapwood.engine.attention.layout import IntArray
from sapwood.engine.cpu.head import NativeHead, supports_native_head
from sapwood.engine.cpu.heap import trim_heap_if_grown
from sapwood.engine.cpu.matmul import PrepackedLinear, can_prepack
from sapwood.engine.memory import accelerator_memory
from sapwood.engine.model.adapter import LoraAdapter
from sapwood.engine.model.grammar_masks import UNCONSTRAINED, GrammarMasks
from sapwood.engine.model.half_matmul import half_linear, supports_half_linear
from sapwood.engine.transfers import to_device

CHUNK_LOGITS = 6 << 20  # glibc maps a block of 32 MB or more afresh each time, a page fault at a time


def max_chunk_logits(accelerator_bytes: float) -> int:
    """Return how many logits may exist at once on an accelerator of this size, where 0 is a CPU.

    A chunk's product reads the whole weight, so a GPU needs several hundred rows to be busy.
    """
    return max(CHUNK_LOGITS, int(accelerator_bytes // 512))


class LMHead:
    """A model's output projection, with its soft cap and scale, and any adapter's update to it."""

    def __init__(self, model: PreTrainedModel, prepack: bool, dtype: torch.dtype = torch.float32) -> None:
        """Multiply in `dtype` where the device gives float32 results for it, and otherwise in float32."""
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        self._half = dtype if supports_half_linear(layer.weight.device, dtype) else None
        self.weight: Tensor = layer.weight if self._half else layer.weight.float()
        self._rounded_weight: Tensor | None = None
        self._bias: Tensor | None = None if getattr(layer, "bias", None) is None else layer.bias.float()
        self._is_frozen = not self.weight.requires_grad
        self._cpu_kernel: NativeHead | PrepackedLinear | None = None
        if self._is_frozen and self._bias is None and supports_native_head(self.weight):
            self._cpu_kernel = NativeHead(self.weight)
        elif self._is_frozen and prepack and can_prepack(self.weight):
            self._cpu_kernel = PrepackedLinear(self.weight, self._bias)
        self._cap: float | None = getattr(config, "final_logit_softcapping", None)
        default_multiplier = getattr(model.base_model, "lm_head_multiplier", 1.0)
        multiplier = getattr(config, "logit_scale", None) or default_multiplier
        self._scale: float = multiplier / (getattr(config, "logits_scaling", None) or 1.0)
        self.vocab_size = len(self.weight)
        self.chunk_rows = max(max_chunk_logits(accelerator_memory(self.weight.device)) // self.vocab_size, 1)
        self._untrimmed_chunks = 8 if prepack else 0  # where there is memory to spare for speed
        self._lora: tuple[Tensor, Tensor] | None = None

    def with_adapter(self, adapter: LoraAdapter | None) -> "LMHead":
        """Return the head with an adapter's update, if it has one. Call this anew for each backward pass."""
        if not (adapter and adapter.head):
            return self
        head, (a, b) = copy.copy(self), adapter.layers[adapter.head]
        head._lora = a * adapter.scale, b
        return head

    def logits(self, hidden: Tensor) -> Tensor:
        """Compute logits [R, V] from hidden states [R, H]. The caller keeps R small."""
        if self._half:
            logits = half_linear(hidden, self.weight, self._half_weight())
            logits = logits if self._bias is None else logits + self._bias
        elif self._cpu_kernel:
            logits = self._cpu_kernel(hidden.float())
        else:
            logits = linear(hidden.float(), self.weight, self._bias)
        if self._lora:
            a, b = self._lora
            logits = logits.addmm_(hidden.float() @ a.T, b.T)
        return self._scale_and_cap(logits)

    def embedding_scores(self, vectors: Tensor) -> Tensor:
        """Multiply vectors [R, H] by each token's embedding, which gets no gradient. Returns [R, V]."""
        if self._half:
            return half_linear(vectors, self.weight.detach(), self._half_weight())
        if self._cpu_kernel and self._bias is None:
            return self._cpu_kernel(vectors)
        return linear(vectors, self.weight.detach())

    def embedding_logsumexp(self, vectors: Tensor) -> Tensor:
        """Compute the log-sum-exp [N] of the `embedding_scores` of vectors [N, H]."""

        def reduce_chunk(chunk: Tensor) -> Tensor:
            return self.embedding_scores(chunk).logsumexp(-1)

        chunks = vectors.split(self.chunk_rows)
        return torch.cat(
            [_EagerGradient.apply(x, reduce_chunk) if x.requires_grad else reduce_chunk(x) for x in chunks]
        )

    def logprobs(
        self,
        hidden: Tensor,
        rows: IntArray,
        targets: IntArray,
        temperature: float,
        masks: GrammarMasks | None = None,
        mask_ids: IntArray | int = UNCONSTRAINED,
    ) -> Tensor:
        """Compute for each i the log-prob of targets[i] after hidden[rows[i]], under mask mask_ids[i].

        hidden is [T, H] and the others are [N], but targets may be [N, K].
        """
        hidden = hidden.float()  # once, so that the two terms' gradients cancel before they are rounded
        logsumexp = self._reduce_logits(_logsumexp, hidden, rows, temperature, masks, mask_ids)
        target_ids = to_device(targets.reshape(len(rows), -1), hidden.device)
        states = hidden[to_device(rows, hidden.device), None]
        chosen = (self._rounded(states) * self._rounded(self.weight[target_ids])).sum(-1)
        if self._lora:
            a, b = self._lora
            chosen = chosen + ((states @ a.T) * b[target_ids]).sum(-1)
        chosen = chosen if self._bias is None else chosen + self._bias[target_ids]
        return (self._scale_and_cap(chosen) / temperature - logsumexp[:, None]).view(targets.shape)

    def entropies(
        self, hidden: Tensor, rows: IntArray, temperature: float, masks: GrammarMasks, mask_ids: IntArray
    ) -> Tensor:
        """Compute the entropy [N] of the token after each hidden[rows[i]], under mask mask_ids[i]."""
        return self._reduce_logits(_entropy, hidden, rows, temperature, masks, mask_ids)

    def _half_weight(self) -> Tensor:
        """Return the weight in half precision, which is a copy only if the weight is being trained."""
        return self.weight.detach().to(self._half) if self._rounded_weight is None else self._rounded_weight

    def _rounded(self, tensor: Tensor) -> Tensor:
        """Return the values that the product multiplies, in float32 and with the gradient unrounded."""
        if not self._half or tensor.dtype == self._half:
            return tensor.float()
        return tensor + (tensor.to(self._half) - tensor).detach()

    def _reduce_logits(
        self,
        reduce: Callable[[Tensor], Tensor],
        hidden: Tensor,
        rows: IntArray,
        temperature: float,
        masks: GrammarMasks | None,
        mask_ids: IntArray | int,
    ) -> Tensor:
        """Reduce each row's logits to a number [N]. A row's logits are computed once for each mask."""
        head, device = copy.copy(self), hidden.device
        head._rounded_weight = self._half_weight() if self._half else None  # one copy for all chunks

        def reduce_chunk(mask_ids: list[int], hidden: Tensor) -> Tensor:
            logits = head.logits(hidden)
            logits = logits if temperature == 1 else logits / temperature
            # Unpacked in here, so that nothing keeps it for the backward pass.
            if masks and set(mask_ids) - {UNCONSTRAINED}:
                logits = logits.masked_fill(to_device(masks.forbidden(mask_ids).numpy(), device), -torch.inf)
            return reduce(logits)

        num_masks = len(masks.bits) if masks else 1
        distinct, inverse = np.unique(rows * num_masks + mask_ids, return_inverse=True)
        hidden = hidden[to_device(distinct // num_masks, device)].float()
        distinct_mask_ids = (distinct % num_masks).tolist() if num_masks > 1 else []
        is_linear = not (self._cap or self._lora or set(distinct_mask_ids) - {UNCONSTRAINED})
        if reduce is _logsumexp and is_linear and isinstance(self._cpu_kernel, NativeHead):
            return self._cpu_kernel.logsumexp(hidden * (self._scale / temperature))[
                to_device(inverse, device)
            ]
        results = []
        for index, chunk in enumerate(hidden.split(self.chunk_rows)):
            if hidden.is_cpu and index >= self._untrimmed_chunks:
                trim_heap_if_grown()
            chunk_mask_ids = distinct_mask_ids[index * self.chunk_rows : (index + 1) * self.chunk_rows]
            results.append(self._without_saving_logits(partial(reduce_chunk, chunk_mask_ids), chunk))
        return torch.cat(results)[to_device(inverse, device)]

    def _scale_and_cap(self, logits: Tensor) -> Tensor:
        logits = logits if self._scale == 1 else logits * self._scale
        return torch.tanh(logits / self._cap) * self._cap if self._cap else logits

    def _without_saving_logits(self, function: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Compute function(hidden) without saving its logits for the backward pass."""
        if not ((hidden.requires_grad or self._lora) and torch.is_grad_enabled()):
            return function(hidden)
        if self._is_frozen and not self._lora:
            return _EagerGradient.apply(hidden, function)  # type: ignore[no-any-return]
        return checkpoint(function, hidden, use_reentrant=False)  # type: ignore[no-any-return]


def _logsumexp(logits: Tensor) -> Tensor:
    return logits.logsumexp(-1)


def _entropy(logits: Tensor) -> Tensor:
    logprobs = logits.log_softmax(-1)
    return -(logprobs.exp() * logprobs.masked_fill(logprobs.isinf(), 0)).sum(-1)


class _EagerGradient(torch.autograd.Function):
    """A function from each row to a number, whose gradient [R, H] is taken in the forward pass.

    The backward pass then needs no logits.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, function: Any) -> Tensor:
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            values: Tensor = function(hidden)
            ctx.save_for_backward(*torch.autograd.grad(values.sum(), hidden))
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output[:, None] * ctx.saved_tensors[0], None
