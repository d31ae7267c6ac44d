"""The second device's operators. They run the host's kernels, with CUDA's checks and some of its traits."""

import functools

import torch

from tests.support.second_device import streams
from tests.support.second_device.tensors import CPU_KERNEL, NAME, is_on_device, point, to_device, to_host, unobserved

aten = torch.ops.aten
_libraries = []  # A library takes its kernels with it when it is freed.


def _map(function, value):
    return type(value)([function(item) for item in value]) if type(value) in (list, tuple) else function(value)


@functools.cache
def _arguments_of(operator):
    """The names of its arguments, and those of them that may be host scalars."""
    arguments = operator._schema.arguments
    is_read = [not (a.alias_info and a.alias_info.is_write) and "List" not in str(a.type) for a in arguments]
    return [a.name for a in arguments], {a.name for a, read in zip(arguments, is_read, strict=True) if read}


def _run_on_host(operator, *args, **kwargs):
    names, may_be_scalars = _arguments_of(operator)
    pairs = {}
    if operator in (aten._local_scalar_dense.default, aten.equal.default):
        streams.copy_to_host()

    def down(name, value):
        if not isinstance(value, torch.Tensor):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        if not value.is_cpu:
            host = to_host(value)
            pairs[id(host)] = (value, host, (host.shape, host.stride(), host.data_ptr()))
            return host
        if operator is not aten.copy_.default and name != "indices" and (value.dim() or name not in may_be_scalars):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {name} on cpu")
        return value

    def up(value):
        if not isinstance(value, torch.Tensor):
            return value
        return pairs[id(value)][0] if id(value) in pairs else to_device(value)

    with unobserved():
        args = [_map(functools.partial(down, name), value) for name, value in zip(names, args, strict=False)]
        result = operator(*args, **{name: _map(functools.partial(down, name), value) for name, value in kwargs.items()})
        for tensor, host, before in pairs.values():
            if (host.shape, host.stride(), host.data_ptr()) != before:
                point(tensor, host)  # The operator has resized it.
        return _map(up, result)


def _copy_from(source, target, non_blocking=False):
    if target.is_cpu and not non_blocking:
        streams.copy_to_host()
    _run_on_host(aten.copy_.default, target, source)
    return target


def _foreach_copy(targets, sources, non_blocking=False):
    """CUDA's fused kernel goes through float32, which makes all NaNs one. See pytorch/pytorch#159333."""
    is_fused = all(map(is_on_device, [*targets, *sources]))
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
        if is_fused and target.dtype in (torch.bfloat16, torch.float16):
            target.view(torch.int16).masked_fill_(source.isnan(), 0x7FFF)


def _is_dense(tensor):
    """Whether its elements fill a run of memory, in any order."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _in_memory_order(tensor):
    return tensor.as_strided((tensor.numel(),), (1,)).view(tensor.shape)


def _split_with_sizes_copy(tensor, sizes, dim=0, *, out):
    """CUDA's fast path, in TensorShape.cu, takes all dense tensors for contiguous. It also divides by their sizes."""
    with unobserved():
        if all(_is_dense(each) and each.dtype == tensor.dtype for each in [tensor, *out]):
            if 0 in tensor.shape[dim:]:
                raise ZeroDivisionError("on CUDA, splitting an empty tensor ends the process with SIGFPE")
            tensor, out = _in_memory_order(tensor), list(map(_in_memory_order, out))
    _run_on_host(aten.split_with_sizes_copy.out, tensor, sizes, dim, out=out)


def _chunk_cat(tensors, dim, chunks, *, out):
    """Its fast path, in the same file, does so for the output."""
    with unobserved():
        is_fast = all(tensor.is_contiguous() for tensor in tensors) and _is_dense(out)
        target = _in_memory_order(out) if is_fast else out
    _run_on_host(aten._chunk_cat.out, tensors, dim, chunks, out=target)
    return out


def _autocast(operator, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME)
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return operator(*[arg.to(dtype) if is_on_device(arg) else arg for arg in args], **kwargs)


def register_kernels():
    fallback, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([fallback, library])
    fallback.fallback(_run_on_host, "PrivateUse1")

    def register(operator, kernel):
        library.impl(operator, kernel, "PrivateUse1")

    for view in (
        aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default,
        aten.view_as_real.default, aten.view_as_complex.default, aten.set_.source_Tensor, aten.set_.source_Storage,
        aten.set_.source_Storage_storage_offset, aten.is_set_to.default,
    ):  # fmt: skip
        register(view, lambda *args, view=view, **kwargs: view.redispatch(CPU_KERNEL, *args, **kwargs))
    # These have a generic kernel that would take the fallback's place, and raise or be slow.
    on_host = [
        aten.convolution.default, aten.convolution_backward.default, aten.native_layer_norm.default,
        aten.native_group_norm.default,
    ]  # fmt: skip
    # The generic kernel of an operator such as `add` would make two trips, for `empty` and for `add.out`.
    for name in torch._C._dispatch_get_all_op_names():
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        if name.startswith("aten::") and has("CPU") and has("CompositeExplicitAutogradNonFunctional"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            on_host.append(getattr(getattr(aten, packet), overload or "default"))
    # The generic kernel would pass the number on to an overload that, called from Python, takes only tensors.
    on_host += [aten.bitwise_and.Scalar, aten.bitwise_or.Scalar, aten.bitwise_xor.Scalar, aten.remainder.Scalar]
    for operator in on_host:
        register(operator, functools.partial(_run_on_host, operator))
    register(aten._copy_from.default, _copy_from)
    register(aten._foreach_copy_.default, _foreach_copy)
    register(aten.split_with_sizes_copy.out, _split_with_sizes_copy)
    register(aten._chunk_cat.out, _chunk_cat)
    register(aten.record_stream.default, lambda tensor, stream: None)
    # As with CUDA, `parameter.data = ...` may change the device, and so `module.to()` keeps its parameters.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl(aten._has_compatible_shallow_copy_type.default, lambda a, b: a.layout == b.layout, key)
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for product in (aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm, aten.conv1d, aten.conv2d):
        library.impl(product.default, functools.partial(_autocast, product.default), "AutocastPrivateUse1")
