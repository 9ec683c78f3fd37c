"""Times torch.distributed's all_reduce on Gloo. Usage: gloo.py RANK WORLD HOST:PORT ELEMENTS ROUNDS"""

import json
import sys
import time

import torch
import torch.distributed as dist


def main() -> None:
    rank, world, elements, rounds = (int(sys.argv[at]) for at in (1, 2, 4, 5))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"tcp://{sys.argv[3]}", rank=rank, world_size=world)
    values = torch.randn(elements)
    tensor = values.clone()
    times = []
    for _ in range(rounds):
        tensor.copy_(values)
        dist.all_reduce(torch.zeros(1))
        started = time.perf_counter()
        dist.all_reduce(tensor)
        times.append(1000 * (time.perf_counter() - started))
    print(json.dumps({"event": "times", "times": times}))
    dist.destroy_process_group()


main()
