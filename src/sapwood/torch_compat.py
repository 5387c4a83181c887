"""Every private torch operator that Sapwood uses, each beside the public way to get the same result.

A release of torch may rename or change a private operator without notice. So none is read at import: each is
looked up on first use and, if it computes something, tried on a small example. If it is missing or differs,
the public way runs instead, which costs only speed.
"""

import inspect
import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear

log = logging.getLogger(__name__)
_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8
AdamKernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, float], None]
"""Takes a weight, its gradient, its two moments, the step's number counting from 1, and the learning rate."""


def _find(name: str, is_right: Callable[[Any], object] = lambda _: True) -> Any:
    """Return the object named `module:attribute`, or None if it is missing or fails the check."""
    try:
        found = resolve_name(name)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if is_right(found):
                return found
        reason = "it gives other results"
    except Exception as error:  # a changed operator may fail in any way
        reason = str(error).partition("\n")[0]
    log.debug("%s is not used on torch %s: %s", name, torch.__version__, reason)
    return None


def _example(*shape: int) -> Tensor:
    """Return small whole numbers, whose products are exact in any dtype. No random generator advances."""
    count = torch.Size(shape).numel()
    return (torch.arange(count, dtype=torch.float32, device="cpu") % 7 - 3).view(shape)


@cache
def _onednn() -> Any:
    def is_right(ops: Any) -> bool:
        rows, weight, bias, plus = _example(3, 8), _example(5, 8), _example(5), _example(3, 5)
        packed, expected = ops._reorder_linear_weight(weight, 3), linear(rows, weight, bias)
        return (
            torch.equal(packed.to_dense(), weight)
            and torch.equal(ops._linear_pointwise.default(rows, packed, bias, "none", [], ""), expected)
            and torch.equal(ops._linear_pointwise.binary(rows, plus, weight, bias, "add"), expected + plus)
        )

    return _find("torch:ops.mkldnn", is_right)


def has_onednn_linear() -> bool:
    """Return whether `onednn_linear` and `prepack_weight` use oneDNN, and so are worth calling."""
    return _onednn() is not None


def prepack_weight(weight: Tensor, typical_rows: int) -> Tensor:
    """Convert a float32 CPU weight [out, in] to the layout that `onednn_linear` is fastest on."""
    ops = _onednn()
    return weight if ops is None else ops._reorder_linear_weight(weight.contiguous(), typical_rows)


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None, plus: Tensor | None = None) -> Tensor:
    """Compute rows [T, in] @ weight [out, in].T + bias [out] + plus [T, out], without gradients."""
    ops = _onednn()
    if ops is None:
        return linear(rows, weight, bias) if plus is None else linear(rows, weight, bias).add_(plus)
    if plus is None:
        return ops._linear_pointwise.default(rows, weight, bias, "none", [], "")  # type: ignore[no-any-return]
    return ops._linear_pointwise.binary(rows, plus, weight, bias, "add")  # type: ignore[no-any-return]


@cache
def cpu_supports_half(dtype: torch.dtype) -> bool:
    """Return whether this CPU has instructions for bfloat16, or for float16.

    If torch cannot say, the answer is no: the caller then computes in float32, which is right on any CPU.
    """
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return _find(f"torch:ops.mkldnn._is_mkldnn_{name}_supported", lambda query: query()) is not None


@cache
def grouped_mm_kernel(device: torch.device) -> Callable[..., Tensor] | None:
    """Return `kernel(rows [R, in], weights [groups, in, out], offs=ends [groups])`, if the device has one.

    It is public in newer releases. Without it, the caller multiplies one group at a time.
    """

    def is_right(kernel: Callable[..., Tensor]) -> bool:
        rows, weights = (part.to(device, torch.bfloat16) for part in (_example(16, 8), _example(2, 8, 8)))
        ends = torch.tensor([8, 16], dtype=torch.int32, device=device)
        expected = torch.cat([rows[:8] @ weights[0].mT, rows[8:] @ weights[1].mT])
        return bool((kernel(rows, weights.mT, offs=ends) == expected).all())

    return _find("torch.nn.functional:grouped_mm", is_right) or _find("torch:_grouped_mm", is_right)  # type: ignore[no-any-return]


