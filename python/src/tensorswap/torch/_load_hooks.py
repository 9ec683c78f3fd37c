"""Two steps of transformers' loading for which it has no option. Loads that are not ours run as usual."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from transformers import core_model_loading, modeling_utils

OnDeviceMap = Callable[[dict[str, Any]], None]

_on_device_map: ContextVar[OnDeviceMap | None] = ContextVar("on_device_map", default=None)
_lock = threading.Lock()
_loads = 0
_own: dict[str, Any] = {}


def _device_map(*args: Any, **kwargs: Any) -> Any:
    device_map = _own["device_map"](*args, **kwargs)
    if (tell := _on_device_map.get()) is not None:
        tell(device_map)
    return device_map


def _tqdm(*args: Any, **kwargs: Any) -> Any:
    return _own["tqdm"](*args, **(kwargs if _on_device_map.get() is None else kwargs | {"disable": True}))


@contextmanager
def hooked_load(on_device_map: OnDeviceMap) -> Iterator[None]:
    """Tells of the device map before any weight is read, and hides transformers' bar, which it draws even in a log."""
    global _loads
    with _lock:
        if (_loads := _loads + 1) == 1:
            _own.update(device_map=modeling_utils._get_device_map, tqdm=getattr(core_model_loading, "tqdm", None))
            modeling_utils._get_device_map, core_model_loading.tqdm = _device_map, _tqdm
    token = _on_device_map.set(on_device_map)
    try:
        yield
    finally:
        _on_device_map.reset(token)
        with _lock:
            if (_loads := _loads - 1) == 0:
                modeling_utils._get_device_map, core_model_loading.tqdm = _own["device_map"], _own["tqdm"]
