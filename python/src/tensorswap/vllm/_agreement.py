"""Has all the ranks of an engine open the same version, although each host may have looked the name up for itself."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed import get_world_group

from .._errors import TensorSwapError
from ._sources import SharedModel, Source


def _from_every_rank(own: object) -> list[Any]:
    world = get_world_group()
    if world.world_size == 1:
        return [own]
    gathered: list[Any] = [None] * world.world_size
    torch.distributed.all_gather_object(gathered, own, group=world.cpu_group)
    return gathered


def _open_together(open_own: Callable[[], SharedModel | None]) -> tuple[SharedModel | None, list[tuple[str, str]]]:
    """Gives this rank's model, and the version and identity of each that a rank has opened."""
    try:
        model = open_own()
    except Exception as error:
        # The others would otherwise wait for this rank.
        _from_every_rank(error if isinstance(error, TensorSwapError) else TensorSwapError("INTERNAL", repr(error)))
        raise
    try:
        answers = _from_every_rank(model and (model.source.version, model.identity))
        for rank, answer in enumerate(answers):
            if isinstance(answer, TensorSwapError):
                raise TensorSwapError(answer.code, f"on rank {rank}, {answer.message}", answer.retryable)
    except BaseException:
        if model is not None:
            model.close()
        raise
    return model, [answer for answer in answers if answer is not None]


def open_agreed(find: Callable[[], Source | str], open_source: Callable[[Source], SharedModel]) -> SharedModel | None:
    """Every rank must call it. It gives None to one that has the weights in a folder.

    No rank returns before all have the model open, so a quick one cannot end the download that a slow one needs.
    """
    model, opened = _open_together(lambda: None if isinstance(source := find(), str) else open_source(source))
    if len(set(opened)) <= 1:
        return model
    version = opened[0][0]

    def open_first_version() -> SharedModel | None:
        if model is None or model.source.version == version:
            return model
        model.close()
        return open_source(model.source.at(version))

    agreed, opened = _open_together(open_first_version)
    if len(set(opened)) > 1:
        if agreed is not None:
            agreed.close()
        raise TensorSwapError("BAD_ARGUMENT", "the ranks were given different models; give every host the same one")
    return agreed
