"""torchft over Gloo, with each worker as a replica group. A step that does not commit is tried again."""

from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
import torchft
from torchft.coordination import LighthouseServer

PORT = 29510


@contextmanager
def join(job, tensor):
    timeout, timeout_ms = timedelta(seconds=job.timeoutSeconds), 1000 * job.timeoutSeconds
    if job.rank == 0:
        lighthouse = LighthouseServer(
            f"{job.address}:{PORT}", job.workers - 1, join_timeout_ms=timeout_ms, heartbeat_timeout_ms=timeout_ms
        )
    store = dist.TCPStore(job.address, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=job.workers - 1,
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr=job.address,
        store_port=store.port,
        lighthouse_addr=f"http://{job.firstAddress}:{PORT}",
        replica_id=f"worker{job.rank}",
        hostname=job.address,
        init_sync=False,
    )

    def prepare(_wire):
        # A failed step leaves the tensor spoiled.
        kept = tensor.clone()

        def average():
            while True:
                manager.start_quorum()
                manager.allreduce(tensor).wait()
                if manager.should_commit():
                    return manager.num_participants()
                tensor.copy_(kept)

        return average

    yield prepare
    manager.shutdown(wait=False)
    if job.rank == 0:
        lighthouse.shutdown()
