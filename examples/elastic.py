"""Training that goes on while workers die and join.

    tensorswap group --min-workers 2 --ticket-file run.ticket &
    python examples/elastic.py "$(cat run.ticket)"     # three times; kill one, and start another

Each worker ends by printing a digest of its parameters, buffers and optimizer state, which is the same for all.
"""

import argparse
import hashlib
import time

import tensorswap.torch as ts
import torch
from torch import nn


def digest_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> str:
    moments = [tensor for state in optimizer.state_dict()["state"].values() for tensor in state.values()]
    return hashlib.sha256(b"".join(t.numpy().tobytes() for t in [*model.state_dict().values(), *moments])).hexdigest()


def train(group: ts.Group, steps: int, pause: float) -> None:
    torch.seed()  # each has weights and batches of its own, and the first sync_state makes the weights equal
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    progress = {"step": 0}
    while progress["step"] < steps:
        try:
            if group.sync_state(model, optimizer, schedule, progress):
                print(f"joined at step {progress['step']}", flush=True)
            inputs = torch.randn(int(torch.randint(32, 64, ())), 16)
            loss = nn.functional.mse_loss(model(inputs), inputs.mean(1, keepdim=True).mul(4).sin())
            optimizer.zero_grad()
            loss.backward()
            result = group.all_reduce_grads(model, weight=len(inputs))
        except ts.TensorSwapError as error:
            if error.code != "NO_QUORUM":
                raise
            continue  # too few are left, and sync_state is where a joiner is let in
        optimizer.step()
        schedule.step()
        progress["step"] += 1
        print(f"step {progress['step']}: loss {loss.item():.4f}, {len(result.contributors)} workers", flush=True)
        time.sleep(pause)
    print(f"digest {digest_of(model, optimizer)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Training that goes on while workers die and join.")
    parser.add_argument("ticket")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--pause", type=float, default=0.1, help="seconds after each step, to leave time to meddle")
    parser.add_argument("--wait", default="30s", help="how long to wait for enough workers")
    args = parser.parse_args()
    with ts.join(args.ticket, wait=args.wait) as joined:
        train(joined, args.steps, args.pause)
