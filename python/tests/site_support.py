"""Sites for tests: torch jobs whose ranks are real processes, each job with a Gloo group of its own.

Ranks are forked from one process that has imported torch, so one costs milliseconds. A site outlives a call, and can
serve many.

    def train(ticket):                  # at the top level of a module
        with join(ticket) as group:
            report("joined")
            return group.size

    with Sites() as sites:
        ticket = sites.group("--min-workers", 2)
        first, second = (sites.site(ranks=2).run(train, ticket) for _ in range(2))
        assert results_of(first, second) == [[2, 2], [2, 2]]
"""

import faulthandler
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from group_support import LOOPBACK, ROOT, Processes
from peers import children

import tensorswap.torch as ts

WAIT_SECONDS = 120

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["site_preload"])
_IMPORT_PATH = os.pathsep.join([str(ROOT / "python/src"), str(Path(__file__).parent)])
# It is notified whenever any rank reports, returns, raises or ends.
_news = threading.Condition()

# These belong to a rank's own process.
_events = _messages = None
_sending = threading.Lock()


def join(ticket, **options):
    """In a rank: joins on loopback, as a site if the job has a process group."""
    site = {"site": dist.group.WORLD} if dist.is_initialized() else {}
    return ts.join(ticket, **{"round_timeout": WAIT_SECONDS, **LOOPBACK, **site, **options})


def report(value):
    """In a rank: adds to the test's `rank.reports`. The value arrives even if the rank is killed right afterwards."""
    _send("report", value)


def hear(seconds=WAIT_SECONDS):
    """In a rank: the next value from `site.tell`, or None if there is none in time."""
    return pickle.loads(_messages.recv_bytes()) if _messages.poll(seconds) else None


def _send(kind, value):
    # The connection's own pickler would pass tensors as shared memory, which dies with the rank.
    data = pickle.dumps((kind, value))
    with _sending:
        _events.send_bytes(data)


def _serve(calls, messages, events, env, log, store, rank, size):
    global _events, _messages
    _events, _messages = events, messages
    os.environ.clear()
    os.environ.update(env, GLOO_SOCKET_IFNAME="lo")
    with open(log, "ab") as file:
        for output in (1, 2):
            os.dup2(file.fileno(), output)
    sys.stdout.reconfigure(line_buffering=True)
    # With more ranks than cores, Gloo's thread would preempt the one whose lock it then spins on.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    threading.Thread(target=_end_with_test, daemon=True).start()
    if store is not None:
        dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=WAIT_SECONDS), size, rank)
    while True:
        call = calls.recv_bytes()
        try:
            function, args, options = pickle.loads(call)
            _send("returned", function(*args, **options))
        except BaseException:
            _send("raised", traceback.format_exc())


def _end_with_test():
    multiprocessing.parent_process().join()
    os._exit(1)


def _children_of(pid):
    try:
        return children(pid)
    except (FileNotFoundError, ProcessLookupError):
        return []


