"""Runs one operator for the simulated device: checks it as CUDA would, counts it, and computes it on the CPU.

A device tensor is an ordinary tensor whose storage is labelled with the device but points into host memory. So views,
aliasing and autograd are PyTorch's own, and a kernel only has to relabel its arguments and its results.
"""

import functools

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import streams
from .ledger import Allocation, record

aten = torch.ops.aten
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# The host needs a value, or the size of the result, before it can go on.
_WAITS = set(
    "_local_scalar_dense equal allclose nonzero masked_select bincount _unique _unique2 unique_dim unique_consecutive "
    "unique_dim_consecutive nms _linalg_check_errors _linalg_eigh _linalg_svd".split()
)
_NO_LAUNCH = set(
    "empty empty_strided empty_like empty_permuted new_empty new_empty_strided resize_ resize_as_ "
    "_local_scalar_dense".split()
)
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"}
# Beside pointwise operators, these take a host tensor without dimensions as a number.
_TAKE_HOST_SCALARS = ("fill", "masked_fill", "index_fill", "_foreach_", "_fused_", "floor_divide", "rsub", "where")


def to_host(tensor: Tensor) -> Tensor:
    """The same memory as a CPU tensor."""
    host = torch.empty(0, dtype=tensor.dtype)
    if allocation := getattr(tensor.untyped_storage(), "allocation", None):
        return host.set_(allocation.host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return host.new_zeros(tensor.shape)  # autograd's zeros have no memory


def to_device(host: Tensor) -> Tensor:
    """The same memory as a device tensor."""
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host, _storage(host.untyped_storage()))


def _storage(host: torch.UntypedStorage) -> torch.UntypedStorage:
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), _device(), host.nbytes())
    storage.allocation = Allocation(host)
    storage.clone = lambda: _storage(host.clone())  # for deepcopy: the device has no allocator
    return storage


@functools.cache
def _device() -> torch.device:
    return torch.device(torch._C._get_privateuse1_backend_name(), 0)


def _point_at(tensor: Tensor, like: Tensor, storage: torch.UntypedStorage) -> Tensor:
    layout = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *layout)
    return tensor


def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        return target.fill_(source)
    if target.numel():
        kind = "download" if target.is_cpu else "upload" if source.is_cpu else "operation"
        blocks = kind != "operation" and not non_blocking
        record(f"blocking {kind}" if blocks else "copy", kind, *["wait"] * blocks)
        streams.launch("copy", reads=[source], writes=[target], blocks=blocks)
    (target if target.is_cpu else to_host(target)).copy_(source if source.is_cpu else to_host(source))
    return target


class _Call:
    """Relabels one call's tensors. Not closures: recursive ones would hold the memory until a garbage collection."""

    def __init__(self, operator: torch._ops.OpOverload, args: tuple[object, ...]) -> None:
        self.operator, self.args = operator, args
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def unwrap(self, value: object) -> object:
        if isinstance(value, Tensor):
            if value.is_cpu:
                _check_host_argument(self.operator, value, self.args)
                return value
            self.pairs.append((value, to_host(value)))
            return self.pairs[-1][1]
        if isinstance(value, list | tuple):
            return [self.unwrap(item) for item in value]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def wrap(self, value: object) -> object:
        if isinstance(value, Tensor):
            given = next((tensor for tensor, host in self.pairs if host is value), None)
            return to_device(value) if given is None else given
        return type(value)(map(self.wrap, value)) if isinstance(value, list | tuple) else value


def run(operator: torch._ops.OpOverload, *args: object, **kwargs: object) -> object:
    name = operator._opname
    call = _Call(operator, _indexing(name, *args) if name in _INDEXING else args)
    host_args, host_kwargs = call.unwrap(call.args), {key: call.unwrap(value) for key, value in kwargs.items()}
    if kwargs.get("device") == torch.device("cpu"):  # such as zeros_like(tensor, device="cpu")
        return operator(*host_args, **host_kwargs)
    if name not in _NO_LAUNCH:
        record(name, "operation")
    if blocks := name in _WAITS or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        record(name, "wait", *["download"] * (name == "_local_scalar_dense"))
    result = operator(*host_args, **host_kwargs)
    if operator._schema.is_mutable:
        for tensor, host in call.pairs:
            _follow_resizing(tensor, host)
    result = call.wrap(result)
    if name not in _NO_LAUNCH or blocks:
        mutated = args[0] if operator._schema.is_mutable else ()
        streams.launch(name, [tensor for tensor, _ in call.pairs], tree_leaves([result, mutated]), blocks)
    if name == "scalar_tensor":
        result.untyped_storage().is_python_number = True
    return result


def _follow_resizing(tensor: Tensor, host: Tensor) -> None:
    storage = tensor.untyped_storage()
    if host.untyped_storage().nbytes() != storage.nbytes():
        _point_at(tensor, host, _storage(host.untyped_storage()))
    elif host.shape != tensor.shape or host.stride() != tensor.stride():
        _point_at(tensor, host, storage)


def _check_host_argument(operator: torch._ops.OpOverload, tensor: Tensor, args: tuple[object, ...]) -> None:
    name = operator._opname
    is_written = operator._schema.is_mutable and tensor is args[0]
    takes_scalars = torch.Tag.pointwise in operator.tags or name.startswith(_TAKE_HOST_SCALARS) or name.endswith("_")
    if (tensor.dim() == 0 and takes_scalars and not is_written) or (name == "cat" and tensor.shape == (0,)):
        return
    raise RuntimeError(
        f"Expected all tensors to be on the same device, but found at least two devices, {_device()} and cpu! "
        f"(in {operator})"
    )


def _indexing(name: str, tensor: Tensor, indices: list[Tensor | None], *rest: object) -> tuple[object, ...]:
    """The arguments as CUDA's indexing takes them: it uploads host indices, and turns masks into positions."""
    given = [index for index in indices if index is not None]
    if tensor.is_cpu:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    masks = [index for index in given if index.dtype in (torch.bool, torch.uint8) and not index.is_cpu]
    if rest:
        value, *options = rest
        value = value if isinstance(value, Tensor) else torch.tensor(value, dtype=tensor.dtype)
        is_number = value.dim() == 0 and (value.is_cpu or hasattr(value.untyped_storage(), "is_python_number"))
        if is_number and len(masks) == len(given) == 1 and not any(options[:1]):
            masks = []  # becomes masked_fill
        elif is_number:
            record("a Python number assigned through an index", "upload", "wait")
        rest = (to_device(value.clone()) if is_number and value.is_cpu else value, *options)
    for _ in masks:
        record(f"{name} with a mask", "wait")
    return tensor, [index.to(tensor.device) if index is not None else None for index in indices], *rest
