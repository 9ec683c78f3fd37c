"""examples/diloco.py. test/docs/guides.test.js runs it briefly under torchrun, and the long tests here do the rest."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
import torch
from group_support import ROOT, Processes, read_until

sys.path.append(str(ROOT / "examples"))
from language_model import LanguageModel, Text, read_text

LONG = pytest.mark.skipif(not os.environ.get("LONG_TESTS"), reason="set LONG_TESTS=1")
LINES = "Ça va, naïve café?\nA second line.\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "text").write_bytes(LINES.replace("\n", line_end).encode(encoding))
    assert read_text(tmp_path / "text") == LINES.encode()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "has 0 bytes"),
        (b"a" * 1299, "needs 1,300"),
        (b"PK\3\4\0\0" * 999, "has NUL bytes"),
        (LINES.encode("cp1252"), "not Unicode text, at byte 0"),
    ],
    ids=["empty", "short", "zip", "cp1252"],
)
def test_a_file_that_cannot_be_trained_on_is_refused(tmp_path, data, reason):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match=reason):
        Text([tmp_path / "text"])


@pytest.mark.parametrize("length", [1300, 50_001])
def test_sites_ranks_and_steps_get_other_rows_and_never_those_of_validation(tmp_path, length):
    (tmp_path / "text").write_bytes(bytes(torch.randint(32, 127, (length,), generator=torch.Generator()).tolist()))
    text = Text([tmp_path / "text"])
    places = [(step, site, rank) for step in (0, 1) for site in (0, 1) for rank in (0, 1)]
    assert len({text.batch(4, *place).numpy().tobytes() for place in places * 2}) == len(places)
    training = text.training[:, 0].numpy().tobytes() + text.training[-1, 1:].numpy().tobytes()
    assert len(text.validation) > 0
    assert not any(bytes(row.tolist()) in training for row in text.validation)


def test_the_model_does_not_see_the_byte_that_it_predicts():
    model, logits = LanguageModel(), []
    model.head.register_forward_hook(lambda _module, _inputs, output: logits.append(output))
    rows = torch.randint(256, (1, 65), generator=torch.Generator()).repeat(2, 1)
    rows[1, 40:] = 0
    model(rows)
    torch.testing.assert_close(logits[0][0, :40], logits[0][1, :40])
    assert not torch.allclose(logits[0][0, 40], logits[0][1, 40])


class Jobs(Processes):
    def site(self, ticket, *flags):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
        small = ["--device", "cpu", "--width", 16, "--batch", 2, "--every", 10, "--wait", "5m"]
        env = {"PYTHONPATH": str(ROOT / "python/src"), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"TENSORSWAP_LISTEN": "127.0.0.1:0", "TENSORSWAP_LANE_PORT": "0"}
        command = [*torchrun, ROOT / "examples/diloco.py", ticket, *small, *flags]
        job = subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, text=True, env=os.environ | env)
        self.enter_context(job)
        # torchrun passes this on to its ranks, which SIGKILL would leave running.
        self.callback(job.terminate)
        return job


def kill_ranks(job):
    for task in os.listdir(f"/proc/{job.pid}/task"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/{job.pid}/task/{task}/children") as children:
            for pid in children.read().split():
                os.kill(int(pid), signal.SIGKILL)


def digest_of(*jobs):
    [digest] = {read_until(job, "digest") for job in jobs}
    assert [job.wait(120) for job in jobs] == [0] * len(jobs)
    return digest


@LONG
def test_fsdp2_sites_resume_to_the_same_bits_with_a_sparse_round_in_flight(tmp_path):
    flags = ["--fsdp", "--steps", 45, "--report-every", 32, "--delay", 4, "--density", 0.05]
    digests = []
    for start in (0, 32):
        with Jobs() as jobs:
            ticket = jobs.group("--min-workers", 2)
            sites = [jobs.site(ticket, *flags, "--checkpoints", tmp_path / name) for name in "ab"]
            assert [read_until(site, "starting") for site in sites] == [f"starting at step {start}"] * 2
            digests.append(digest_of(*sites))
    assert digests[0] == digests[1]


@LONG
def test_a_ddp_site_joins_late_in_the_place_of_one_that_was_killed(tmp_path):
    flags = ["--steps", 150, "--report-every", 20, "--output", tmp_path / "out" / "model.pt"]
    with Jobs() as jobs:
        ticket = jobs.group("--min-workers", 2)
        survivor, victim = jobs.site(ticket, *flags), jobs.site(ticket, *flags[:4])
        early = float(read_until(victim, "step 20:").split()[4].rstrip(","))
        kill_ranks(victim)
        joiner = jobs.site(ticket, *flags[:4])
        assert 20 <= int(read_until(joiner, "starting").split()[-1]) < 150
        assert float(read_until(joiner, "step 150:").split()[4].rstrip(",")) < early - 1
        digest_of(survivor, joiner)
    LanguageModel(16).load_state_dict(torch.load(tmp_path / "out" / "model.pt"))
