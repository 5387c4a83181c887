"""A second device, for machines that have no accelerator. It computes on the CPU, by CUDA's rules.

Its tensors refuse to mix with CPU ones, and it counts the host's waits for it. Registering a device changes
torch for good, so it gets a process of its own: `pytest --second-device` runs the tests that take the
`accelerator` fixture on it. It reaches no branch that asks for CUDA by name.
"""

from collections import Counter
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils import backend_registration

NAME = "second"
CPU = torch.device("cpu")
aten = torch.ops.aten

# CUDA must read their inputs' values to return a number, or to size their outputs.
_READS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount", "_unique2"}
_READS |= {"unique_dim", "unique_consecutive"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# The part of CUDA's autocast lists (https://docs.pytorch.org/docs/stable/amp.html) that models use.
_AUTOCAST_TO_HALF = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d", "conv3d"}
_AUTOCAST_TO_HALF |= {"scaled_dot_product_attention"}
_AUTOCAST_TO_FLOAT = {"softmax.int", "log_softmax.int", "layer_norm", "pow.Tensor_Scalar", "rsqrt", "exp"}
_AUTOCAST_TO_FLOAT |= {"log", "softplus", "cumsum", "sum", "sum.dim_IntList", "logsumexp"}
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_counters = []
_copies_in_flight = []
"""The (target, values) of copies to the host that nobody has waited for yet."""
_libraries = []


@contextmanager
def count_waits():
    """Count, by cause and from any thread, the times that the host waits for the device.

    A wait is a read of a value, a blocking copy either way, an operator whose output's size depends on
    values, or a `synchronize`. A copy with `non_blocking=True` is none.
    """
    _counters.append(counter := Counter())
    try:
        yield counter
    finally:
        _counters.pop()


def _wait(cause):
    for counter in _counters:
        counter[cause] += 1
    _finish_copies()


def _finish_copies():
    while _copies_in_flight:
        target, values = _copies_in_flight.pop(0)
        target.copy_(values)


class _Event:
    def __init__(self, *args, **options):
        pass

    def record(self, stream=None):
        pass

    def synchronize(self):
        _wait("Event.synchronize")


class _DeviceModule(backend_registration._DummyBackendModule):
    """What `torch.get_device_module` returns, as `torch.cuda` is for CUDA."""

    Event = _Event

    def synchronize(self, device=None):
        _wait("synchronize")

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _host_view(tensor):
    """Return a CPU tensor over the same memory."""
    memory = tensor.untyped_storage().host_memory
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _device_view(host, tensor=None):
    """Return a device tensor over a CPU tensor's memory: a new one, or else `tensor`, pointed at it."""
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    memory = host.untyped_storage()
    device = torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.host_memory = memory
    geometry = (host.storage_offset(), host.shape, host.stride())
    with torch._C._AutoDispatchBelowADInplaceOrView():
        aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, tensor, storage, *geometry)
    return tensor


def _run_on_cpu(operator, *args, **options):
    """Run any operator with its CPU kernel, after the checks that CUDA's would make."""
    name = operator._schema.name.partition("::")[2]
    is_indexing = name in _INDEXING and _is_on_device(args[0])
    views = {}

    def to_host(value, is_index=False):
        if isinstance(value, list | tuple):
            return [to_host(item, is_indexing) for item in value]
        if isinstance(value, torch.device):
            return CPU
        if isinstance(value, torch.UntypedStorage):
            return value.host_memory
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu', in {name}")
        if not isinstance(value, torch.Tensor):
            return value
        if is_index and (value.is_cpu or value.dtype == torch.bool):
            _wait("indexing by a host tensor" if value.is_cpu else "indexing by a mask")
        if _is_on_device(value):
            view = _host_view(value)
            views[id(view)] = (value, view, (view.shape, view.stride(), view.data_ptr()))
            return view
        if value.ndim and not is_index:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        return value

    def to_device(value):
        if isinstance(value, list | tuple):
            return type(value)(map(to_device, value))
        if not isinstance(value, torch.Tensor):
            return value
        return views[id(value)][0] if id(value) in views else _device_view(value)

    if name in _READS or (name == "repeat_interleave" and options.get("output_size") is None):
        _wait(name)
    host_args = [to_host(value) for value in args]
    if not torch._C._should_allow_numbers_as_tensors(name):  # the dispatcher unwraps a scalar's tensor
        for index, (value, parameter) in enumerate(zip(args, operator._schema.arguments, strict=False)):
            if isinstance(value, int | float) and isinstance(parameter.type, torch.TensorType):
                host_args[index] = torch.tensor(value, device=CPU)
    host_options = {key: to_host(value) for key, value in options.items()}
    if name == "histc":  # only CUDA's takes integers
        return _device_view(operator(host_args[0].float(), *host_args[1:], **host_options).to(args[0].dtype))
    result = operator(*host_args, **host_options)
    for tensor, view, geometry in views.values():
        if geometry != (view.shape, view.stride(), view.data_ptr()):  # an output was resized
            _device_view(view, tensor)
    return to_device(result)


