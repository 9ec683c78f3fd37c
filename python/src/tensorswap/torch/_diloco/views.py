"""Reads and writes this rank's part of each of a model's parameters and buffers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from ..._errors import TensorSwapError
from .._group_holders import by_shared_name
from .._group_replicas import complete, part_of
from .._group_sharding import check_meshes, local_of, reshard, sharding_of
from .._group_site import Site
from .hooks import nested_in
from .masters import Masters, masters_in, put_in, take_out

# Replicas exchange about this much at a time, which bounds the memory that the exchange takes on a device.
_EXCHANGE_BYTES = 64 << 20


@dataclass(frozen=True)
class View:
    name: str
    find: Callable[[], torch.Tensor]
    """A module may put a new tensor in a buffer's place, so it is looked up each time."""
    is_buffer: bool
    is_in_model: bool
    replicas: tuple[int, ...]
    rank: int
    shape: torch.Size
    own_dtype: torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        """That of its parts. A complex number is two real ones."""
        return self.own_dtype.to_real() if self.own_dtype.is_complex else self.own_dtype

    @property
    def nbytes(self) -> int:
        """Of the whole tensor, so that it is the same on all ranks."""
        return self.shape.numel() * self.own_dtype.itemsize

    @property
    def is_trained(self) -> bool:
        # An optimizer's own copy of a parameter is given its gradients by hand.
        return not self.is_buffer and (self.find().requires_grad or not self.is_in_model)

    def local(self) -> torch.Tensor:
        tensor = self.find()
        if tensor is None or (tensor.shape, tensor.dtype) != (self.shape, self.own_dtype):
            advice = "register a buffer that does so with persistent=False"
            raise TensorSwapError("BAD_ARGUMENT", f"{self.name} changed its shape or dtype inside DiLoCo; {advice}")
        local = local_of(tensor)
        return torch.view_as_real(local) if local.is_complex() else local

    def part(self) -> torch.Tensor:
        return part_of(self.local().reshape(-1), self.replicas, self.rank)


def _itself(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _saved_buffers(model: torch.nn.Module) -> Iterator[tuple[str, Callable[[], torch.Tensor]]]:
    """A buffer that a checkpoint leaves out is a cache, whose size may differ between sites."""
    for name, _ in model.named_buffers():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        if leaf not in module._non_persistent_buffers_set:
            yield name, partial(getattr, module, leaf)


def _wait_for(devices: Iterable[torch.device]) -> None:
    for device in set(devices):
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()


def are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """One pass over each, with no temporary of its size, and one wait for each device."""
    bounds: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            bounds.setdefault(tensor.device, []).extend(torch.aminmax(tensor))
    return all(bool(torch.stack(each).isfinite().all()) for each in bounds.values())


class Views(dict[str, View]):
    """By name, in the model's order. A tied tensor is listed once. Only `write` is a collective."""

    def __init__(self, site: Site, model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._site = site
        self._model = model
        self._optimizers = [inner for each in optimizers for inner in nested_in(each)]
        reshard(model)
        parameters = dict(model.named_parameters())
        self._known = {id(each) for each in parameters.values()}
        self.outside_model = dict(self.unknown_to(optimizers))
        self._known |= {id(each) for each in self.outside_model.values()}
        finders = {name: partial(_itself, each) for name, each in parameters.items()}
        named = by_shared_name({**finders, **dict(_saved_buffers(model))})
        for at, (name, find) in enumerate(named.items()):
            self._add(name, find, is_buffer=at >= len(parameters), is_in_model=True)
        for name, tensor in self.outside_model.items():
            self._add(name, partial(_itself, tensor), is_buffer=False, is_in_model=False)
        check_meshes(site, {name: view.find() for name, view in self.items()})

    def _add(self, name: str, find: Callable[[], torch.Tensor], is_buffer: bool, is_in_model: bool) -> None:
        tensor = find()
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided:
            problem = "is sparse, on the meta device, or in a lazy module that has not run yet"
            raise TensorSwapError("BAD_ARGUMENT", f"DiLoCo needs dense values, and {name} {problem}")
        replicas = sharding_of(self._site, name, tensor).replicas
        self[name] = View(name, find, is_buffer, is_in_model, replicas, self._site.rank, tensor.shape, tensor.dtype)

    def unknown_to(self, optimizers: Sequence[torch.optim.Optimizer]) -> Iterator[tuple[str, torch.Tensor]]:
        """What the optimizers train beside the tensors that are listed, such as a loss's temperature."""
        for number, optimizer in enumerate(optimizers):
            for index, group in enumerate(optimizer.param_groups):
                for at, parameter in enumerate(group["params"]):
                    if id(parameter) not in self._known:
                        yield f"parameter {at} of group {index} of optimizer {number}", parameter

    def kinds(self) -> dict[str, str]:
        """What must be alike wherever a state is loaded."""
        return {
            name: f"{view.own_dtype} {list(view.shape)} ({sharding_of(self._site, name, view.find()).text})"
            for name, view in self.items()
        }

    def host_tensor(self, name: str, length: int, dtype: torch.dtype) -> torch.Tensor:
        """It is pinned if its values come from a GPU or go to one. torch reuses pinned memory."""
        return torch.empty(length, dtype=dtype, device="cpu", pin_memory=self[name].find().is_cuda)

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """A copy of each part on the CPU."""
        parts = {name: self[name].part() for name in names}
        copies = {
            name: self.host_tensor(name, len(part), part.dtype).copy_(part, non_blocking=part.is_cuda)
            for name, part in parts.items()
        }
        _wait_for(part.device for part in parts.values())
        return copies

    def write(self, values: Mapping[str, torch.Tensor], is_added: Callable[[View], bool] = lambda _: False) -> None:
        """Sets each part, or adds to it, and then gives it to the other replicas."""
        reshard(self._model)
        masters = masters_in(self._optimizers)
        batch: list[View] = []
        size = 0
        for view in (view for name, view in self.items() if name in values):
            batch.append(view)
            if (size := size + view.nbytes) >= _EXCHANGE_BYTES:
                self._write(batch, values, is_added, masters)
                batch, size = [], 0
        self._write(batch, values, is_added, masters)
        _wait_for(self[name].find().device for name in values)
        # A merge may come inside an autocast block, which keeps its casts of the weights.
        torch.clear_autocast_cache()

    def _write(
        self, views: list[View], values: Mapping[str, torch.Tensor], is_added: Callable[[View], bool], masters: Masters
    ) -> None:
        wholes = [view.local() for view in views]
        followers = [masters.get(id(view.find()), []) for view in views]
        # Inference mode may write to any tensor, even a buffer that was made in inference mode.
        with torch.inference_mode():
            for whole, own in zip(wholes, followers, strict=True):
                take_out(own, whole)
            flats = [whole.reshape(-1) if whole.is_contiguous() else whole.contiguous().view(-1) for whole in wholes]
            for view, flat in zip(views, flats, strict=True):
                part, given = part_of(flat, view.replicas, view.rank), values[view.name]
                if is_added(view):
                    part.add_(given.to(part.device, non_blocking=part.is_cuda))
                elif part.is_cuda:
                    part.copy_(self.host_tensor(view.name, len(part), part.dtype).copy_(given), non_blocking=True)
                else:
                    part.copy_(given)
            complete(self._site, flats, [view.replicas for view in views])
            for whole, flat, own in zip(wholes, flats, followers, strict=True):
                # An expanded buffer is a constant, and cannot be written.
                if not whole.is_contiguous() and 0 not in whole.stride():
                    whole.copy_(flat.view(whole.shape))
                put_in(own, whole)
