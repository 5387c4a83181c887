"""ILQL's value heads: V, twin Qs with their targets, and the guidance that they give to sampling.

See Snell et al., 2022, https://arxiv.org/abs/2206.11871.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, linear

from sapwood.core.errors import InputError
from sapwood.engine.attention.layout import IntArray
from sapwood.engine.model.lm_head import LMHead
from sapwood.engine.transfers import to_device

log = logging.getLogger(__name__)
VALUE_HEADS_FILE = "ilql_heads.safetensors"
_FORMAT = "1"
_WIDTH = 512
_TWINS = ("q1", "q2")


class ValueHeads:
    """The V and twin Q networks, which read the model's last hidden state.

    A Q network outputs a level and a vector, and a token's Q is the level plus the vector times the token's
    embedding. An output layer of its own would cost as much as the model's, eight times over with targets
    and moments, and would learn nothing about a token from those like it.
    """

    def __init__(self, head: LMHead, seed: int) -> None:
        self._head = head
        embeddings, generator = head.weight.detach(), torch.Generator().manual_seed(seed)
        size, device = embeddings.shape[1], embeddings.device
        self.trained: dict[str, Tensor] = {}
        for name, outputs in {"v": 1, **dict.fromkeys(_TWINS, 1 + size)}.items():
            initial = {
                "hidden.weight": torch.randn(_WIDTH, size, generator=generator) / math.sqrt(size),
                "hidden.bias": torch.zeros(_WIDTH),
                # Every value starts at 0, so untrained heads leave sampling as it is.
                "output.weight": torch.zeros(outputs, _WIDTH),
                "output.bias": torch.zeros(outputs),
            }
            for key, tensor in initial.items():
                self.trained[f"{name}.{key}"] = tensor.to(device).requires_grad_()
        q_keys = [key for key in self.trained if key.startswith(_TWINS)]
        targets = {f"target_{key}": self.trained[key].detach().clone() for key in q_keys}
        # Models' embeddings differ in offset and size, which would make a learning rate suit only some.
        spread, centre = torch.var_mean(embeddings.float(), 0)
        scale = spread.sum().rsqrt()
        self.tensors = {**self.trained, **targets, "embeddings.centre": centre, "embeddings.scale": scale}

    def forward(self, hidden: Tensor, rows: IntArray, tokens: IntArray) -> Tensor:
        """Compute the fields of `ValueHeadOutputs` [N, 6], for each tokens[i] after hidden[rows[i]].

        hidden is [T, H].
        """
        distinct, inverse = (to_device(part, hidden.device) for part in np.unique(rows, return_inverse=True))
        states, embedded = hidden[distinct], self._head.weight.detach()[to_device(tokens, hidden.device)]

        def parts(name: str) -> tuple[Tensor, Tensor, Tensor]:
            level, vector = _level_and_vector(self.tensors, name, states)
            return level[inverse], vector, (vector[inverse] * embedded).sum(-1)

        with torch.no_grad():
            targets = [level + score for level, _, score in (parts(f"target_{twin}") for twin in _TWINS)]
        twins = [parts(name) for name in _TWINS]
        value = _network(self.tensors, "v", states)[inverse]
        qs = [level + score for level, _, score in twins]
        q_logprobs = [score - self._head.embedding_logsumexp(vector)[inverse] for _, vector, score in twins]
        return torch.column_stack([value, torch.minimum(*targets), *qs, *q_logprobs])

    @torch.no_grad()
    def polyak_update(self, tau: float) -> None:
        """Move the target Qs toward the trained ones by the fraction `tau`."""
        for key, tensor in self.trained.items():
            if (target := self.tensors.get(f"target_{key}")) is not None:
                target.lerp_(tensor, tau)

    def guidance(self, beta: float) -> "ValueGuidance":
        """Copy the target heads, for the sampler to guide its logits with strength `beta`."""
        kept = {key: tensor.clone() for key, tensor in self.tensors.items() if key not in self.trained}
        return ValueGuidance(self._head, kept, beta)

    def save(self, folder: Path) -> None:
        """Write all the heads, targets included, to one safetensors file."""
        tensors = {key: tensor.detach().cpu() for key, tensor in self.tensors.items()}
        save_file(tensors, folder / VALUE_HEADS_FILE, {"format": _FORMAT})

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """Restore what `save` wrote."""
        path = folder / VALUE_HEADS_FILE
        try:
            with safe_open(path, "pt") as file:
                version = (file.metadata() or {}).get("format")
            saved = load_file(path)
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read {path}: {error}") from None
        if version != _FORMAT:
            raise InputError(f"{path} has format {version!s:.20}. Upgrade Sapwood to open it.")
        shapes = {key: tensor.shape for key, tensor in self.tensors.items()}
        if {key: tensor.shape for key, tensor in saved.items()} != shapes:
            raise InputError(f"{path} does not fit this model. Name the one that it was trained on.")
        for key, tensor in saved.items():
            self.tensors[key].copy_(tensor)


@dataclass(frozen=True, eq=False)
class ValueGuidance:
    """A snapshot of the target Q networks, which biases the sampler's logits."""

    head: LMHead
    tensors: Mapping[str, Tensor]
    beta: float

    def logit_bias(self, hidden: Tensor) -> Tensor:
        """Compute β(Q - V) [R, V] from hidden states [R, H].

        V is left out, since it is the same for all tokens and so changes no probability.
        """
        twins = (_level_and_vector(self.tensors, f"target_{name}", hidden) for name in _TWINS)
        qs = (level[:, None] + self.head.embedding_scores(vector) for level, vector in twins)
        return self.beta * torch.minimum(*qs)


def warn_if_value_heads_unused(folder: Path) -> None:
    """Warn if the folder has value heads, when its weights are about to be used without them."""
    if (folder / VALUE_HEADS_FILE).exists():
        log.warning(
            "The value heads in %s are left out, so the model imitates its good and bad rows alike.", folder
        )


def _level_and_vector(tensors: Mapping[str, Tensor], name: str, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Compute a Q network's level [R] and vector [R, H] from hidden states [R, H]."""
    output = _network(tensors, name, hidden)
    vector = output[:, 1:] * tensors["embeddings.scale"]
    return output[:, 0] - vector @ tensors["embeddings.centre"], vector


def _network(tensors: Mapping[str, Tensor], name: str, hidden: Tensor) -> Tensor:
    first, last = (
        (tensors[f"{name}.{layer}.weight"], tensors[f"{name}.{layer}.bias"]) for layer in ("hidden", "output")
    )
    return linear(gelu(linear(layer_norm(hidden.float(), hidden.shape[-1:]), *first)), *last)
