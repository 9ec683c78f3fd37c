"""PCCL, with a pool of connections and concurrent operations, as its makers advise for long links."""

import time
from contextlib import contextmanager

import pccl

PORT = 48148
QUANTIZATION = {
    "exact": pccl.QuantizationOptions(pccl.DataType.FLOAT, pccl.QuantizationAlgorithm.NONE),
    "int8": pccl.QuantizationOptions(pccl.DataType.UINT8, pccl.QuantizationAlgorithm.MIN_MAX),
}


@contextmanager
def join(job, tensor):
    address = f"{job.firstAddress}:{PORT}"
    if job.rank == 0:
        master = pccl.MasterNode(address)
        master.run()
    communicator = pccl.Communicator(address, p2p_connection_pool_size=job.connections)
    communicator.connect(n_attempts=60)
    # All links are alike, so there is no better ring for `optimize_topology` to find.
    while communicator.get_attribute(pccl.Attribute.GLOBAL_WORLD_SIZE) < job.workers:
        if communicator.are_peers_pending():
            communicator.update_topology()
        time.sleep(0.05)

    def average(wire):
        operand = pccl.ReduceOperandDescriptor(pccl.DataType.FLOAT, pccl.DistributionHint.NORMAL)
        operations = [
            pccl.ReduceOpDescriptor.from_torch(
                bucket,
                bucket,
                pccl.ReduceDescriptor(bucket.numel(), pccl.ReduceOp.AVG, tag, operand, QUANTIZATION[wire]),
            )
            for tag, bucket in enumerate(tensor.chunk(job.buckets))
        ]
        return communicator.all_reduce_multiple_with_retry(operations, max_in_flight=job.inFlight).local_world_size

    try:
        yield lambda wire: lambda: average(wire)
    finally:
        if job.rank == 0:
            master.interrupt()
