"""Taking each weight from transformers as soon as it is read, so that the host never holds a whole model.

`from_pretrained` still finds the files, renames keys, merges experts, dequantizes and ties. It installs one
finished weight at a time, and torch's registration hooks let a caller put something else in its place.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from sapwood.engine.cpu.heap import trim_heap

# Otherwise transformers' threads read ahead without limit.
_SEQUENTIAL_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"
_LARGE_WEIGHT_BYTES = 1 << 20


@dataclass(frozen=True)
class LoadedWeight:
    """A weight that has just been read, with its place in the model."""

    value: nn.Parameter
    module: nn.Module
    attribute: str
    name: str
    """Its name in the whole model."""
    is_in_layer: bool
    """Whether it belongs to one of the layers that the caller asked about."""


@contextmanager
def intercept_weights(
    place: Callable[[LoadedWeight], Tensor], find_layers: Callable[[nn.Module], list[nn.Module]]
) -> Iterator[None]:
    """Make a model that this thread loads keep what `place` returns for each weight, and not the weight."""
    thread, parents = threading.get_ident(), dict[nn.Module, nn.Module]()

    @cache
    def survey(model: nn.Module) -> tuple[dict[nn.Module, str], set[nn.Module]]:
        inside = {module for layer in find_layers(model) for module in layer.modules()}
        return {module: name for name, module in model.named_modules()}, inside

    def on_module(parent: nn.Module, _name: str, child: nn.Module) -> None:
        if threading.get_ident() == thread:
            parents[child] = parent

    def on_parameter(module: nn.Module, attribute: str, value: nn.Parameter) -> nn.Parameter | None:
        # A module has no parent while it is being built.
        if threading.get_ident() != thread or value.is_meta or module not in parents:
            return None
        if value.nbytes > _LARGE_WEIGHT_BYTES:  # those before it have left holes between what lives on
            trim_heap()
        model = module
        while model in parents:
            model = parents[model]
        names, inside = survey(model)
        if type(value) is not nn.Parameter or module not in names:  # a quantizer's own kind
            return None
        placed = place(
            LoadedWeight(value, module, attribute, f"{names[module]}.{attribute}", module in inside)
        )
        if placed is value:
            return None
        replacement = (
            placed if isinstance(placed, nn.Parameter) else nn.Parameter(placed, requires_grad=False)
        )
        vars(replacement).update(vars(value))  # transformers marks what it need not initialize
        return replacement

    with ExitStack() as stack:
        stack.enter_context(register_module_module_registration_hook(on_module))
        stack.enter_context(register_module_parameter_registration_hook(on_parameter))  # type: ignore[arg-type]
        if _SEQUENTIAL_LOADING not in os.environ:
            os.environ[_SEQUENTIAL_LOADING] = "1"
            stack.callback(os.environ.pop, _SEQUENTIAL_LOADING, None)
        yield