@cache
def _foreach_mul() -> Any:
    def is_right(multiply: Callable[..., object]) -> bool:
        tensor = _example(4)
        multiply([tensor], 0.5)
        return torch.equal(tensor, _example(4) * 0.5)

    return _find("torch:_foreach_mul_", is_right)


def scale_in_place(tensors: Sequence[Tensor], factor: float) -> None:
    """Multiply every tensor by the factor, with one kernel for all of them where torch has it."""
    if multiply := _foreach_mul():
        multiply(list(tensors), factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


def _public_adam(
    weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: Tensor, lr: float
) -> None:
    exp_avg.lerp_(grad, 1 - _BETA1)
    exp_avg_sq.mul_(_BETA2).addcmul_(grad, grad, value=1 - _BETA2)
    denominator = (exp_avg_sq / (1 - _BETA2 ** float(step))).sqrt_().add_(_EPSILON)
    weight.addcdiv_(exp_avg, denominator, value=-lr / (1 - _BETA1 ** float(step)))


def _fused_adam(
    kernel: Any, weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: Tensor, lr: float
) -> None:
    kernel(
        [weight], [grad], [exp_avg], [exp_avg_sq], [], [step],
        lr=lr, beta1=_BETA1, beta2=_BETA2, eps=_EPSILON, weight_decay=0, amsgrad=False, maximize=False,
    )  # fmt: skip


@cache
def adam_kernel(device: torch.device) -> AdamKernel:
    """Return a function that takes one Adam step in place, with torch's default betas and epsilon.

    It is the kernel of `torch.optim.Adam(fused=True)`, whose bookkeeping takes longer than a small network's
    whole step.
    """

    def after_step(adam: AdamKernel) -> Tensor:
        state = _example(4, 5).abs().to(device)
        adam(state[0], state[1], state[2], state[3], state.new_tensor(3), 0.5)
        return state

    def is_right(kernel: Any) -> bool:
        return torch.allclose(after_step(partial(_fused_adam, kernel)), after_step(_public_adam), atol=1e-5)

    kernel = _find("torch:_fused_adam_", is_right)
    return _public_adam if kernel is None else partial(_fused_adam, kernel)


def has_triton() -> bool:
    """Return whether Triton is installed and, as far as torch can say, supports this machine's GPU."""
    if query := _find("torch.utils._triton:has_triton", lambda query: query() in (True, False)):
        return bool(query())
    return find_spec("triton") is not None and torch.cuda.is_available()


def clear_cublas_workspaces() -> None:
    """Free the scratch memory that torch keeps for cuBLAS on each stream. The next product takes it anew."""
    if clear := _find("torch._C:_cuda_clearCublasWorkspaces"):
        clear()


def compile_fullgraph(
    function: Callable[..., Tensor], recompile_limit: int, **options: Any
) -> Callable[..., Tensor]:
    """Compile a function as one graph, for up to `recompile_limit` kinds of input instead of torch's 8."""
    config = None
    if "recompile_limit" in inspect.signature(torch.compile).parameters:  # public in newer releases
        options["recompile_limit"] = recompile_limit
    else:
        config = _find("torch._dynamo:config", lambda config: config.recompile_limit)
    compiled: Callable[..., Tensor] = torch.compile(function, fullgraph=True, **options)
    if config is None:
        return compiled

    def with_higher_limit(*args: Any) -> Tensor:
        with config.patch(recompile_limit=recompile_limit):
            return compiled(*args)

    return with_higher_limit


def is_compilation_error(error: Exception) -> bool:
    """Return whether the error comes from `torch.compile` or from Triton. It has no public class."""
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor", "triton."))


def abort_process_group() -> None:
    """Tear down the default process group without waiting for the other ranks."""
    if abort := _find("torch.distributed.distributed_c10d:_abort_process_group"):
        abort()
    else:
        dist.group.WORLD.abort()  # type: ignore[union-attr]
        dist.destroy_process_group()
