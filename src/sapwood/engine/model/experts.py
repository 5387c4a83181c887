"""Running all of a layer's experts at once, with LoRA as two thin products for each and no weight delta."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from sapwood.engine.attention.flex import can_compile
from sapwood.engine.model.adapter import ALL_ROWS, AdapterSpan
from sapwood.engine.model.forward_context import get_forward_context
from sapwood.engine.model.patching import Patch, patch_forward
from sapwood.torch_compat import grouped_mm_kernel

log = logging.getLogger(__name__)
GroupedKernel = Callable[..., Tensor]
"""Takes rows [R, in], weights [experts, in, out], and as `offs` the end of each expert's rows."""


def is_fused_experts(module: nn.Module) -> bool:
    """Return whether the module holds all of a layer's experts in stacked tensors, as transformers 5 does."""
    return hasattr(module, "has_gate") and isinstance(getattr(module, "down_proj", None), nn.Parameter)


def expert_weights(experts: Any) -> dict[str, Tensor]:
    """Return the experts' two weights in the order of their use, each as [experts, out, in]."""
    names = ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")
    weights = {name: getattr(experts, name) for name in names}
    return {name: weight.mT for name, weight in weights.items()} if experts.is_transposed else weights


class ExpertGroups:
    """The rows of a batch grouped by expert: one for each token and each of its experts."""

    def __init__(self, chosen: Tensor, count: int) -> None:
        """Sort the tokens' choices [T, k], which are among `count` experts."""
        self.experts, self.order = chosen.flatten().sort(stable=True)
        self.tokens = self.order // chosen.shape[1]
        every = torch.arange(count, device=chosen.device)
        self._ends = torch.searchsorted(self.experts, every, right=True, out_int32=True)

    def matmul(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Multiply each of rows [R, in] by its expert's of weights [experts, out, in], to [R, out]."""
        if torch.is_autocast_enabled(rows.device.type):  # which knows nothing of grouped products
            rows, weights = (part.to(torch.get_autocast_dtype(rows.device.type)) for part in (rows, weights))
        is_aligned = not any(size % 8 for size in weights.shape[1:])
        if kernel := choose_kernel(rows.device, rows.dtype, is_aligned):
            return kernel(rows, weights.mT, offs=self._ends)
        return self.apply_per_expert(rows, [partial(linear, weight=weight) for weight in weights.unbind()])

    def apply_per_expert(self, rows: Tensor, products: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
        """Apply each expert's function to that expert's rows."""
        pairs = zip(rows.split(self._sizes), products, strict=True)
        return torch.cat([product(expert_rows) for expert_rows, product in pairs if len(expert_rows)])

    @cached_property
    def _sizes(self) -> list[int]:
        return self._ends.diff(prepend=self._ends.new_zeros(1)).tolist()


@cache
def choose_kernel(device: torch.device, dtype: torch.dtype, is_aligned: bool) -> GroupedKernel | None:
    """Return a kernel that takes all experts at once and never waits for the host, if the device has one.

    torch's own needs bfloat16, rows of whole 16 bytes, and Hopper or a data-center Blackwell.
    """
    if device.type != "cuda":
        return None
    is_native = (
        dtype == torch.bfloat16 and is_aligned and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )
    if is_native and (kernel := grouped_mm_kernel(device)) and passes_check(kernel, device, dtype):
        return kernel
    if not can_compile(device):
        log.warning("Experts are computed one at a time, which is slow. Install Triton and a C compiler.")
        return None
    from sapwood.engine.model.grouped_kernel import grouped_mm

    return grouped_mm if passes_check(grouped_mm, device, dtype) else None


def passes_check(kernel: GroupedKernel, device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether a kernel's results and gradients are right, for short, long and empty groups."""
    generator = torch.Generator().manual_seed(0)
    try:
        # It may first be needed inside a checkpointed layer, which must not record these tensors.
        own_tensors = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved)
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            own_tensors,
        ):
            for sizes in ([3, 0, 17, 1], [70, 0, 5, 0]):
                shapes = (sum(sizes), 72), (len(sizes), 136, 72), (sum(sizes), 136)
                rows, weights, grad = (torch.randint(-1, 2, shape, generator=generator) for shape in shapes)
                exact = [part.float().requires_grad_() for part in (rows, weights)]
                expected = torch.cat([*map(linear, exact[0].split(sizes), exact[1])])
                inputs = [part.to(device, dtype).requires_grad_() for part in (rows, weights)]
                ends = torch.tensor(sizes).cumsum(0).to(device, torch.int32)
                actual = kernel(inputs[0], inputs[1].mT, offs=ends)
                torch.testing.assert_close(
                    [
                        part.cpu().float()
                        for part in (actual, *torch.autograd.grad(actual, inputs, grad.to(actual)))
                    ],
                    [expected, *torch.autograd.grad(expected, exact, grad.float())],
                )
    except Exception as error:
        log.warning("A grouped kernel for experts is not used: %s", str(error).partition("\n")[0])
        return False
    return True


def use_grouped_experts(decoder: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Replace transformers' own experts, which on most GPUs wait for the device, if there is a kernel."""
    modules = [*filter(is_fused_experts, decoder.modules())]
    if modules and choose_kernel(device, dtype, True):
        for module in modules:
            patch_forward(module, Patch.FUSED_KERNEL, partial(_experts_forward, "", module, ()))


def lora_experts_forward(
    name: str, module: Any, original: Callable[..., Tensor], hidden: Tensor, chosen: Tensor, gates: Tensor
) -> Tensor:
    """Run the experts with the active adapters' updates, or call `original` if none adapts them."""
    spans, parts = get_forward_context().adapter_spans, expert_weights(module)
    is_adapted = any(f"{name}.{part}" in adapter.layers for _, adapter in spans for part in parts)
    if is_adapted or hasattr(module, "quantized"):
        return _experts_forward(name, module, spans, hidden, chosen, gates)
    return original(hidden, chosen, gates)


def _experts_forward(
    name: str, module: Any, spans: Sequence[AdapterSpan], hidden: Tensor, chosen: Tensor, gates: Tensor
) -> Tensor:
    """Compute [T, H] from hidden [T, H], where each token's chosen experts and their gates are [T, k]."""
    weights, quantized = expert_weights(module), getattr(module, "quantized", None)
    groups = ExpertGroups(chosen, len(module.down_proj))

    def project(part: str, rows: Tensor) -> Tensor:
        if quantized:
            outputs = groups.apply_per_expert(rows, quantized[part])
        else:
            outputs = groups.matmul(rows, weights[part])
        if module.has_bias:
            outputs = outputs + getattr(module, f"{part}_bias")[groups.experts]
        for span, adapter in spans:
            if pair := adapter.layers.get(f"{name}.{part}"):
                a, b = (matrix.to(rows.dtype) for matrix in pair)
                low_rank = groups.matmul(rows, a) * adapter.scale
                if span is not ALL_ROWS:
                    in_span = (span.start <= groups.tokens) & (groups.tokens < span.stop)
                    low_rank = low_rank * in_span[:, None]
                outputs = outputs + groups.matmul(low_rank, b)
        return outputs

    up, down = weights
    inner = project(up, hidden[groups.tokens])
    outputs = project(down, module._apply_gate(inner) if module.has_gate else module.act_fn(inner))
    if getattr(module, "has_post_expert_norm", False):
        outputs = module._apply_post_expert_norm(outputs, groups.experts)
    # Unsorting and summing is repeatable on a GPU, which adding by index is not.
    outputs = outputs[groups.order.argsort()].view(*chosen.shape, -1)
    return (outputs * gates[..., None]).sum(1).to(hidden.dtype)
