"""A round's metrics, as the ranks of two sites see them."""

import logging
import os
import socket
import time
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from logging.handlers import BufferingHandler

import torch
import torch.distributed as dist
from group_support import failure
from site_support import Sites, join, results_of

LATE_SECONDS = 0.6


def free_ports(count):
    """The first of so many in a row. They lie below those that the system hands out."""
    for first in range(20_000 + os.getpid() % 10_000, 32_000, count):
        with suppress(OSError), ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise AssertionError("no ports are free")


def scrape(port):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET", "/metrics")
    lines = connection.getresponse().read().decode().splitlines()
    connection.close()
    return {line.split()[0].removeprefix("tensorswap_"): float(line.split()[1]) for line in lines if line[:1] == "t"}


def work(ticket, port, late_rank):
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    log = BufferingHandler(100)
    logging.getLogger("tensorswap").addHandler(log)
    logging.getLogger("tensorswap").setLevel(logging.DEBUG)
    with join(ticket, metrics=f"127.0.0.1:{port}") as group:
        assert group.last_round is None
        group.barrier()
        before = scrape(port + dist.get_rank())
        group.all_gather(torch.ones(1000))
        assert 4000 < group.last_round.metrics.bytes_received < 6000
        time.sleep(LATE_SECONDS * (dist.get_rank() == late_rank))
        result = group.all_reduce(torch.ones(100_000))
        assert log.buffer[-1].getMessage() == f"round 3: {result.metrics}"
        failure(group.all_gather, "no tensor" if dist.get_rank() == late_rank else torch.ones(1))
        group.barrier()
        grown = {name: value - before[name] for name, value in scrape(port + dist.get_rank()).items()}
        return group.rank, result, grown


def test_names_the_late_rank_of_a_site_and_serves_each_rank_on_a_port_of_its_own():
    port = free_ports(4)
    with Sites() as sites:
        ticket = sites.group("--min-workers", 2)
        prompt, slow = results_of(
            sites.site(ranks=2).run(work, ticket, port, None), sites.site(ranks=2).run(work, ticket, port + 2, 1)
        )
    slow_rank = slow[0][0]
    for (_, result, grown), who in zip([*prompt, *slow], ["other", "other", "site", "self"], strict=True):
        metrics, slowest = result.metrics, result.metrics.slowest
        assert (slowest.peer_id, slowest.rank) == (result.contributors[slow_rank], slow_rank)
        assert (slowest.site_rank, slowest.cause, metrics.members) == (1, "late", 2)
        assert LATE_SECONDS / 2 < slowest.seconds < 2 * LATE_SECONDS
        assert 400_000 < metrics.bytes_sent < 410_000
        assert grown["rounds_total"] == 3
        assert grown['round_failures_total{code="BAD_ARGUMENT"}'] == 1
        assert grown[f'round_delay_seconds_total{{who="{who}",cause="late"}}'] > LATE_SECONDS / 2
