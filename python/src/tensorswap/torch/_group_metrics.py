"""What a round cost, and who held it up."""

import logging
import os
from dataclasses import dataclass
from typing import Any, Literal

from .._command import variable
from .._errors import TensorSwapError

_logger = logging.getLogger("tensorswap")


@dataclass(frozen=True)
class Slowest:
    """The member that held a round up most. Every worker is told the same."""

    peer_id: str
    """As in `contributors`, so a site has the id of its rank 0."""
    rank: int
    """Its rank in the group."""
    site_rank: int
    """Which rank of that site was slow. It is 0 for a worker that is no site."""
    cause: Literal["late", "link"]
    """`late` if it made the call after the others, and `link` if its data took longer to travel than theirs."""
    seconds: float
    """By how much."""

    def __str__(self) -> str:
        how = "called late" if self.cause == "late" else "had a slow link"
        return f"rank {self.rank} ({self.peer_id}, site rank {self.site_rank}) {how}, by {self.seconds:.3f} s"


@dataclass(frozen=True)
class RoundMetrics:
    """What a round cost this process. It prints as one line."""

    bytes_sent: int
    """To other workers, with framing and any attempt that was redone, and without the headers of TLS and TCP."""
    bytes_received: int
    """From other workers, counted in the same way."""
    seconds: float
    """From the call to the commit, with the wait for others, and without the copies of the tensors."""
    members: int
    """How many took part. A site counts as one."""
    slowest: Slowest | None
    """None if no member was notably slower than the others."""

    def __str__(self) -> str:
        moved = f"sent {self.bytes_sent:,} bytes and received {self.bytes_received:,}"
        return f"{self.members} members, {moved} in {self.seconds:.3f} s; {self.slowest or 'nobody was slow'}"


def metrics_of(reply: dict[str, Any]) -> RoundMetrics:
    """Reads the child's answer to a round, and logs it."""
    given = reply["metrics"]
    slowest = None
    if slow := given.get("slowest"):
        slowest = Slowest(slow["peerId"], slow["rank"], slow["siteRank"], slow["cause"], slow["delayMs"] / 1000)
    seconds = given["durationMs"] / 1000
    metrics = RoundMetrics(given["bytesSent"], given["bytesReceived"], seconds, given["members"], slowest)
    _logger.debug("round %d: %s", reply["round"], metrics)
    return metrics


def metrics_arguments(address: object) -> dict[str, Any]:
    """The arguments of `group.join` that say where to serve metrics. Each rank of a host takes a port of its own."""
    if address is not None and not isinstance(address, str):
        raise TensorSwapError("BAD_ARGUMENT", f"metrics must be an address like '0.0.0.0:9500', not {address!r}")
    ranks = (os.environ.get(name, "") for name in ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"))
    offset = next((int(rank) for rank in ranks if rank.isdecimal()), 0)
    return {"metrics": address or variable("TENSORSWAP_METRICS") or None, "metricsOffset": offset}
