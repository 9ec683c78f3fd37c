"""DistributedDataParallel, with TensorSwap averaging the gradients.

torchrun --nproc-per-node 2 examples/ddp.py
"""

import tensorswap.torch as ts
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 30


def train(group: ts.Group | None) -> nn.Module:
    """Fits a curve. With no group, DDP averages the gradients itself."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.1)
    if group is not None:
        ddp.register_comm_hook(group, ts.allreduce_hook)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.02, momentum=0.9)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(1, STEPS + 1):
        inputs = torch.randn(64, 16)
        loss = nn.functional.mse_loss(ddp(inputs), inputs.mean(1, keepdim=True).mul(4).sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    return model


if __name__ == "__main__":
    dist.init_process_group("gloo")  # DDP needs it to set itself up
    with ts.join() as joined:
        train(joined)
    dist.destroy_process_group()
