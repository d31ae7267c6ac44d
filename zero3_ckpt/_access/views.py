"""Tensors that stand for a sharded weight, or a part of it, and hold no data.

[Note: lazy views]
`.data`, `detach()` and so `state_dict()` give a `LazyView`. It has the true shape, and aliases the weight as such a
tensor does in plain PyTorch. Every operator on it reaches `__torch_dispatch__`, where the operator's schema says what
it does with each argument. A view of it is again lazy. A read gathers the weight for that one operator. A write
gathers it on all ranks, and stores the result in the shards.
"""

import mmap
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._access.weight import WeightAccess
from zero3_ckpt._compat import subclasses
from zero3_ckpt._compat.subclasses import Operator, map_instances
from zero3_ckpt._core import readback
from zero3_ckpt._errors import Zero3CkptError

_HOST = torch.device("cpu")
# A weight has a source for each dtype in which views of it were taken. See [Note: casts].
_sources: weakref.WeakKeyDictionary[WeightAccess, weakref.WeakValueDictionary[torch.dtype, "Source"]]
_sources = weakref.WeakKeyDictionary()


class Source:
    """What the lazy views of one weight share, as plain views share a storage. It lives as long as they do."""

    def __init__(self, weight: WeightAccess, layout: Tensor, device: torch.device) -> None:
        self.weight = weight
        self.layout = layout
        self.device = device
        self.old_values: Tensor | None = None  # Once the weight's `.data` is replaced, earlier views keep these.
        self._pickled: tuple[int, weakref.ref[torch.UntypedStorage]] | None = None
        self._filled_at: int | None = None
        self._free_pages: Callable[[], object] | None = None

    def part_from_weight(self, old_values: Tensor) -> None:
        self.old_values = old_values
        self._pickled = None
        if self._free_pages is not None:
            self._free_pages()  # They belong to the weight, whose next views may fill them again.

    def values_at_hand(self) -> Tensor | None:
        """Values that this rank may read and write by itself."""
        if self.old_values is not None:
            return self.old_values if self.old_values.device == self.device else None
        gathered = self.weight.gathered_data()
        return None if gathered is None else gathered.to(self.layout.dtype)

    def read(self, device: torch.device | None = None) -> Tensor:
        values = self.values_at_hand() if self.old_values is None else self.old_values
        if values is None:
            return self.weight.read(device, self.layout.dtype)
        return readback.to_device(values, device or self.device)

    @contextmanager
    def editing(self) -> Iterator[Tensor]:
        """Yields a copy of values that are not at hand, and stores it."""
        if self.old_values is not None:
            values = self.read()
            yield values
            self.old_values = readback.to_host(values)
            return
        with self.weight.editing() as whole:
            values = whole.to(self.layout.dtype)
            yield values
            if values is not whole:  # The view's dtype may be narrower, and must round no element that was left alone.
                whole.copy_(torch.where(values == whole.to(values.dtype), whole, values))

    def copy_on_host(self) -> Tensor:
        """Tied weights get the same copy for as long as a pickler keeps it, so that they are saved once."""
        version = self.weight.version()
        if self._pickled is not None and self._pickled[0] == version and (storage := self._pickled[1]()) is not None:
            return torch.empty_strided((0,), (1,), dtype=torch.uint8, device=_HOST).set_(storage)
        values = self.read(_HOST)
        if values.untyped_storage().nbytes() != values.nbytes or self.weight.is_whole_here():
            values = values.clone()  # The padding of the last shard must not be saved.
        self._pickled = (version, weakref.ref(values.untyped_storage()))
        return values

    def memory(self, is_filled: bool) -> Tensor:
        """Memory that has an address, for code that asks for one. It takes no room until it is filled."""
        if self.old_values is not None or self.weight.is_whole_here():
            return self.read()
        pages = self.weight.reserved_pages(self.layout.nbytes)
        memory = torch.frombuffer(pages, dtype=torch.uint8)
        if is_filled and self._filled_at != self.weight.version():
            memory.copy_(self.read(_HOST).reshape(-1).view(torch.uint8))
            if self._filled_at is None:
                self._free_pages = weakref.finalize(self, pages.madvise, mmap.MADV_DONTNEED)
            self._filled_at = self.weight.version()
        return memory


