"""Notices workers whose parameters have drifted apart, with no message of its own.

Each `sync_state` hashes a sample of the parameters, and a round that averages their gradients carries those hashes in
its description. The sample is taken at the sync because that is where workers must be equal. Within a step they may
rightly differ, as when each perturbs its own weights for a second backward pass.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ._group_holders import parameters_of
from ._group_sharding import local_of
from ._group_state import Holder

_SAMPLE_ELEMENTS = 2048
# The strides after 1 are primes, so that every offset is sampled in turn even if a step takes several rounds.
_STRIDES = (1, 7, 31, 127, 509, 1021)


def _sample_of(parameter: torch.Tensor, rounds: int) -> torch.Tensor:
    """Evenly spaced elements, in an order that does not depend on the device or the memory layout."""
    count = parameter.numel()
    stride = next((each for each in _STRIDES if count <= each * _SAMPLE_ELEMENTS), _STRIDES[-1])
    if parameter.is_contiguous():
        return parameter.view(-1)[rounds % stride :: stride]
    return parameter.take(torch.arange(rounds % stride, count, stride, device=parameter.device))


def _hashes_of(parameters: Sequence[torch.Tensor], rounds: int) -> Iterator[tuple[torch.Tensor, bytes]]:
    """Hashes a sample of each parameter. They must be on one device, so that one copy brings all the samples."""
    samples = [_sample_of(local_of(parameter), rounds).contiguous() for parameter in parameters]
    data = bytearray(sum(sample.nbytes for sample in samples))
    torch.frombuffer(data, dtype=torch.uint8).copy_(torch.cat([sample.view(torch.uint8) for sample in samples]))
    rest = memoryview(data)
    for parameter, sample in zip(parameters, samples, strict=True):
        yield parameter, hashlib.sha256(rest[: sample.nbytes]).digest()
        rest = rest[sample.nbytes :]


class Fingerprints:
    """Hashes of sampled parameters. They change only with committed rounds and syncs, so all workers sample alike."""

    def __init__(self) -> None:
        self._hashes = WeakIdKeyDictionary()
        self._averaged = WeakIdKeyDictionary()

    def sample(self, holders: Sequence[Holder], rounds: int, is_fresh: bool) -> None:
        """Frozen parameters cost nothing, except after a sync that compared states or let joiners in (`is_fresh`).

        A joiner cannot know which parameters the others have averaged, so after a join all workers sample every one.
        """
        if is_fresh:
            self._averaged.clear()
        by_device = defaultdict[torch.device, list[torch.Tensor]](list)
        for parameter in parameters_of(holders) if is_fresh or self._averaged else ():
            if is_fresh or parameter in self._averaged:
                by_device[parameter.device].append(parameter)
        self._hashes.clear()
        for parameters in by_device.values():
            for parameter, hashed in _hashes_of(parameters, rounds):
                self._hashes[parameter] = hashed

    def of(self, parameters: Iterable[torch.Tensor]) -> str:
        """The hashes are sorted, since two workers' DDPs may list the same parameters in different orders."""
        hashes = sorted(self._hashes.get(parameter, b"") for parameter in parameters)
        return hashlib.sha256(b"".join(hashes)).hexdigest()[:32]

    def note_averaged(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            self._averaged[parameter] = True