def _copy(source, target, non_blocking=False):
    is_from_device, is_to_device = _is_on_device(source), _is_on_device(target)
    values = _host_view(source) if is_from_device else source.detach()
    if is_from_device != is_to_device and not non_blocking:
        _wait("blocking copy to the host" if is_from_device else "blocking copy to the device")
    if is_to_device:
        memory = values.untyped_storage().data_ptr()
        if any(memory == other.untyped_storage().data_ptr() for other, _ in _copies_in_flight):
            _finish_copies()  # a stream keeps its copies in order
        _host_view(target).copy_(values)
    elif non_blocking:
        # Until the host waits, it finds rubbish there.
        _copies_in_flight.append((target.data, values.clone()))
        target.data.fill_(torch.nan if target.is_floating_point() else 113)
    else:
        target.data.copy_(values)
    return target


def _to_copy(tensor, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    """`Tensor.to`, without the pinned memory that torch's own would ask this device for."""
    target = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=memory_format)
    return target if target.is_meta else _copy(tensor, target, non_blocking)


def _autocast(operator, to_half, *args, **options):
    dtype = torch.get_autocast_dtype(NAME) if to_half else torch.float32

    def cast(value):
        is_eligible = _is_on_device(value) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype) if is_eligible else value

    with torch.autocast(NAME, enabled=False):
        return operator(*map(cast, args), **{key: cast(value) for key, value in options.items()})


def _view(operator, *args, **options):
    """Make a view, which only describes memory, so that the CPU's kernel can do it for any device."""
    return operator.redispatch(_CPU_KERNELS, *args, **options)


def _operator(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _support_storages():
    """Let `deepcopy` and `torch.save` copy a storage, for which torch would ask this device's allocator."""
    clone, to_cpu = torch.UntypedStorage.clone, torch.UntypedStorage.cpu

    def clone_anywhere(storage):
        if storage.device.type != NAME:
            return clone(storage)
        memory = torch.empty(0, dtype=torch.uint8, device=CPU).set_(clone(storage.host_memory))
        return _device_view(memory).untyped_storage()

    torch.UntypedStorage.clone = clone_anywhere
    torch.UntypedStorage.cpu = lambda it: clone(it.host_memory) if it.device.type == NAME else to_cpu(it)


def _support_moving_in_place():
    """Let `tensor.data = ...` cross devices, as for CUDA. That is how `Module.to` keeps weights tied."""
    data, is_compatible = torch._C.TensorBase.data, torch._has_compatible_shallow_copy_type

    def crosses(tensor, other):
        return {tensor.device.type, other.device.type} == {"cpu", NAME}

    def set_data(tensor, value):
        if not crosses(tensor, value):
            return data.__set__(tensor, value)
        gradient = tensor.grad
        torch._C._swap_tensor_impl(tensor, value.data.requires_grad_(tensor.requires_grad))
        if gradient is not None:
            set_data(gradient, gradient.to(value.device))
            tensor.grad = gradient
        return None

    torch.Tensor.data = property(data.__get__, set_data)
    torch._has_compatible_shallow_copy_type = lambda *pair: crosses(*pair) or is_compatible(*pair)


def register():
    """Add the device to torch, and return it. This must come before the first backward pass."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    fallbacks, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([fallbacks, kernels])  # a library's kernels go when it does
    fallbacks.fallback(_run_on_cpu, "PrivateUse1")
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    kernels.impl("_to_copy", _to_copy, "PrivateUse1")
    for name in ("as_strided", "view", "_reshape_alias", "unfold"):
        kernels.impl(name, partial(_view, _operator(name)), "PrivateUse1")
    # torch would build these from an allocation and an `out=` variant, at thrice the cost.
    registered_for = torch._C._dispatch_get_registrations_for_dispatch_key
    structured = {*registered_for("CPU")} & {*registered_for("CompositeExplicitAutogradNonFunctional")}
    for name in (*structured, "convolution", "convolution_backward"):
        kernels.impl(_operator(name), partial(_run_on_cpu, _operator(name)), "PrivateUse1")

    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*_AUTOCAST_TO_HALF, *_AUTOCAST_TO_FLOAT):
        kernel = partial(_autocast, _operator(name), name in _AUTOCAST_TO_HALF)
        kernels.impl(name, kernel, "AutocastPrivateUse1")

    _support_storages()
    _support_moving_in_place()
    return torch.device(NAME, 0)


def stand_in_for_cuda():
    """Register the device, make Sapwood use it wherever a manifest says `cuda`, and return it."""
    from sapwood.classic import policy
    from sapwood.engine.model import files

    device = register()

    def redirect(choose):
        return lambda name, *args: device if name == "cuda" else choose(name, *args)

    files.choose_device, policy._device = redirect(files.choose_device), redirect(policy._device)
    return device
