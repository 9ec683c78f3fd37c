"""The trainer's half of the weight transfer back end. docs/guides/feed-rollout-servers.md describes it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory, base
from vllm.distributed.weight_transfer.m2n_source import DTensorModuleSource

from .._errors import TensorSwapError
from ..torch._lockstep import Lockstep
from ..torch._publisher import Publisher
from ..torch._sources import TensorStream
from ._plugin import NAME


@dataclass
class TrainerInitInfo(base.TrainerInitInfo):
    """Makes `WeightTransferTrainerFactory.trainer_init` give a sender that publishes on a channel.

    It also takes the trainer's `rank`, as vLLM's other back ends do.

    Example:
        info = tensorswap.vllm.TrainerInitInfo(channel="policy", rank=0)
        sender = WeightTransferTrainerFactory.trainer_init(info, client=client, source=ModuleSource(model))
        sender.send_weights()
    """

    backend: ClassVar[str] = NAME
    """The name by which vLLM finds the back end."""

    channel: str
    """The channel's name."""
    dtype: torch.dtype | None = None
    """The dtype in which floats are sent. By default each keeps its own."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords for `Publisher`, such as `listen`, `key_file` and `process_group`."""


class _OfflineClient:
    """An `LLM` has a client's four methods, but wants their arguments wrapped."""

    def __init__(self, llm: Any) -> None:
        self.init_weight_transfer_engine = lambda info: llm.init_weight_transfer_engine({"init_info": info})
        self.start_weight_update = llm.start_weight_update
        self.update_weights = lambda info: llm.update_weights({"update_info": info})
        self.finish_weight_update = llm.finish_weight_update


def _module_of(source: Any) -> torch.nn.Module | None:
    """The model itself gives a checkpoint's names and its config, and is gathered to one rank only."""
    return source._module if type(source) in (base.ModuleSource, DTensorModuleSource) else None


def _group_for(source: Any) -> "dist.ProcessGroup | None":
    """Only a sharded model needs every rank. Any other trainer may well make its calls on rank 0 alone."""
    module = _module_of(source)
    is_sharded = module is not None and any(hasattr(each, "device_mesh") for each in module.parameters())
    return dist.group.WORLD if is_sharded else None


class Sender(base.TrainerWeightTransferEngine):
    init_info_cls = TrainerInitInfo

    def __init__(self, info: TrainerInitInfo, client: Any, source: Any) -> None:
        if not isinstance(source, base.WeightSource):
            raise TensorSwapError("BAD_ARGUMENT", "trainer_init needs a source, such as ModuleSource(model)")
        client = _OfflineClient(client) if hasattr(client, "llm_engine") else client
        super().__init__(client=client, source=source, is_sender=info.is_sender)
        self._dtype = info.dtype
        options: dict[str, Any] = {"process_group": _group_for(source)} | info.options
        self._group = options["process_group"]
        takes_part = info.is_sender or self._group is not None
        self.publisher = Publisher(info.channel, **options) if takes_part else None
        """It has the ticket and the followers. It is None on a rank that has no part in publishing."""

    @classmethod
    def trainer_init(cls, init_info: TrainerInitInfo, *, client: Any, source: Any = None) -> "Sender":
        sender = cls(init_info, client, source)
        try:
            sender._on_first_rank(sender._give_ticket)
        except BaseException:
            sender.shutdown()
            raise
        return sender

    def send_weights(self) -> None:
        """Publishes the next version, and returns once the engines generate with it."""
        module = _module_of(self.source)
        if self.publisher is None:
            # Making a tensor may take a collective, which rank 0 would wait in.
            deque(self.source if module is None else (), maxlen=0)
            return
        weights: Any = module
        if module is None:
            weights = TensorStream(
                [(each.name, each.dtype, each.shape) for each in self.source.metadata()], self.source
            )
        number = self.publisher.publish(weights, dtype=self._dtype).version
        self._on_first_rank(lambda: self._push(number))

    def shutdown(self) -> None:
        if self.publisher is not None:
            self.publisher.close()

    def _give_ticket(self) -> None:
        assert self.publisher is not None
        self.client.init_weight_transfer_engine({"channel": self.publisher.ticket})

    def _push(self, number: int) -> None:
        # An engine that has restarted has lost the ticket. To any other this is no change.
        self._give_ticket()
        self.client.start_weight_update()
        self.client.update_weights({"version": number})
        self.client.finish_weight_update()

    def _on_first_rank(self, job: Callable[[], None]) -> None:
        """With a process group, the other ranks wait for the job and raise its error too."""
        if self.publisher is not None:
            with Lockstep(self._group) as lockstep:
                lockstep.finish_waiting(job)


# A trainer runs no vLLM plugin, but it cannot ask for this back end without importing its init info.
WeightTransferTrainerFactory.register_engine(NAME, Sender)
