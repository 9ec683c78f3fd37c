"""Progress bars for long work, in a terminal or a notebook only."""

import fcntl
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

# Work that ends sooner gets no bar.
DELAY_SECONDS = 1.0
REDRAW_SECONDS = 0.2

_current: ContextVar["Bar | None"] = ContextVar("bar", default=None)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def _is_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


def _is_wanted() -> bool:
    if _is_set("TQDM_DISABLE") or _is_set("HF_HUB_DISABLE_PROGRESS_BARS"):
        return False
    # This is what the `disable_progress_bars` of huggingface_hub and `disable_progress_bar` of transformers set.
    if getattr(sys.modules.get("huggingface_hub.utils.tqdm"), "are_progress_bars_disabled", bool)():
        return False
    with suppress(AttributeError, ValueError):
        return _is_notebook() or (sys.stderr.isatty() and os.environ.get("TERM") != "dumb")
    return False


class Bar:
    """Counts bytes, from any thread. It shows nothing until `draw` is called."""

    def __init__(self, description: str, total: int | None = None) -> None:
        self._description = description
        self._done, self._total = 0, total
        self._pid = os.getpid()
        self._started = self._drawn = time.monotonic()
        self._drawing = threading.Lock()
        self._tqdm: Any = None
        self._terminal: int | None = None
        self.is_on = _is_wanted()

    def update(self, count: int) -> None:
        self._done += count

    def set(self, done: int, total: int | None) -> None:
        self._done, self._total = done, total

    def draw(self) -> None:
        """Does nothing unless a redraw is due, so it may be called often."""
        now = time.monotonic()
        if not self.is_on or now - self._drawn < REDRAW_SECONDS or self._pid != os.getpid():
            return
        self._drawn = now
        with self._drawing:
            try:
                if self.is_on and (self._tqdm is not None or self._start(now)):
                    self._redraw()
            except (ImportError, OSError, ValueError):
                # The work goes on without tqdm, and after the terminal has gone.
                self.is_on = False

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        with self._drawing:
            self.is_on = False
            with suppress(OSError, ValueError):
                if self._tqdm is not None:
                    self._tqdm.close()
            if self._terminal is not None:
                # A forked process may have a copy of the descriptor, which would keep the lock.
                with suppress(OSError):
                    fcntl.flock(self._terminal, fcntl.LOCK_UN)
                os.close(self._terminal)
            self._tqdm = self._terminal = None

    def _start(self, now: float) -> bool:
        # A rank that only waits for another's download has no numbers, and lets that one take the terminal first.
        delay = DELAY_SECONDS if self._total is not None else 2 * DELAY_SECONDS
        is_finished = self._total is not None and self._done >= self._total
        if now - self._started < delay or is_finished or not self._take_terminal():
            return False
        from tqdm.auto import tqdm

        units = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
        layout = {"desc": self._description, "leave": False, "dynamic_ncols": True, "bar_format": self._format}
        self._tqdm = tqdm(total=self._total, initial=self._done, miniters=0, mininterval=0, **units, **layout)
        return True

    @property
    def _format(self) -> str | None:
        return None if self._total is not None or self._done else "{desc}: {elapsed}"

    def _redraw(self) -> None:
        bar, done, total = self._tqdm, self._done, self._total
        bar.bar_format = self._format
        if total != bar.total or done < bar.n:
            # Another stage of the work has begun, and what it found done says nothing of its rate.
            bar.total, bar.initial = total, 0
            bar.reset(total)
            bar.initial = bar.n = bar.last_print_n = done
        bar.update(done - bar.n)

    def _take_terminal(self) -> bool:
        """Ranks share a terminal however they were started, so the one that holds its lock draws."""
        try:
            if self._terminal is None:
                self._terminal = os.open(os.ttyname(sys.stderr.fileno()), os.O_WRONLY | os.O_NOCTTY)
            fcntl.flock(self._terminal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except (OSError, ValueError, AttributeError):
            return os.environ.get("LOCAL_RANK", "0") == "0"
        return True


def current_bar() -> Bar | None:
    """The bar that is told of the progress of this thread's calls to the bridge."""
    return _current.get()


@contextmanager
def reporting_to(bar: Bar | None) -> Iterator[None]:
    token = _current.set(bar)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def progress(description: str, total: int | None = None, *, may_idle: bool = False) -> Iterator[Bar]:
    """A bar that a thread keeps drawing while the block runs.

    With no numbers it shows the time that has passed, or with `may_idle` nothing.
    """
    bar, ended = Bar(description, total), threading.Event()

    def keep_drawing() -> None:
        while bar.is_on and not ended.wait(REDRAW_SECONDS):
            if not may_idle or bar._total is not None:
                bar.draw()

    if bar.is_on:
        threading.Thread(target=keep_drawing, name="tensorswap progress", daemon=True).start()
    try:
        with reporting_to(bar):
            yield bar
    finally:
        ended.set()
        bar.close()
