import os
import socket
import time
from pathlib import Path

import pytest
from group_support import ROOT, Processes, read_until
from peers import children

LONG = pytest.mark.skipif(not os.environ.get("LONG_TESTS"), reason="it runs in test:long")


@pytest.mark.parametrize("ranks", [2, 4])
def test_ddp_under_torchrun_ends_as_on_gloo_and_hears_errors(ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", port]
    with Processes() as processes:
        script = ROOT / "python/tests/group_ddp_rank.py"
        torchrun = processes.python("-m", "torch.distributed.run", *flags, script, GLOO_SOCKET_IFNAME="lo")
        # Only torchrun can end its ranks.
        processes.callback(lambda: (torchrun.terminate(), torchrun.wait()))
        output = torchrun.communicate(timeout=240)[0]
    assert torchrun.returncode == 0
    assert output.count("is done") == ranks


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_elastic_workers_end_alike_after_a_death_and_a_join():
    with Processes() as processes:
        ticket = processes.group("--min-workers", 2)
        script = [ROOT / "examples/elastic.py", ticket, "--steps", 40, "--pause", 0.05, "--wait", "8s"]
        survivor, victim = processes.python(*script), processes.python(*script)
        read_until(victim, "step 5:")
        [child] = children(victim.pid)
        victim.kill()
        deadline = time.monotonic() + 30
        while is_running(child):
            assert time.monotonic() < deadline, "the killed worker has left its child"
            time.sleep(0.01)
        # Short of its quorum, the survivor waits for this one.
        joiner = processes.python(*script)
        assert 5 <= int(read_until(joiner, "joined at step").split()[-1]) < 40
        assert read_until(joiner, "digest") == read_until(survivor, "digest")
        assert (survivor.wait(60), joiner.wait(60)) == (0, 0)


@pytest.mark.parametrize(("joiner", "overlaps"), [("joiner", True), pytest.param("odd", False, marks=LONG)])
def test_ddp_sites_get_the_mean_however_their_buckets_lie(tmp_path, joiner, overlaps):
    with Processes() as processes:
        ticket = processes.group("--min-workers", 1)

        def start(kind):
            script = ROOT / "python/tests/group_ddp_site.py"
            return processes.python(script, ticket, tmp_path / kind, kind, GLOO_SOCKET_IFNAME="lo")

        first = start("first")
        read_until(first, "settled")
        for site in (start(joiner), first):
            # One for who is present, two for the sparse gradient, and one for each bucket or else one for all.
            assert (int(read_until(site, "rounds").split()[-1]) > 4) == overlaps
            assert site.wait(60) == 0
