"""How the ranks of a torch job agree on a group: through torch's store, which costs no collective."""

import contextlib
import hashlib
import itertools
import os
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from .._errors import TensorSwapError

_POLL_SECONDS = 0.01
_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

_joins = itertools.count()


class Ranks:
    """This process among the others of its job, for one `join`."""

    def __init__(self, timeout: float) -> None:
        if dist.is_available() and dist.is_initialized():
            store, self.rank, self.size = (
                dist.distributed_c10d._get_default_store(),
                dist.get_rank(),
                dist.get_world_size(),
            )
        elif dist.is_available() and all(name in os.environ for name in _VARIABLES):
            store, self.rank, self.size = next(rendezvous("env://", timeout=timedelta(seconds=timeout)))
        else:
            raise TensorSwapError(
                "BAD_ARGUMENT",
                "join needs a ticket, which `tensorswap group` prints, unless it runs under torchrun "
                "or after torch.distributed.init_process_group",
            )
        self._store = store
        self._prefix = f"tensorswap/{next(_joins)}"
        self._left = ""
        self._answered = set[bytes]()
        self._timeout = timeout

    def share_ticket(self, create: Callable[[], str]) -> str:
        """`create` runs on rank 0, which must then call `answer`.

        torchrun keeps its store when it restarts the ranks, and its count of restarts differs between nodes. So each
        rank asks under a key that is new, and cannot be given the ticket of an earlier run.
        """
        if self.rank == 0:
            ticket = create()
        else:
            answer = f"{self._prefix}/answer/{os.urandom(16).hex()}"
            self._store.set(f"{self._prefix}/question/{self.rank}", answer)
            if not self._until(lambda: self._store.check([answer])):
                raise TensorSwapError(
                    "TIMEOUT", f"rank 0 made no group within {self._timeout:g} s; every rank must call join"
                )
            ticket = self._store.get(answer).decode()
        return ticket

    def answer(self, ticket: str) -> None:
        """Rank 0 gives the ticket to each rank that has asked. It repeats this until its own join has ended."""
        for question in (f"{self._prefix}/question/{rank}" for rank in range(1, self.size if self.rank == 0 else 0)):
            if self._store.check([question]) and (answer := self._store.get(question)) not in self._answered:
                self._store.set(answer.decode(), ticket)
                self._answered.add(answer)

    def note_arrival(self, ticket: str) -> None:
        self._left = f"tensorswap/left/{hashlib.sha256(ticket.encode()).hexdigest()}"

    def outstay_others(self) -> None:
        """Rank 0 coordinates, so it stays until the others have heard how their last round ended."""
        # A store that is gone has ended the job, and nobody is left to wait for.
        with contextlib.suppress(dist.DistError):
            self._until(lambda: self.rank > 0 or self._store.add(self._left, 0) >= self.size - 1)

    def note_departure(self) -> None:
        with contextlib.suppress(dist.DistError):
            self._store.add(self._left, 1)

    def _until(self, is_met: Callable[[], bool]) -> bool:
        """Polls, since the store's own waits do not hear Ctrl-C."""
        deadline = time.monotonic() + self._timeout
        while not is_met():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True
