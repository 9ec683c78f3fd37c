"""A worker's state as JSON and tensors, and back. Nothing is pickled, so a peer's state can run no code."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch

from .._errors import TensorSwapError
from ._group_holders import Path, by_shared_name, optimized_by, parts_of
from ._group_sharding import local_of, outline_of, shard_text
from ._shards import is_dtensor


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


Holder = Stateful | MutableMapping[Any, Any]
Strides = dict[str, list[int]]
"""How each parameter of a worker's optimizers lies in memory, by its spelled path."""

_SEQUENCES = {"list": list, "tuple": tuple}


@dataclass(frozen=True)
class Shard:
    """A DTensor of a state that came, until it is known on which of this rank's meshes it belongs."""

    local: torch.Tensor
    outline: list[Any]


@dataclass(frozen=True)
class Received:
    states: list[Any]
    """One for each holder."""
    layout: dict[str, str]
    strides: Strides
    site: str
    """The sender's, if it has one."""


def check_holders(holders: Sequence[object]) -> None:
    if not holders:
        raise TensorSwapError("BAD_ARGUMENT", "sync_state needs something to sync, as in sync_state(model, optimizer)")
    for holder in holders:
        if not isinstance(holder, Stateful | MutableMapping):
            raise TensorSwapError(
                "BAD_ARGUMENT", f"sync_state takes dicts and objects with a state_dict, not {type(holder).__name__}"
            )


def spelled(path: Path) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)


def kind_of(tensor: torch.Tensor) -> str:
    kind = f"{tensor.dtype} {list(tensor.shape)}"
    return f"{kind} as {shard_text(tensor)}" if is_dtensor(tensor) else kind


def problem_with(tensor: torch.Tensor) -> str | None:
    """Why a tensor's values cannot be read and written as a whole, if they cannot."""
    if is_dtensor(tensor):
        return "is a DTensor, which this call does not take; pass its to_local() or its full_tensor()"
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialized yet; run its lazy module once first"
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return "is nested, quantized or on the meta device, and a group takes only plain data"
    return None


def problem_in_state(tensor: torch.Tensor) -> str | None:
    """Of a DTensor, a state holds this rank's shard."""
    return problem_with(local_of(tensor) if is_dtensor(tensor) else tensor)


def unsendable(path: Path, problem: str) -> TensorSwapError:
    return TensorSwapError("BAD_ARGUMENT", f"sync_state cannot send {spelled(path)}, which {problem}")


def _outline(value: Any, path: Path, on_leaf: Callable[[Path, Any], Any]) -> Any:
    """The value as JSON, with what `on_leaf` gives in place of each dense tensor and each plain value."""
    if value is None or isinstance(value, bool | int | float | str):
        return on_leaf(path, value)
    if isinstance(value, torch.dtype):
        return {"dtype": on_leaf(path, _name_of(value))}
    if isinstance(value, torch.Tensor) and (problem := problem_in_state(value)):
        raise unsendable(path, problem)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return on_leaf(path, value)
    if isinstance(value, torch.Tensor) and value.is_sparse:
        # A sparse tensor is not coalesced, since that would change the order of later sums.
        parts = [value._indices(), value._values(), list(value.shape), value.is_coalesced()]
        return {"sparse": _outline(parts, path, on_leaf)}
    if isinstance(value, torch.nn.Module):
        return _outline(by_shared_name(value.state_dict()), path, on_leaf)
    if isinstance(value, Stateful):
        return _outline(value.state_dict(), path, on_leaf)
    if isinstance(value, Mapping):
        pairs = [
            [_outline(key, path, _plain_key), _outline(item, (*path, key), on_leaf)] for key, item in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [_outline(item, (*path, at), on_leaf) for at, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    sent = "it sends tensors, dtypes, numbers, strings, None, lists, tuples and dicts"
    raise unsendable(path, f"is a {type(value).__name__}; {sent}")


def _plain_key(path: Path, key: Any) -> Any:
    if isinstance(key, torch.Tensor):
        raise unsendable(path, "has a tensor as a key")
    return key


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def leaves_of(holders: Sequence[Any]) -> dict[Path, Any]:
    """Every tensor and plain value of a state."""
    leaves: dict[Path, Any] = {}
    _outline(list(holders), (), leaves.__setitem__)
    return leaves


def fingerprint_of(leaf: Any) -> str:
    """Two leaves have the same fingerprint only if they are the same, bit for bit."""
    if not isinstance(leaf, torch.Tensor):
        return json.dumps(leaf)
    local = local_of(leaf)
    data = bytearray(local.nbytes)
    if data:
        torch.frombuffer(data, dtype=local.dtype).view(local.shape).copy_(local)
    return f"{kind_of(leaf)} with the hash {hashlib.sha256(data).hexdigest()[:32]}"


def dense_strides(tensor: torch.Tensor) -> list[int]:
    """The strides that a clone of it has."""
    return list(torch.empty_like(tensor, device="meta").stride())


def pack(holders: Sequence[Holder], layout: Mapping[str, str], site: str = "") -> list[torch.Tensor]:
    """The state's tensors, and last its outline, as the bytes of JSON."""
    tensors: list[torch.Tensor] = []

    def listed(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if is_dtensor(leaf):
            return {"shard": [listed(path, local_of(leaf)), outline_of(leaf)]}
        tensors.append(leaf)
        return {"tensor": [len(tensors) - 1, _name_of(leaf.dtype), list(leaf.shape), dense_strides(leaf)]}

    strides = {
        spelled(place): dense_strides(parameter)
        for path, part in parts_of(holders)
        if isinstance(part, torch.optim.Optimizer)
        for place, parameter, _ in optimized_by(part, path)
        if parameter.layout == torch.strided and not problem_with(parameter)
    }
    states = _outline(list(holders), (), listed)
    text = json.dumps({"states": states, "layout": layout, "strides": strides, "site": site})
    return [*tensors, torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)]


def unpack(pieces: Sequence[torch.Tensor]) -> Received:
    """What `pack` was given. No memory is shared with `pieces`."""

    def dtype_named(name: str) -> torch.dtype:
        dtype = vars(torch)[name]
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{name} is no dtype")
        return dtype

    def build(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        [(kind, body)] = node.items()
        if kind == "dtype":
            return dtype_named(body)
        if kind == "tensor":
            index, name, shape, strides = body
            piece, dtype = pieces[index], dtype_named(name)
            values = (piece.view(dtype) if len(piece) else piece.new_empty(0, dtype=dtype)).reshape(shape)
            # `empty_like` keeps only strides that leave no gap and no overlap, whatever the peer has sent.
            like = torch.empty_strided(values.shape, strides, dtype=dtype, device="meta")
            return torch.empty_like(like, device="cpu").copy_(values)
        if kind == "shard":
            return Shard(build(body[0]), body[1])
        if kind == "sparse":
            indices, values, shape, is_coalesced = build(body)
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True, is_coalesced=is_coalesced)
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](build(item) for item in body)
        return {"dict": dict, "counter": Counter}[kind]({build(key): build(item) for key, item in body})

    try:
        whole = json.loads(bytes(pieces[-1].tolist()))
        return Received(list(build(whole["states"])), dict(whole["layout"]), dict(whole["strides"]), str(whole["site"]))
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise TensorSwapError("PROTOCOL_ERROR", f"the state that came is malformed: {error!r}") from error