def _signal(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


class Rank:
    """`state` is idle, running, returned, raised or dead. `value` is the call's result, or its traceback."""

    def __init__(self, name, folder, store, rank, size):
        self.name, self.reports, self.state, self.value = name, [], "idle", None
        self._log = folder / f"{name}.log"
        self._log.touch()
        (calls, self._calls), (messages, self._messages), (self._events, events) = (
            _context.Pipe(duplex=False) for _ in range(3)
        )
        args = (calls, messages, events, dict(os.environ), self._log, store, rank, size)
        self._process = _context.Process(target=_serve, args=args)
        # The first start makes the process that the ranks are forked from.
        with mock.patch.dict(os.environ, PYTHONPATH=_IMPORT_PATH, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"):
            self._process.start()
        self.pid = self._process.pid
        for theirs in (calls, messages, events):
            theirs.close()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def run(self, function, *args, **options):
        with _news:
            assert self.state not in ("running", "dead"), f"{self.name} is {self.state}"
            self.reports, self.state, self.value = [], "running", None
        self._calls.send_bytes(pickle.dumps((function, args, options)))

    def tell(self, value):
        with suppress(BrokenPipeError):
            self._messages.send_bytes(pickle.dumps(value))

    def pids(self):
        """Its own process id, and then those of its Node children."""
        return [] if self.state == "dead" else [self.pid, *_children_of(self.pid)]

    def kill(self):
        """Sends SIGKILL to the rank and its Node children, and waits until all its reports are in."""
        _signal(self.pids(), signal.SIGKILL)
        self._reader.join(WAIT_SECONDS)
        assert self.state == "dead", f"{self.name} has outlived SIGKILL"

    def kill_node(self):
        _signal(self.pids()[1:], signal.SIGKILL)

    def output(self):
        return self._log.read_text(errors="replace")

    def describe(self):
        trace = self.value if self.state == "raised" else ""
        last = "".join(f"  reported {value!r:.300}\n" for value in self.reports[-3:])
        return f"--- {self.name}: {self.state}\n{last}{trace}{self.output()[-6000:]}"

    def _read(self):
        with suppress(EOFError, OSError), self._events:
            while True:
                kind, value = pickle.loads(self._events.recv_bytes())
                with _news:
                    if kind == "report":
                        self.reports.append(value)
                    else:
                        self.state, self.value = kind, value
                    _news.notify_all()
        with _news:
            self.state = "dead"
            _news.notify_all()

    def _close(self):
        self.kill()
        self._calls.close()
        self._messages.close()
        self._process.join(WAIT_SECONDS)
        self._process.close()


class Site:
    def __init__(self, ranks):
        self.ranks = ranks

    def run(self, function, *args, **options):
        """Starts a call on every rank, and returns at once."""
        for rank in self.ranks:
            rank.run(function, *args, **options)
        return self

    def results(self, seconds=WAIT_SECONDS):
        """What each rank returned."""
        return results_of(self, seconds=seconds)[0]

    def tell(self, value):
        for rank in self.ranks:
            rank.tell(value)

    def wait_for(self, value, seconds=WAIT_SECONDS):
        """Waits until every rank has reported the value."""
        wait_until(lambda: all(value in rank.reports for rank in self.ranks), [self], seconds)

    def kill(self):
        _signal([pid for rank in self.ranks for pid in rank.pids()], signal.SIGKILL)
        for rank in self.ranks:
            rank.kill()


class Sites(Processes):
    """Kills what it has started. `group(*flags)` gives a new group's ticket."""

    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="sites-")))
        self._numbers = itertools.count()

    def site(self, ranks=None, name="site"):
        """A job of that many ranks, or else a lone process that has no process group."""
        name = f"{name}{next(self._numbers)}"
        store = ranks and self.folder / f"{name}.store"
        site = Site([])
        for rank in range(ranks or 1):
            site.ranks.append(Rank(f"{name}.{rank}", self.folder, store, rank, ranks))
            self.callback(site.ranks[-1]._close)
        return site


def wait_until(look, sites, seconds=WAIT_SECONDS, may_fail=()):
    """Waits until `look()` is true, and returns its value. It is tried whenever any rank has news.

    It fails with every rank's traceback or stacks if time runs out, or as soon as a rank of `sites` raises or dies.
    The sites in `may_fail` are only described.
    """
    ranks = [rank for site in sites for rank in site.ranks]
    deadline = time.monotonic() + seconds
    with _news:
        while not (value := look()):
            failed = [rank.name for rank in ranks if rank.state in ("raised", "dead")]
            if failed or time.monotonic() >= deadline:
                break
            _news.wait(deadline - time.monotonic())
        else:
            return value
    cause = f"{', '.join(failed)} failed" if failed else f"the wait ran out after {seconds} s"
    ranks += [rank for site in may_fail for rank in site.ranks]
    _signal([rank.pid for rank in ranks if rank.state == "running"], signal.SIGUSR1)
    # Nothing tells when the stacks have been written.
    time.sleep(0.5)
    ranks.sort(key=lambda rank: rank.name not in failed)
    raise AssertionError("\n".join([cause, *(rank.describe() for rank in ranks)]))


def results_of(*sites, seconds=WAIT_SECONDS):
    """For each site, what each of its ranks returned."""
    wait_until(lambda: all(rank.state == "returned" for site in sites for rank in site.ranks), sites, seconds)
    return [[rank.value for rank in site.ranks] for site in sites]
