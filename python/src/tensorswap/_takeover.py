"""Lets a call take over what an earlier call of this process still holds.

When a notebook's cell is run again, its variable keeps the old object alive until the new one has been made.
"""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from ._bridge import Bridge

_held: WeakKeyDictionary[Bridge, tuple[Hashable, int]] = WeakKeyDictionary()


def note_holder(key: Hashable, bridge: Bridge, handle: int) -> None:
    _held[bridge] = key, handle


def take_over(key: Hashable, why: str) -> None:
    """Returns once the holder has let go. Its calls, also those under way, raise `CLOSED` with that reason."""
    for reference in _held.keyrefs():
        if (bridge := reference()) is not None and (held := _held[bridge])[0] == key:
            bridge.retire(held[1], why)
