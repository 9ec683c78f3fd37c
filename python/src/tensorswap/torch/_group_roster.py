"""The members as a worker's program knows them, from which `rank` and `size` come."""

import operator
from typing import Any, SupportsIndex

from .._errors import TensorSwapError


class Roster:
    """It follows only the outcomes that the program has waited for.

    Rounds commit in the background at different moments on different workers, but all of them wait at the same places.
    """

    def __init__(self, ids: list[str], own: str) -> None:
        self.ids = ids
        self.own = own
        self._round = -1

    @property
    def rank(self) -> int:
        # A joiner is listed last, and an earlier stay of the same peer may still be among the members.
        return len(self.ids) - 1 - self.ids[::-1].index(self.own)

    def follow(self, contributors: list[str], round: int, is_sync: bool = False) -> None:
        """Rounds may be waited for in any order, and a sync has the number of the round before it."""
        if is_sync or round > self._round:
            self.ids, self._round = list(contributors), round

    def source(self, src: object) -> dict[str, Any]:
        """The member that has this rank now, as the bridge takes it."""
        rank = operator.index(src) if isinstance(src, SupportsIndex) and not isinstance(src, bool) else -1
        if not 0 <= rank < len(self.ids):
            raise TensorSwapError("BAD_ARGUMENT", f"src must be a rank from 0 to {len(self.ids) - 1}, not {src!r}")
        return {"id": self.ids[rank], "rank": rank}
