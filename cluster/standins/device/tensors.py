"""Makes torch's operations on a KV cache asynchronous, as they are on a GPU.

An operation is queued on the current stream. What it reads or writes of the cache moves as the host's copies,
so faults can strike it and its races show. Its result is poison until it has run, and the caller waits only
where CUDA would make it wait.

All memory here is the CPU's, so to its engine a device tensor is on `cpu:0`, and a host tensor on `cpu`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cluster.standins.device.streams import current_stream
from cluster.standins.host import Host, is_starting, move_at_once, this_host
from cluster.standins.patching import simulate, simulate_around
from cluster.standins.world import current, this_thread

DEVICE = torch.device("cpu", 0)
MAKERS = ("empty", "zeros", "ones", "full", "arange", "empty_like", "zeros_like", "tensor", "as_tensor")

_TOUCH_NO_DATA = frozenset([
    "__get__", "__len__", "as_strided", "as_subclass", "chunk", "data_ptr", "detach", "dim", "element_size",
    "expand", "get_device", "is_contiguous", "is_floating_point", "is_pinned", "movedim", "narrow",
    "ndimension", "nelement", "numel", "permute", "select", "size", "split", "squeeze", "storage_offset",
    "stride",
    "swapaxes", "t", "transpose", "unbind", "unflatten", "unsqueeze", "untyped_storage", "view", "view_as",
    "__hash__", "__set__", "is_shared", "storage", "set_",
])  # fmt: skip
_MAKE_ANOTHER = frozenset(["empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros"])
_MAY_BE_VIEWS = frozenset(["contiguous", "flatten", "reshape", "reshape_as", "type"])
# These only move elements, so running them on addresses tells which go where.
_GATHERS = frozenset(["__getitem__", "index_select", "gather", "take", "take_along_dim"])
_SCATTERS = frozenset(["__setitem__", "index_copy_", "index_put_", "scatter_", "index_fill_", "masked_fill_"])
_IN_PLACE_OPERATORS = frozenset([
    "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__", "__ixor__",
])  # fmt: skip
_NEED_THE_VALUE = frozenset([
    "item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__", "__repr__",
    "__format__", "__reduce_ex__", "equal", "allclose", "nonzero", "unique", "masked_select",
])  # fmt: skip


class PinnedMemory(dict[int, int]):
    """The size of each piece by its address, in one run."""


class DeviceTensor(torch.Tensor):
    """A KV cache, a view of one, or whatever else has been put beside it."""

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return DEVICE

    @classmethod
    def __torch_function__(
        cls,
        function: Any,
        types: Any,
        arguments: tuple[Any, ...] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        name, keywords = function.__name__, keywords or {}
        with torch._C.DisableTorchFunctionSubclass():
            if _in_a_worker() and not _only_views(name, function, arguments, keywords):
                return queue_operation(name, function, arguments, keywords)
            return _on_device(function(*arguments, **keywords))


def _in_a_worker() -> bool:
    thread = current()
    return thread is not None and Host in thread.process.attached


def _on_device(result: Any) -> Any:
    if type(result) in (tuple, list):
        return type(result)(map(_on_device, result))
    return result.as_subclass(DeviceTensor) if type(result) is torch.Tensor else result


def _only_views(name: str, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    if name == "__getitem__":
        return _is_basic(arguments[1])
    if name in _MAY_BE_VIEWS:
        return _storage(function(*arguments, **keywords)) == _storage(arguments[0])
    return name in _TOUCH_NO_DATA


def _is_basic(index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    return all(each is None or each is ... or isinstance(each, int | np.integer | slice) for each in parts)


def queue_operation(name: str, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    first: Any = arguments[0] if arguments else None
    if name == "record_stream":  # no memory that a copy touches is used again in a run
        return None
    if name in _MAKE_ANOTHER:
        pinned, device = (
            keywords.pop("pin_memory", False),
            torch.device(keywords.pop("device", None) or DEVICE),
        )
        made = function(*arguments, **keywords)
        return _pin(made) if pinned else _on_device(made) if device == DEVICE else made
    if name in ("cpu", "to"):
        return _transfer_to(*arguments, **keywords) if name == "to" else _transfer_to(arguments[0], "cpu")
    if name == "copy_":
        return _copy_into(*arguments, **keywords)
    if name == "__setitem__" and _is_basic(arguments[1]) and isinstance(arguments[2], torch.Tensor):
        _copy_into(_same_side(first, first[arguments[1]]), arguments[2])
        return None
    if name in _NEED_THE_VALUE:
        arguments, keywords = tree_map_only(DeviceTensor, _value_now, (arguments, keywords))
        return function(*arguments, **keywords)
    if name in _GATHERS and isinstance(first, DeviceTensor):
        return _gather(function, arguments, keywords)
    if name in _SCATTERS and isinstance(first, DeviceTensor) and not keywords.get("accumulate"):
        return _scatter(function, arguments, keywords)
    return _compute(name, function, arguments, keywords)


def _same_side(like: Any, tensor: torch.Tensor) -> torch.Tensor:
    same: torch.Tensor = tensor.as_subclass(type(like))
    return same


def _transfer_to(tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
    """`Tensor.to`. What comes to the host without blocking is pinned, as with CUDA."""
    always = keywords.pop("copy", False)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **keywords)
    if arguments and isinstance(arguments[0], DeviceTensor):
        device = DEVICE
    was_on_device = isinstance(tensor, DeviceTensor)
    to_device = was_on_device if device is None else device == DEVICE
    if not was_on_device and _is_index(tensor):
        return _plain_clone(tensor).to(dtype or tensor.dtype)
    if to_device == was_on_device and dtype in (None, tensor.dtype) and not always:
        return tensor
    result = _poisoned(tensor.shape, dtype or tensor.dtype)
    result = _on_device(result) if to_device else _pin(result) if non_blocking else result
    return _copy_into(result, tensor, non_blocking)


def _copy_into(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """CUDA waits if either end is on the host, unless that is pinned and the call is `non_blocking`."""
    on_host = [each for each in (target, source) if not isinstance(each, DeviceTensor)]
    waits = bool(on_host) and not non_blocking
    if on_host and not is_pinned(on_host[0]):
        waits |= on_host[0] is target
        source = source if on_host[0] is target else source.clone()  # pageable memory is staged at the call
    while source.dim() > target.dim() and len(source) == 1:
        source = _same_side(source, source[0])
    source.expand(target.shape)  # raises now if the shapes do not fit
    if source.dtype != target.dtype:
        staged, converted = _snapshot(source), _poisoned(source.shape, target.dtype)
        current_stream().call(lambda: converted.copy_(staged))
        source = converted
    _move(_addresses(source.expand(target.shape)), _addresses(target), target.element_size(), source, target)
    if waits:
        current_stream().synchronize()
    return target


def _gather(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> torch.Tensor:
    source, out = arguments[0], keywords.pop("out", None)
    rest, keywords = tree_map_only(DeviceTensor, _value_now, (arguments[1:], keywords))
    read = function(_addresses(source), *rest, **keywords)
    result = _poisoned(read.shape, source.dtype)
    _move(read, _addresses(result), source.element_size(), source, result)
    return _on_device(result) if out is None else _copy_into(out, _on_device(result))


def _scatter(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The values are the last argument, or the one after `index_put_`'s indices."""
    target, rest = arguments[0], list(arguments[1:])
    named = next((key for key in ("source", "src", "values", "value") if key in keywords), None)
    place = 1 if function.__name__ == "index_put_" else len(rest) - 1
    given = keywords[named] if named else rest[place]
    values = given
    if not isinstance(values, DeviceTensor):
        values = torch.as_tensor(values, dtype=target.dtype).clone()
    elif values.dtype != target.dtype:
        values = _transfer_to(values, target.dtype)
    origins = _addresses(values) if isinstance(given, torch.Tensor) else values.data_ptr()
    if named:
        keywords[named] = origins
    else:
        rest[place] = origins
    rest, keywords = tree_map_only(DeviceTensor, _value_now, (rest, keywords))
    sources = torch.zeros(target.shape, dtype=torch.int64)
    result = function(sources, *rest, **keywords)
    written = sources != 0
    _move(sources[written], _addresses(target)[written], target.element_size(), values, target)
    return None if result is None else target


