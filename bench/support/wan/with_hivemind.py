"""Hivemind's averager, in a swarm of its own. Each group is formed ahead of its round, as Hivemind's optimizer does."""

import time
from contextlib import contextmanager
from pathlib import Path

import hivemind
from hivemind.averaging.control import AveragingStage
from hivemind.compression import NoCompression, Uniform8BitQuantization

COMPRESSION = {"exact": NoCompression(), "int8": Uniform8BitQuantization()}


def start_dht(job):
    note = Path(job.folder, "first-peer")
    while job.rank > 0 and not note.exists():
        time.sleep(0.05)
    dht = hivemind.DHT(
        [note.read_text()] if job.rank > 0 else [],
        start=True,
        host_maddrs=[f"/ip4/{job.address}/tcp/0"],
        use_ipfs=False,
        use_relay=False,
        use_auto_relay=False,
        auto_nat=False,
        nat_port_map=False,
        startup_timeout=60,
    )
    if job.rank == 0:
        draft = note.with_suffix(".draft")
        draft.write_text(str(dht.get_visible_maddrs()[0]))
        draft.rename(note)
    return dht


@contextmanager
def join(job, tensor):
    dht = start_dht(job)
    averagers = {
        wire: hivemind.DecentralizedAverager(
            [tensor],
            dht,
            start=True,
            prefix=wire,
            target_group_size=job.workers,
            min_group_size=job.workers,
            compression=COMPRESSION[wire],
            # By default it would wait for ever for a part that does not come.
            next_chunk_timeout=5,
            allow_state_sharing=False,
        )
        for wire in dict.fromkeys(job.wires)
    }

    def prepare(wire):
        step = averagers[wire].step(wait=False, require_trigger=True, timeout=300)
        while step.stage != AveragingStage.AWAITING_TRIGGER and not step.done():
            time.sleep(0.02)

        def average():
            step.allow_allreduce()
            return len(step.result())

        return average

    try:
        yield prepare
    finally:
        for process in [*averagers.values(), dht]:
            process.shutdown()
