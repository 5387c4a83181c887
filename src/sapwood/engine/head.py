"""The output head, in float32, on a few rows at a time: the logits of a whole batch never exist."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from sapwood.engine.masks import FREE, Masks
from sapwood.engine.matmul import FrozenLinear

CHUNK_CELLS = 1 << 23


class Head:
    def __init__(self, model: PreTrainedModel, pack: bool) -> None:
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        self.weight: Tensor = layer.weight.float()
        self._bias: Tensor | None = None if getattr(layer, "bias", None) is None else layer.bias.float()
        self._frozen = None if self.weight.requires_grad else FrozenLinear(self.weight, self._bias, pack)
        self._cap: float | None = getattr(config, "final_logit_softcapping", None)
        multiplier = getattr(config, "logit_scale", None) or getattr(
            model.base_model, "lm_head_multiplier", 1.0
        )
        self._scale: float = multiplier / (getattr(config, "logits_scaling", None) or 1.0)
        self.size = len(self.weight)
        self.chunk_rows = max(CHUNK_CELLS // self.size, 1)

    def logits(self, hidden: Tensor) -> Tensor:
        """[R, H] to [R, V]. The caller keeps R small."""
        hidden = hidden.float()
        return self._finish(self._frozen(hidden) if self._frozen else linear(hidden, self.weight, self._bias))

    def logprobs(
        self,
        hidden: Tensor,
        rows: Tensor,
        targets: Tensor,
        temperature: float,
        masks: Masks | None = None,
        numbers: Tensor | int = FREE,
    ) -> Tensor:
        """For each i, the log-prob of targets[i] after hidden[rows[i]], among the tokens of mask numbers[i].

        hidden is [T, H], the others [N].
        """
        count = len(masks.bits) if masks else 1
        distinct, inverse = (rows * count + numbers).unique(return_inverse=True)
        hidden = hidden[distinct // count].float()
        chunks = zip(hidden.split(self.chunk_rows), (distinct % count).split(self.chunk_rows), strict=True)
        totals = torch.cat(
            [self._log_total(chunk, temperature, masks, its.tolist()) for chunk, its in chunks]
        )
        chosen = (hidden[inverse] * self.weight[targets]).sum(-1)
        chosen = chosen if self._bias is None else chosen + self._bias[targets]
        return self._finish(chosen) / temperature - totals[inverse]

    def _finish(self, logits: Tensor) -> Tensor:
        logits = logits if self._scale == 1 else logits * self._scale
        return torch.tanh(logits / self._cap) * self._cap if self._cap else logits

    def _log_total(
        self, hidden: Tensor, temperature: float, masks: Masks | None, numbers: list[int]
    ) -> Tensor:
        def log_total(hidden: Tensor) -> Tensor:
            logits = self.logits(hidden)
            logits = logits if temperature == 1 else logits / temperature
            # Unpacked in here, so that nothing keeps it for the backward pass.
            if masks and set(numbers) != {FREE}:
                logits = logits.masked_fill(masks.forbidden(numbers).to(logits.device), -torch.inf)
            return logits.logsumexp(-1)

        if not (hidden.requires_grad and torch.is_grad_enabled()):
            return log_total(hidden)
        if self._frozen:
            return _SlopeKept.apply(hidden, log_total)  # type: ignore[no-any-return]
        return checkpoint(log_total, hidden, use_reentrant=False)  # type: ignore[no-any-return]


class _SlopeKept(torch.autograd.Function):
    """For a function from each row to a number: keeps its slope [R, H], so backward needs no logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, function: Any) -> Tensor:
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            values: Tensor = function(hidden)
            ctx.save_for_backward(*torch.autograd.grad(values.sum(), hidden))
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient[:, None] * ctx.saved_tensors[0], None