def _compute(name: str, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Any other operation reads the whole of each operand. It is tried now, for its errors and its shapes."""
    in_place = (name.endswith("_") and not name.endswith("__")) or name in _IN_PLACE_OPERATORS
    target = keywords.pop("out", arguments[0] if in_place else None)
    plain, named = tree_map_only(torch.Tensor, _plain_clone, (arguments, keywords))
    tried = function(*plain, **named)
    staged, keywords = tree_map_only(torch.Tensor, _snapshot, (arguments, keywords))
    shaped = plain[0] if in_place else tried
    results = tree_map_only(torch.Tensor, lambda each: _poisoned(each.shape, each.dtype), shaped)

    @torch.inference_mode()  # the results may have been made in that mode
    def run() -> None:
        computed = function(*staged, **keywords)
        for result, value in zip(
            tree_leaves(results), tree_leaves(staged[0] if in_place else computed), strict=True
        ):
            if isinstance(result, torch.Tensor):
                result.copy_(value)

    current_stream().call(run)
    on_device = tree_map_only(torch.Tensor, _on_device, results)
    return on_device if target is None else _copy_into(target, on_device)


def _plain_clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor).clone()


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor that gets a device tensor's values when the stream comes to it, and a host's now."""
    if not isinstance(tensor, DeviceTensor):
        return tensor.clone()
    result = _poisoned(tensor.shape, tensor.dtype)
    _move(_addresses(tensor), _addresses(result), tensor.element_size(), tensor, result)
    return result


def _value_now(tensor: torch.Tensor) -> torch.Tensor:
    value = _snapshot(tensor)
    current_stream().synchronize()
    return value


def _move(sources: torch.Tensor, targets: torch.Tensor, size: int, *ends: torch.Tensor) -> None:
    """Queues a copy of one element from each address to each address."""
    if not targets.numel():
        return
    for end in ends:
        this_host().register(_storage(end), end.untyped_storage().nbytes(), keep=end)
    read, written = sources.reshape(-1).numpy(), targets.reshape(-1).numpy()
    order = np.argsort(written, kind="stable")  # so that a layout with permuted strides still makes long runs
    read, written = read[order], written[order]
    starts = np.flatnonzero(np.r_[True, (np.diff(read) != size) | (np.diff(written) != size)])
    sizes = np.diff(starts, append=len(read)) * size
    pieces = read[starts].tolist(), written[starts].tolist(), sizes.tolist()
    if is_starting():
        move_at_once(*pieces)
    else:
        current_stream().copy(*pieces)


def _addresses(tensor: torch.Tensor) -> torch.Tensor:
    """Of each element, in the tensor's shape."""
    found = np.array(tensor.data_ptr(), np.int64)
    for count, stride in zip(tensor.shape, tensor.stride(), strict=True):
        found = np.add.outer(found, np.arange(count) * stride * tensor.element_size())
    return torch.from_numpy(found)


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _poisoned(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).fill_(255)
    return tensor


def is_pinned(tensor: torch.Tensor) -> bool:
    pinned, address = this_thread().process.world.shared(PinnedMemory), _storage(tensor)
    return address in pinned or any(0 <= address - start < size for start, size in pinned.items())


def _pin(tensor: torch.Tensor, *_: object) -> torch.Tensor:
    this_thread().process.world.shared(PinnedMemory)[_storage(tensor)] = tensor.untyped_storage().nbytes()
    if _in_a_worker():
        this_host().register(_storage(tensor), tensor.untyped_storage().nbytes(), keep=tensor)
    return tensor


def _make(make: Callable[..., Any], *arguments: Any, pin_memory: bool = False, **keywords: Any) -> Any:
    """For `torch.empty` and its like, which refuse `pin_memory` on a machine with no GPU."""
    tensor = make(*arguments, **keywords)
    if pin_memory:
        return _pin(tensor)
    return _on_device(tensor) if keywords.get("device") == DEVICE and not _is_index(tensor) else tensor


def _is_index(tensor: torch.Tensor) -> bool:
    """Block ids and masks stay ordinary tensors: an operation's blocks must be known when it is queued."""
    return tensor.dtype in (torch.int64, torch.int32, torch.bool)


def _to(real: Callable[..., Any], tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
    given = arguments[0] if arguments else keywords.get("device")
    to_device = isinstance(given, DeviceTensor) or (isinstance(given, torch.device) and given == DEVICE)
    if not (_in_a_worker() and (to_device or isinstance(tensor, DeviceTensor))):
        return real(tensor, *arguments, **keywords)
    with torch._C.DisableTorchFunctionSubclass():
        return _transfer_to(tensor, *arguments, **keywords)


def install_tensors() -> None:
    simulate_around({f"torch:{name}": _make for name in MAKERS} | {"torch:Tensor.to": _to})
    simulate({"torch:Tensor.pin_memory": _pin})
