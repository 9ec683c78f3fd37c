"""One rank of an FSDP2 trainer. It pushes a seeded mixture of experts to a server, and then the same scaled up."""

import sys

import torch
import torch.distributed as dist
from tiny_models import mixture
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient

import tensorswap.vllm

rank, store, url, seed = int(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4])
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
model, mesh = mixture(seed), init_device_mesh("cpu", (2,))
for part in (*model.model.layers, model):
    fully_shard(part, mesh=mesh)

info = tensorswap.vllm.TrainerInitInfo(channel="served", rank=rank)
sender = WeightTransferTrainerFactory.trainer_init(
    info, client=HTTPVLLMWeightSyncClient(url), source=ModuleSource(model)
)
sender.send_weights()
with torch.no_grad():
    for parameter in model.parameters():
        parameter.mul_(1.25)
sender.send_weights()
sender.shutdown()
dist.destroy_process_group()