def view_of(weight: WeightAccess) -> "LazyView":
    weight.channel().progress.may_be_alone = True
    by_dtype = _sources.setdefault(weight, weakref.WeakValueDictionary())
    if (source := by_dtype.get(weight.dtype())) is None:
        source = by_dtype[weight.dtype()] = Source(weight, weight.layout(), weight.device())
    return LazyView(source, source.layout, weight.device())


def part_from(weight: WeightAccess, whole: Tensor | None = None) -> None:
    """Gives the views that exist now the weight's present values for good. Those are read unless `whole` has them.

    They are kept on the host, since a state dict has views of a whole model.
    """
    weight.addressed_view = None
    for source in list(_sources.pop(weight, {}).values()):
        values = source.read(_HOST) if whole is None else whole.to(source.layout.dtype)
        source.part_from_weight(readback.to_host(values, copy=True))


def assign(weight: WeightAccess, values: Tensor) -> None:
    """Does `parameter.data = values`. Earlier views keep the old values, as a backup of `.data` has to."""
    if isinstance(values, LazyView) and values.source in _sources.get(weight, {}).values() and values.is_whole():
        return
    new_values = (values.clone() if isinstance(values, LazyView) else values).detach()
    with weight.editing() as whole:
        part_from(weight, whole)
        whole.copy_(new_values)


