"""The ranks of one torch job that are together one member of a group, and the collectives among them."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._errors import TensorSwapError
from ._group_staging import lay_out
from ._lockstep import MEETING_SECONDS, Lockstep

T = TypeVar("T")


def _process_group_of(site: Any) -> "dist.ProcessGroup | None":
    if site is None or (dist.is_available() and isinstance(site, dist.ProcessGroup)):
        return site
    if not hasattr(site, "get_coordinate"):
        # `new_group` gives a number to the ranks that it leaves out.
        problem = "this rank is not in the one given" if isinstance(site, int) else f"not {type(site).__name__}"
        raise TensorSwapError("BAD_ARGUMENT", f"site must be a process group, such as dist.group.WORLD, and {problem}")
    if site.get_coordinate() is None:
        raise TensorSwapError("BAD_ARGUMENT", "this rank is not in the device mesh that was given as site")
    if site.ndim > 1:
        advice = "give the process group of all its ranks, such as site=dist.group.WORLD"
        raise TensorSwapError("BAD_ARGUMENT", f"site is a device mesh of {site.ndim} dimensions; {advice}")
    return site.get_group()  # type: ignore[no-any-return]


class _Packed:
    """One buffer with room for a list of tensors for each rank."""

    def __init__(self, lists: Sequence[Sequence[torch.Tensor]], device: torch.device) -> None:
        tensors = [tensor for each in lists for tensor in each]
        self.sizes = [lay_out(tensor.nbytes for tensor in each)[1] for each in lists]
        spans, size = lay_out(tensor.nbytes for tensor in tensors)
        self.buffer = torch.empty(size, dtype=torch.uint8, device=device)
        self.places = [
            (tensor, self.buffer.narrow(0, span["offset"], span["length"]).view(tensor.dtype).view(tensor.shape))
            for tensor, span in zip(tensors, spans, strict=True)
        ]


class Site(Lockstep):
    """A worker that was given no `site` is a site of one, whose collectives cost nothing.

    Every rank must make the same calls in the same order, so they belong on the thread that trains.
    """

    def __init__(self, given: object = None) -> None:
        super().__init__(_process_group_of(given))
        self.is_given = given is not None
        self.size = max(len(self.global_ranks), 1)
        self.id = ""

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error on one rank is raised on all: by their next collective in the block, or else at its end."""
        self._expects_meeting = not self.is_alone
        with self:
            yield
            self.agree({})

    def gather(self, value: T, facts: Mapping[str, str] | None = None) -> list[T]:
        """Every rank's value. It fails on all of them unless they give the same `facts`."""
        values = [value] * self.size
        if not self.is_alone:
            with self._exchanging():
                self._meet(facts or {})
                dist.all_gather_object(values, value, self._group)
        return values

    # Inference mode may write to any tensor, even a parameter or one that was made in inference mode.
    @torch.inference_mode()
    def exchange(self, sent: Sequence[Sequence[torch.Tensor]], into: Sequence[Sequence[torch.Tensor]]) -> None:
        """Sends each rank its list of `sent`, and fills each list of `into` with what that rank has sent here."""
        if self.is_alone:
            for target, source in zip(into[0], sent[0], strict=True):
                target.copy_(source)
            return
        kinds = {tensor.device.type for each in (*sent, *into) for tensor in each} - {"cpu"}
        device = self.device_for(min(kinds, default="cpu"))
        outgoing, incoming = _Packed(sent, device), _Packed(into, device)
        for tensor, place in outgoing.places:
            place.copy_(tensor)
        with self._exchanging():
            # The kind of device chooses the backend, so ranks that differ in it would wait for each other.
            self._meet({"the device of the tensors": device.type})
            dist.all_to_all_single(incoming.buffer, outgoing.buffer, incoming.sizes, outgoing.sizes, self._group)
        for tensor, place in incoming.places:
            tensor.copy_(place)

    def have_all_finished(self, future: Future[Any]) -> bool:
        """Waits a moment for each rank's future, and raises its error. Asked in a loop, it outlasts any timeout."""
        is_done = bool(wait([future], MEETING_SECONDS).done)
        if is_done:
            future.result()
        return all(self.gather(is_done))
