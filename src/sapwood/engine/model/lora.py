"""LoRA layers on a frozen model, where each span of a batch's rows may use another adapter."""

import math
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sapwood.config.model import LoraSettings
from sapwood.core.errors import InputError, suggest
from sapwood.core.seeds import derive_seed
from sapwood.engine.cpu.matmul import (
    PrepackedLinear,
    PrepackedLoraFunction,
    UpcastLinear,
    can_prepack,
    is_worth_onednn,
    lacks_half_support,
    matmul,
)
from sapwood.engine.model import experts
from sapwood.engine.model.adapter import ALL_ROWS, AdapterSpan, LoraAdapter
from sapwood.engine.model.forward_context import get_forward_context
from sapwood.engine.model.patching import Patch, patch_forward
from sapwood.engine.offload import placeholder_like


class LoraLayers:
    """A decoder's linear layers and experts, patched to apply the forward context's adapters.

    The modules' names and weights stay as they are.
    """

    def __init__(self, model: PreTrainedModel, decoder: nn.Module) -> None:
        self.transposed = False
        head, inside = model.get_output_embeddings(), {*decoder.modules()}
        self._device = head.weight.device
        self.opt_in: set[str] = set()
        """The layers that get LoRA only if they are named."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        """The shape of each layer that can be adapted: [out, in], after the number of any experts."""
        self._linears: dict[Any, str] = {}
        self._packed: dict[Any, PrepackedLinear] = {}
        for name, module in model.named_modules():
            if "Mamba" in type(module).__name__:  # its fused kernel reads this weight, so PEFT refuses it
                self.opt_in.add(f"{name}.out_proj")
            if module is head:
                self.opt_in.add(name)
                self.head, self.shapes[name] = name, tuple(head.weight.shape)
            elif module in inside and experts.is_fused_experts(module):
                for key, weight in experts.expert_weights(module).items():
                    self.shapes[f"{name}.{key}"] = weight.shape
                forward = partial(experts.lora_experts_forward, name, module, module.forward)
                patch_forward(module, Patch.LORA, forward)
            elif module in inside and (is_linear(module) or hasattr(module, "quant_state")):
                base = self._base_forward(name, module)
                patch_forward(module, Patch.LORA, partial(_lora_forward, name, base))

    def new_adapter(self, settings: LoraSettings, seed: int) -> LoraAdapter:
        """Create an adapter of trainable float32 weights, which changes nothing yet."""
        layers = {}
        for name in self.target_names(settings.targets):
            *lead, outputs, inputs = self.shapes[name]
            generator = torch.Generator().manual_seed(derive_seed(seed, name))
            a = (2 * torch.rand(*lead, settings.rank, inputs, generator=generator) - 1) / math.sqrt(inputs)
            b = torch.zeros(*lead, outputs, settings.rank)
            layers[name] = (a.to(self._device).requires_grad_(), b.to(self._device).requires_grad_())
        return LoraAdapter(settings.rank, settings.alpha, layers, self.head if self.head in layers else None)

    def target_names(self, targets: Sequence[str] | None) -> list[str]:
        """Return the names of the layers that `model.lora.targets` selects."""

        def matching(target: str) -> set[str]:
            if found := {name for name in self.shapes if f".{name}".endswith(f".{target}")}:
                return found
            hint = suggest(target, sorted({name.rpartition(".")[2] for name in self.shapes}))
            raise InputError(f'the model has no linear layer "{target}". {hint}', "model.lora.targets")

        chosen = set().union(*map(matching, targets)) if targets else self.shapes.keys() - self.opt_in
        if not chosen:
            raise InputError("Sapwood knows none of this model's layers. Set it to null.", "model.lora")
        return [name for name in self.shapes if name in chosen]

    def _base_forward(self, name: str, module: Any) -> Callable[[Tensor], Tensor]:
        """Return the function that computes a layer without any adapter.

        The weight is looked up at each call, since sharding and offloading move it.
        """
        original, is_transposed = module.forward, isinstance(module, Conv1D)
        self.transposed |= is_transposed
        weight = module.weight.T if is_transposed else module.weight
        if not is_linear(module):
            self.shapes[name] = module.out_features, module.in_features
            return lambda rows: original(rows).clone()  # bitsandbytes gives a view, which cannot be added to
        self.shapes[name] = weight.shape
        if lacks_half_support(weight) and not is_transposed:
            return lambda rows: UpcastLinear.apply(rows, module.weight, module.bias)
        self._linears[module] = name
        return original  # type: ignore[no-any-return]

    def prepack(self, leave: Container[nn.Module]) -> None:
        """Give the linear layers, but those in `leave`, a copy of their weights in oneDNN's layout."""
        for module, name in self._linears.items():
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            if module not in leave and can_prepack(weight):
                self._packed[module] = PrepackedLinear(weight, module.bias)
                patch_forward(module, Patch.LORA, partial(_lora_forward, name, self._packed[module]))

    @property
    def prepacked_output_width(self) -> int:
        """How many numbers the prepacked layers give for one token."""
        return sum(layer.nf if isinstance(layer, Conv1D) else layer.out_features for layer in self._packed)

    def drop_unpacked(self, works: Callable[[], bool]) -> None:
        """Free the weights that have a prepacked copy, unless the model turns out to read one by itself."""
        before = {layer: layer.weight for layer in self._packed}
        for module, weight in before.items():
            module.weight = nn.Parameter(placeholder_like(weight, weight.device), requires_grad=False)
        if before and works():
            for packed in self._packed.values():
                packed.weight = None
            return
        for module, weight in before.items():
            module.weight = weight


def is_linear(module: nn.Module) -> bool:
    """Return whether the module is a plain linear layer, which is not quantized."""
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"


def _lora_forward(name: str, base: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Run a patched linear layer on inputs [..., in], with the forward context's adapters and cache."""
    context, rows = get_forward_context(), inputs.reshape(-1, inputs.shape[-1])
    outputs: Callable[[], Tensor] = partial(_lora_linear, name, base, rows, context.adapter_spans)
    if isinstance(base, PrepackedLinear):
        outputs = partial(context.layer_cache.layer_output, name, outputs) if context.layer_cache else outputs
        if torch.is_grad_enabled():  # then there is at most one adapter
            adapter = next((adapter for _, adapter in context.adapter_spans if name in adapter.layers), None)
            update = (*adapter.layers[name], adapter.scale) if adapter else (None, None, 0)
            outputs = partial(PrepackedLoraFunction.apply, outputs, base, rows, *update)
    return outputs().view(*inputs.shape[:-1], -1)


def _lora_linear(
    name: str, base: Callable[[Tensor], Tensor], rows: Tensor, spans: Sequence[AdapterSpan]
) -> Tensor:
    """Compute base(rows) + scale * rows @ A.T @ B.T for rows [T, in], with each span's own adapter."""
    outputs = base(rows)
    for span, adapter in spans:
        if pair := adapter.layers.get(name):
            a, b = pair if pair[0].dtype == rows.dtype else (matrix.to(rows.dtype) for matrix in pair)
            is_large = span is ALL_ROWS and is_worth_onednn(rows, len(rows) * a.numel())
            if is_large and not torch.is_grad_enabled():
                return matmul(matmul(rows, a.T).mul_(adapter.scale), b.T, outputs)
            source, target = (rows, outputs) if span is ALL_ROWS else (rows[span], outputs[span])
            target.addmm_(source @ a.T, b.T, alpha=adapter.scale)
    return outputs
