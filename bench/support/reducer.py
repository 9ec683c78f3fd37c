"""Times all_reduce as gloo.py times Gloo: a tiny round lines the workers up before each one that counts."""

import json
import sys
import time

import tensorswap.torch as ts
import torch

ticket, address, elements, rounds = sys.argv[1:]
torch.set_num_threads(1)  # as torchrun does
values, tiny = torch.randn(int(elements)), torch.zeros(1)
w = values.clone()
times = []
with ts.join(ticket, listen=[f"{address}:0"], lane_port=0) as group:
    for _ in range(int(rounds)):
        w.copy_(values)
        group.all_reduce(tiny)
        started_at = time.perf_counter()
        group.all_reduce(w)
        times.append(1000 * (time.perf_counter() - started_at))
    group.all_reduce(tiny)
print(json.dumps({"event": "times", "times": times}))
