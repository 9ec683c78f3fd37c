"""DTensors as the operands of `all_reduce` and `broadcast`, where each rank's shard stands for the tensor."""

from collections.abc import Mapping
from typing import Any

import torch

from .._errors import TensorSwapError
from ._group_sharding import local_of, operand_text, sharding_of
from ._group_site import Site
from ._shards import is_dtensor

_LINEAR = ("sum", "mean", "avg")


def shards_of(site: Site, named: Mapping[str, Any]) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors with a shard in place of each DTensor, and how those are sharded."""
    sharded = {name: tensor for name, tensor in named.items() if is_dtensor(tensor)}
    for name, tensor in sharded.items():
        sharding_of(site, f"the tensor {name!r}", tensor)
    texts = {name: operand_text(tensor) for name, tensor in sharded.items()}
    return {name: local_of(tensor) if name in sharded else tensor for name, tensor in named.items()}, texts


def check_reducible(site: Site, named: Mapping[str, Any], op: str, weight: Any, wire: str) -> None:
    """Refuses a reduction whose shards would not make up the reduction of the whole tensors."""
    sharded = {name: tensor for name, tensor in named.items() if is_dtensor(tensor)}
    if not sharded:
        return
    with site.together():
        replicas = {name: sharding_of(site, f"the tensor {name!r}", each).replicas for name, each in sharded.items()}
        for name, tensor in sharded.items():
            for its in (each.reduce_op for each in tensor.placements if each.is_partial()):
                if its != op and not (its in _LINEAR and op in _LINEAR):
                    problem = f"is a partial {its}, whose terms do not give the {op} of the whole"
                    raise TensorSwapError("BAD_ARGUMENT", f"the tensor {name!r} {problem}; redistribute it first")
            # A lossy wire rounds by where a value lies in the round, and unequal shards shift what follows them.
            if wire != "exact" and any(not set(replicas[name]) <= set(other) for other in replicas.values()):
                problem = f"has replicas that wire={wire!r} could round differently beside tensors that are sharded"
                raise TensorSwapError("BAD_ARGUMENT", f"the tensor {name!r} {problem}; give it a call of its own")
        number = weight.item() if hasattr(weight, "item") else weight
        number = float(number) if isinstance(number, int) else number
        site.agree({"the weight of a DTensor": repr(number), "wire": repr(wire)})
