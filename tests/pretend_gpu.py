"""A pretend GPU, which computes on the CPU, refuses mixed devices, and counts operations and host waits.

Its name is "pretend". A test asks for it with a mark, and a script calls `register()` before anything else:

    @pytest.mark.pretend_gpu
    def test_a_layer_does_not_wait():
        layer, x = nn.Linear(4, 4).to("pretend"), torch.ones(4, device="pretend")
        with counting() as counts:
            layer(x)
        assert counts.operations.total() < 5 and not counts.waits

torch cannot forget a device, so a marked test runs in a fork of the test process, once its fixtures are
ready. The device has no streams, graphs or pinned memory, and autocast leaves its tensors as they are.
"""

import multiprocessing
import sys
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils import backend_registration

_PATIENCE_SECONDS = 600
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_COPIES = ("_to_copy", "copy_", "_foreach_copy_")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_HOST_LENGTHS = ("_pack_padded_sequence", "_ctc_loss", "_ctc_loss_backward", "lstm")
# A GPU has one kernel for each of these, where torch would take them apart for an unknown device.
_FUSED = ("scaled_dot_product_attention", "lstm.input", "lstm.data", "lstm_cell")


@dataclass
class Counts:
    operations: Counter[str] = field(default_factory=Counter)  # By name. Views and allocations are free.
    waits: Counter[str] = field(default_factory=Counter)  # By the file and line that made the host wait.


_open_counts: list[Counts] = []


@contextmanager
def counting():
    """Count what the device is asked to do inside the block."""
    _open_counts.append(Counts())
    try:
        yield _open_counts[-1]
    finally:
        _open_counts.pop()


@cache
def register():
    """Add the device to this process, for good."""
    module = backend_registration._DummyBackendModule()
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    backend_registration._setup_privateuseone_for_python_backend("pretend", module)
    torch.autograd.set_multithreading_enabled(False)  # A thread for the device would not survive a fork.

    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_run, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    # These are made of other operations unless a device has its own, and each should count as one.
    names_with = torch._C._dispatch_get_registrations_for_dispatch_key
    for name in {
        *names_with("CompositeExplicitAutograd"),
        *names_with("CompositeExplicitAutogradNonFunctional"),
    }:
        if name.startswith("aten::") and not _is_view(operation := _operation(name[6:])):
            aten.impl(operation, partial(_run, operation), "PrivateUse1")
    for operation in map(_operation, _FUSED):
        aten.impl(operation, partial(_run_fused, operation), "AutogradPrivateUse1")
    return everything, aten  # The cache keeps them, and with them their kernels.


def run_in_fork(function):
    """Call `function` in a copy of this process that has the device. Return its traceback if it fails."""

    def child():
        torch.set_num_threads(1)  # OpenMP's threads are not copied.
        try:
            register()
            function()
            outbox.send(None)
        except BaseException:
            outbox.send(traceback.format_exc())

    inbox, outbox = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    outbox.close()  # If the child crashes, `recv` then fails instead of waiting.
    try:
        return inbox.recv() if inbox.poll(_PATIENCE_SECONDS) else "The fork hangs."
    finally:
        process.kill()
        process.join()


def _operation(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _map(function, value):
    """Apply `function` to each tensor in a list, a tuple or a dict. torch's pytree is much slower."""
    if isinstance(value, dict):
        return {name: _map(function, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([_map(function, each) for each in value])
    return function(value) if isinstance(value, Tensor) else value


@cache
def _is_view(operation):
    if operation.overloadpacket in (torch.ops.aten.resize_, torch.ops.aten.resize_as_):
        return False
    is_unmarked_view = operation.overloadpacket in (torch.ops.aten._unsafe_view, torch.ops.aten.set_)
    return operation.is_view or is_unmarked_view or torch.Tag.inplace_view in operation.tags


def _run(operation, *arguments, **options):
    """The device's one kernel: the CPU's, on tensors that share their memory with the device's."""
    if _is_view(operation):
        return operation.redispatch(_CPU_KERNEL, *arguments, **options)
    _check_and_count(operation, arguments, options)
    originals = {}

    def to_host(tensor):
        host = tensor if tensor.is_cpu else _on_host(tensor)
        originals[id(host)] = tensor, host
        return host

    def to_device(host):
        if id(host) not in originals:
            return host if str(options.get("device")) == "cpu" else _on_device(host)
        original, _ = originals[id(host)]  # It was written in place, and `out=` may have resized it.
        is_resized = (original.shape, original.stride()) != (host.shape, host.stride())
        return _on_device(host, original) if is_resized else original

    on_cpu = {"device": "cpu"} if "device" in options else {}
    result = operation(*_map(to_host, arguments), **_map(to_host, options) | on_cpu)
    if operation is torch.ops.aten._pack_padded_sequence.default:
        return to_device(result[0]), result[1]
    return _map(to_device, result)


def _run_fused(operation, *arguments, **options):
    _check_and_count(operation, arguments, options)
    arguments, options = _map(lambda each: each if each.is_cpu else _Across.apply(each), (arguments, options))
    result = operation(*arguments, **options)
    if (first := result if isinstance(result, Tensor) else result[0]).requires_grad:
        first.register_hook(lambda _: _count(f"{operation.overloadpacket.__name__}_backward", waits=False))
    return _map(_Across.apply, result)


class _Across(torch.autograd.Function):
    """The same tensor on the other side, at no cost and with a gradient."""

    @staticmethod
    def forward(_, tensor):
        return _on_device(tensor) if tensor.is_cpu else _on_host(tensor)

    backward = forward


def _on_host(tensor):
    memory = tensor.untyped_storage().host
    return torch.empty(0, dtype=tensor.dtype).set_(
        memory, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _on_device(host, tensor=None):
    memory, device = host.untyped_storage(), torch.device("pretend", 0)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.host = memory
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    layout = host.storage_offset(), host.shape, host.stride()
    return _operation("set_.source_Storage_storage_offset").redispatch(_CPU_KERNEL, tensor, storage, *layout)


def _check_and_count(operation, arguments, options):
    """Apply CUDA's rules: which tensors may be on the host, and what makes the host wait."""
    name, tensors = operation.overloadpacket.__name__, []
    _map(tensors.append, (arguments, options))
    on_host = [each for each in tensors if each.is_cpu]
    if name in _COPIES:
        target = options.get("device", tensors[0].device)
        crosses = bool(on_host) or target.type == "cpu"
        return _count(name, waits=crosses and not options.get("non_blocking", arguments[-1] is True))

    if name in _INDEXING:
        indices = [each for each in arguments[1] if each is not None]
        is_fill = name != "index" and len(indices) == 1 and arguments[2].is_cpu  # As in x[mask] = 0.
        waits = any(each.is_cpu or (each.dtype == torch.bool and not is_fill) for each in indices)
        on_host = [each for each in on_host if not any(each is index for index in indices)]
    else:
        waits = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))
        waits &= options.get("output_size") is None
    if name in _HOST_LENGTHS:
        on_host = [each for each in on_host if each.is_floating_point()]
    # A scalar on the host may be read, but not written.
    written = options.get("out", arguments[0] if name.endswith("_") else None)
    is_mixed = any(each.dim() or each is written for each in on_host)
    if is_mixed or options.get("generator"):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got the CPU too")
    return None if "empty" in name else _count(name, waits)


def _count(name, waits):
    for counts in _open_counts:
        counts.operations[name] += 1
        if waits:
            counts.waits[_caller()] += 1


def _caller():
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith((__file__, *torch.__path__)):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
