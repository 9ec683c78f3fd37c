"""Gloo, with several buckets in flight, since one ring stands still for a round trip again and again."""

from contextlib import contextmanager

import torch.distributed as dist

PORT = 29500


@contextmanager
def join(job, tensor):
    store = dist.TCPStore(job.firstAddress, PORT, job.workers, is_master=job.rank == 0)
    options = dist.ProcessGroupGloo._Options()
    # Each device has a connection to each peer, and each thread carries out one bucket at a time.
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=job.address) for _ in range(job.connections)]
    options._threads = job.inFlight
    group = dist.ProcessGroupGloo(store, job.rank, job.workers, options)

    def average():
        for work in [group.allreduce([bucket]) for bucket in tensor.chunk(job.buckets)]:
            work.wait()
        tensor.div_(job.workers)
        return job.workers

    yield lambda _wire: average
