"""A worker's state as JSON and tensors, and back. Nothing is pickled, so a peer's state can run no code."""

import json
from collections import Counter, OrderedDict
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, Protocol, runtime_checkable

import torch

from .._errors import TensorSwapError


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


Holder = Stateful | MutableMapping[Any, Any]

_SEQUENCES = {"list": list, "tuple": tuple}


def check_holders(holders: Sequence[object]) -> None:
    if not holders:
        raise TensorSwapError("BAD_ARGUMENT", "sync_state needs something to sync, as in sync_state(model, optimizer)")
    for holder in holders:
        if not isinstance(holder, Stateful | MutableMapping):
            raise TensorSwapError(
                "BAD_ARGUMENT", f"sync_state takes dicts and objects with a state_dict, not {type(holder).__name__}"
            )


def pack(holders: Sequence[Holder]) -> list[torch.Tensor]:
    """The state's tensors, and last its outline, as the bytes of JSON."""
    tensors: list[torch.Tensor] = []

    def outline(value: Any, path: str) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized:
            tensors.append(value)
            return {"tensor": [len(tensors) - 1, str(value.dtype).removeprefix("torch."), list(value.shape)]}
        if isinstance(value, Stateful):
            return outline(value.state_dict(), path)
        if isinstance(value, Mapping):
            pairs = [[outline(key, path), outline(item, f"{path}[{key!r}]")] for key, item in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        if isinstance(value, list | tuple):
            items = [outline(item, f"{path}[{at}]") for at, item in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        raise TensorSwapError(
            "BAD_ARGUMENT",
            f"sync_state cannot send {path}, which is a {type(value).__name__}; "
            "it sends dense tensors, numbers, strings, None, lists, tuples and dicts",
        )

    text = json.dumps(outline(list(holders), "state"))
    return [*tensors, torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)]


def unpack(pieces: Sequence[torch.Tensor]) -> list[Any]:
    """One state for each holder, from the bytes of what `pack` gave. They share no memory with `pieces`."""

    def build(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        [(kind, body)] = node.items()
        if kind == "tensor":
            index, name, shape = body
            dtype = vars(torch)[name]
            if not isinstance(dtype, torch.dtype):
                raise ValueError(f"{name} is no dtype")
            piece = pieces[index]
            return (piece.view(dtype) if len(piece) else torch.empty(0, dtype=dtype)).reshape(shape).clone()
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](build(item) for item in body)
        return {"dict": dict, "counter": Counter}[kind]({build(key): build(item) for key, item in body})

    try:
        return list(build(json.loads(bytes(pieces[-1].tolist()))))
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise TensorSwapError("PROTOCOL_ERROR", f"the state that came is malformed: {error!r}") from error


def restore(holders: Sequence[Holder], states: Sequence[Any]) -> None:
    try:
        if len(holders) != len(states):
            raise ValueError(f"the others pass {len(states)} things to sync_state, and it passes {len(holders)}")
        for at, (holder, state) in enumerate(zip(holders, states, strict=True)):
            _restored(holder, state, f"state[{at}]")
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise TensorSwapError("SHAPE_MISMATCH", f"the state that came does not fit this worker: {error}") from error


def _restored(own: Any, came: Any, path: str) -> Any:
    """Fills `own` in place where it can, since the caller may refer to it elsewhere."""
    if isinstance(own, torch.nn.Module):
        # Without their versions, some layers would take the state for an old checkpoint.
        came = OrderedDict(came)
        came._metadata = getattr(own.state_dict(), "_metadata", None)
    if isinstance(own, Stateful):
        own.load_state_dict(came)
    elif isinstance(own, torch.Tensor) and isinstance(came, torch.Tensor):
        if (own.dtype, own.shape) != (came.dtype, came.shape):
            raise ValueError(f"{path} is {came.dtype} {list(came.shape)}, and here {own.dtype} {list(own.shape)}")
        own.detach().copy_(came)
    elif isinstance(own, MutableMapping) and isinstance(came, dict):
        for key in [key for key in own if key not in came]:
            del own[key]
        for key, item in came.items():
            own[key] = _restored(own.get(key), item, f"{path}[{key!r}]")
    elif isinstance(own, list | tuple) and isinstance(came, list | tuple) and len(own) == len(came):
        return type(came)(_restored(own[at], item, f"{path}[{at}]") for at, item in enumerate(came))
    else:
        return came
    return own