class LazyView(Tensor):
    """A strided view of a sharded weight. The user's code holds it. See [Note: lazy views]."""

    source: Source
    __torch_function__ = subclasses.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, source: Source, layout: Tensor, device: torch.device) -> "LazyView":
        view = subclasses.tensor_without_data(cls, layout, device)
        view.source = source
        return view

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, operator: Operator, _: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch(operator, args, kwargs or {})

    def is_whole(self) -> bool:
        whole = self.source.layout
        return (self.shape, self.stride(), self.dtype) == (whole.shape, whole.stride(), whole.dtype)

    def rebind(self, values: Tensor) -> None:
        """Assigning to a view's `.data` parts it from the weight."""
        self.source = Source(self.source.weight, self.source.layout, values.device)
        self.source.old_values = torch.empty_strided((0,), (1,), dtype=torch.uint8, device=values.device)
        self.source.old_values.set_(values.untyped_storage())

    def within(self, whole: Tensor) -> Tensor:
        """The same view of a tensor that has all of the weight's bytes."""
        flat = whole.reshape(-1).view(torch.uint8)
        flat = flat[: len(flat) - len(flat) % self.itemsize].view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), flat.storage_offset() + self.storage_offset())

    # These methods reach for a tensor's memory without any operator.

    def _on_host(self) -> Tensor:
        return self.within(self.source.read(_HOST))

    def tolist(self) -> Any:
        return self._on_host().tolist()

    def __float__(self) -> float:
        """torch's constructors call this and the next two for the items of a list, with its dispatcher turned off."""
        return float(readback.to_host(self.within(self.source.read())))

    def __complex__(self) -> complex:
        return complex(readback.to_host(self.within(self.source.read())))

    def __index__(self) -> int:
        return readback.to_host(self.within(self.source.read())).__index__()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._on_host().numpy(force=force)
        array.flags.writeable = False  # A write to this copy would be lost.
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.within(self.source.read()))

    def __format__(self, spec: str) -> str:
        return format(self.within(self.source.read()), spec)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.clone().__dlpack__(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.within(self.source.copy_on_host()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self.source) not in memo:
            memo[id(self.source)] = self.source.read().clone()
        return self.within(memo[id(self.source)]).detach()

    def data_ptr(self) -> int:
        """Only a host tensor's address can be read from. A device tensor's serves to tell which weights are tied."""
        return self.within(self.source.memory(is_filled=self.is_cpu)).data_ptr()

    def storage(self) -> Any:
        return self.within(self.source.memory(is_filled=True)).storage()

    def untyped_storage(self) -> Any:
        return _LazyStorage(self.source)


class _LazyStorage:
    """A lazy view's storage. Savers ask every rank for its address and size, which must not gather it."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        is_filled = name not in ("data_ptr", "nbytes", "size", "device")
        return getattr(self._source.memory(is_filled).untyped_storage(), name)


def dispatch(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = subclasses.name_of(operator)
    if torch.Tag.inplace_view in operator.tags and name != "detach_" and isinstance(args[0], LazyView):
        raise Zero3CkptError(
            f"`{name}` would change the shape or the memory of a view of {args[0].source.weight.name}, which is "
            "sharded. Use the form without the underscore, or `clone()` it first."
        )
    if name == "detach_":
        return args[0]
    if name == "record_stream":
        return None  # Its schema calls it a write, but a lazy view has no memory to protect.
    if (decomposed := operator.decompose(*args, **kwargs) if subclasses.is_composite(operator) else None) is not None:
        return decomposed  # Only inference mode lets such an operator get here.
    if operator.is_view and isinstance(args[0], LazyView):
        return _make_views(operator, args, kwargs)
    if name.endswith("_like") or name.startswith("new_"):
        return operator(*map_instances(LazyView, _placeholder, args), **kwargs)
    if name.startswith("_foreach_") and len(args[0]) > 1:
        return _run_singly(operator, args, kwargs)
    if operator.namespace == "c10d":
        return _run_collective(operator, args, kwargs)
    return _run(operator, args, kwargs)


def _make_views(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base = args[0]
    # Autograd links a view to its base, which works only if both or neither are inference tensors.
    with torch.inference_mode(base.is_inference()):
        layouts = operator(base.within(base.source.layout), *args[1:], **kwargs)
        return map_instances(Tensor, lambda layout: type(base)(base.source, layout, base.device), layouts)


def _placeholder(view: LazyView) -> Tensor:
    return torch.empty_strided(view.shape, [0] * view.ndim, dtype=view.dtype, device=view.device)


def _run_singly(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor] | None:
    """A foreach operator would otherwise need every weight in its lists at once."""
    count = len(args[0])
    results: list[Tensor] = []
    for index in range(count):
        own = tuple(_item_of(value, index) for value in args)
        results.extend(_run(operator, own, kwargs) or ())
    return results or None


def _item_of(argument: Any, index: int) -> Any:
    is_list = isinstance(argument, (list, tuple)) or (isinstance(argument, Tensor) and argument.ndim == 1)
    return argument[index : index + 1] if is_list else argument


def _run(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    written = subclasses.written_arguments(operator, args, kwargs)
    wholes: dict[Source, Tensor] = {}
    views: dict[int, LazyView] = {}  # By the id of the real tensor that stands in for each.
    edited = [view.source for view in written if isinstance(view, LazyView) and view.source.values_at_hand() is None]

    def real(view: LazyView) -> Tensor:
        if view.source not in wholes:
            wholes[view.source] = view.source.read()
        tensor = view.within(wholes[view.source])
        views[id(tensor)] = view
        return tensor

    with ExitStack() as edits:
        for source in dict.fromkeys(edited):
            wholes[source] = edits.enter_context(source.editing())
        real_args, real_kwargs = map_instances(LazyView, real, (args, kwargs))
        result = operator(*real_args, **real_kwargs)
    return map_instances(Tensor, lambda tensor: views.get(id(tensor), tensor), result)


def _run_collective(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The schemas of collectives do not say what they write. One that changes a weight has to do so on all ranks."""
    copies: list[tuple[LazyView, Tensor, Tensor]] = []

    def real(view: LazyView) -> Tensor:
        before = view.clone()
        copies.append((view, before, before.clone()))
        return copies[-1][2]

    result = operator(*map_instances(LazyView, real, args), **kwargs)
    subclasses.wait_for_collective(result)
    for view, before, after in copies:
        if not readback.equal(before.reshape(-1).view(torch.uint8), after.reshape(-1).view(torch.uint8)):
            view.copy_(after)
    return result
