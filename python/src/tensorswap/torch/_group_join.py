"""Joining a group, alone or as one rank of a site."""

import base64
import hashlib
import math
import os
import re
import socket
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from .._bridge import Bridge
from .._connect import connect
from .._errors import TensorSwapError
from .._tickets import ticket_argument
from ._group import Group
from ._group_metrics import metrics_arguments
from ._group_ranks import Ranks
from ._group_site import Site

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


def join(
    ticket: str | None = None,
    timeout: float = 30,
    *,
    site: "ProcessGroup | DeviceMesh | None" = None,
    round_timeout: float = 600,
    metrics: str | None = None,
    **options: Any,
) -> Group:
    """Joins a group as a worker, and returns once the group has its minimum number of workers.

    With `site`, every rank of that process group makes the call, and together they are one worker, as a DDP or FSDP2
    job is. With no ticket, under torchrun, rank 0 makes a group of all the ranks. A worker or the coordinator may be
    silent for `timeout` seconds, and a live but slow worker is awaited for `round_timeout` seconds. With `metrics`, a
    `host:port`, the worker serves `/metrics` for Prometheus on that port plus its `LOCAL_RANK`.

    Example:
        with ts.join(ticket, site=dist.group.WORLD, wait=600) as group:
            group.sync_state(model, optimizer)
    """
    own_site = Site(site)
    # The child is closed only after the other ranks have been told the cause, or they would report its loss instead.
    with ExitStack() as on_failure:
        with own_site.together():
            timeout_ms = _milliseconds("timeout", timeout)
            terms: dict[str, Any] = {"roundTimeoutMs": _milliseconds("round_timeout", round_timeout)}
            terms |= metrics_arguments(metrics)
            given = ticket and ticket_argument(ticket)
            if site is not None:
                own_site.agree({"the call": "join", "the ticket": _ticket_digest(given)})
                # A job that is restarted is a new site, so that the seats of its last run cannot pass for its own.
                own_site.id = own_site.share(f"{socket.gethostname()[:64]}-{os.urandom(4).hex()}")
                terms["site"] = {"id": own_site.id, "shard": own_site.rank, "shards": own_site.size}
            ranks = Ranks(timeout) if ticket is None else None
            bridge = on_failure.enter_context(_connect(own_site, timeout=f"{timeout_ms}ms", **options))
            if ranks is not None:
                given = ticket = _job_ticket(bridge, ranks, own_site)
            joining = bridge.submit("group.join", ticket=given, **terms)
            while not own_site.have_all_finished(joining):
                bridge.warn()
                if ranks is not None and ticket is not None:
                    ranks.answer(ticket)
            joined = bridge.wait(joining)
        group = Group(bridge, joined, own_site, ranks)
        on_failure.pop_all()
    return group


def _milliseconds(name: str, seconds: object) -> int:
    if isinstance(seconds, int | float) and 0 < seconds < math.inf:
        return math.ceil(1000 * seconds)
    raise TensorSwapError("BAD_ARGUMENT", f"{name} must be a number of seconds above 0, not {seconds!r}")


def _ticket_digest(given: object) -> str:
    """It is the same for a ticket's text and its file, however the file is encoded, and gives no secret away."""
    if given is None:
        return "not given"
    data = base64.b64decode(given["fileBytes"]) if isinstance(given, dict) else str(given).encode()
    letters = re.sub(rb"[^a-z0-9]", b"", data.lower())
    return f"one with the hash {hashlib.sha256(letters).hexdigest()[:12]}"


def _connect(site: Site, **options: Any) -> Bridge:
    try:
        # Given a peer option, `connect` starts a child, and a worker needs a peer of its own.
        return connect(**options)
    except TensorSwapError as error:
        if site.is_alone or error.code != "ADDRESS_UNAVAILABLE" or "the port is taken" not in error.message:
            raise
        advice = "each rank of a site is a peer, so the ranks on one host need ports of their own: add LOCAL_RANK"
        raise TensorSwapError(error.code, f"{error.message}; {advice}") from None


def _job_ticket(bridge: Bridge, ranks: Ranks, site: Site) -> str:
    """The ticket of a group whose members are the sites of this job. Each site's first rank fetches it."""
    if ranks.size % site.size:
        problem = f"a job of {ranks.size} ranks cannot be divided into sites of {site.size}"
        raise TensorSwapError("BAD_ARGUMENT", f"{problem}; give join a ticket, which `tensorswap group` prints")
    terms = {"minWorkers": ranks.size // site.size, "onFailure": "throw"}
    is_first = ranks.rank == min(site.global_ranks, default=ranks.rank)
    fetched = ranks.share_ticket(lambda: bridge.call("group.create", **terms)["ticket"]) if is_first else ""
    ticket = max(site.gather(fetched))
    ranks.note_arrival(ticket)
    return ticket
