"""Updates of `vllm serve`, while it answers requests."""

import re
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch
from engines import WAIT_SECONDS, served
from tiny_models import dense, mixture, save
from updating import ASKED, BACK_END, ENGINE, Traffic, generates, wait_until

import tensorswap.torch as ts


def metric(server, name: str) -> float:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server.url}/metrics") as answer:
        return float(re.search(rf"^vllm:{name}{{.*}} (.+)$", answer.read().decode(), re.MULTILINE)[1])


def push(server, number: int) -> None:
    server.request("/start_weight_update", {})
    server.request("/update_weights", {"update_info": {"version": number}})
    server.request("/finish_weight_update", {})


def test_a_server_that_starts_late_pulls_each_version_by_itself(tmp_path):
    with ts.Publisher("pulled") as publisher:
        for seed in (1, 2):
            publisher.publish(dense(seed))
        pulling = {"tensorswap": {"channel": publisher.ticket}}
        folder = save(dense(0), tmp_path / "dense")
        with served(folder, tensor_parallel_size=2, additional_config=pulling, **ENGINE) as server:
            publisher.wait_applied(2, timeout=WAIT_SECONDS)
            assert generates(server, dense(2))
            assert len(publisher.followers) == 1
            assert "Following a channel" in server.log()
            assert "<secret>" in server.log() and publisher.ticket[:40] not in server.log()

            publisher.publish(dense(3, intermediate_size=512))
            wait_until(lambda: "stays at its version" in server.log())
            assert generates(server, dense(2))

            with Traffic(server, clients=2) as traffic:
                wait_until(lambda: metric(server, "num_requests_running") > 0)
                publisher.wait_applied(publisher.publish(dense(4)).version, timeout=WAIT_SECONDS)
            assert traffic.authors({seed: dense(seed) for seed in (2, 4)}) == {2, 4}
            assert generates(server, dense(4))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save(mixture(0), tmp_path_factory.mktemp("mixture"))
    # With so few blocks, requests are preempted halfway.
    options = ENGINE | BACK_END | {"num_gpu_blocks_override": 5}
    with served(folder, {"VLLM_SERVER_DEV_MODE": "1"}, **options) as running:
        running.fresh = running.generate(ASKED)
        yield running


def test_no_request_spans_two_versions_even_if_it_was_preempted(server):
    with ts.Publisher("served") as publisher:
        server.request("/init_weight_transfer_engine", {"init_info": {"channel": publisher.ticket}})
        with Traffic(server, clients=4) as traffic:
            for seed in (1, 2):
                number = publisher.publish(mixture(seed)).version
                server.request("/start_weight_update", {})
                server.request("/update_weights", {"update_info": {"version": number}})
                preemptions = metric(server, "num_preemptions_total")
                wait_until(lambda seen=preemptions: metric(server, "num_preemptions_total") > seen)
                server.request("/finish_weight_update", {})
        assert traffic.authors({seed: mixture(seed) for seed in range(3)}) == {0, 1, 2}
        assert server.request("/weight_info") == {"weight_version": "2"}


def test_requests_that_are_paused_halfway_refuse_the_update(server):
    with ts.Publisher("served") as publisher:
        server.request("/init_weight_transfer_engine", {"init_info": {"channel": publisher.ticket}})
        number = publisher.publish(mixture(0)).version
        with Traffic(server, clients=2):
            wait_until(lambda: metric(server, "num_requests_running") > 0)
            server.request("/pause?mode=keep", {})
            try:
                with pytest.raises(urllib.error.HTTPError):
                    push(server, number)
            finally:
                server.request("/resume", {})
        assert "would mix two versions" in server.log()

        # A pause of the user's own outlasts the update.
        server.request("/pause?mode=wait", {})
        push(server, number)
        assert server.request("/is_paused") == {"is_paused": True}
        server.request("/resume", {})
        assert server.generate(ASKED) == server.fresh


def test_an_fsdp2_trainer_takes_over_the_channel(server, tmp_path):
    before = int(server.request("/weight_info")["weight_version"])
    script = Path(__file__).with_name("fsdp_trainer.py")
    ranks = [
        subprocess.Popen([sys.executable, script, str(rank), tmp_path / "store", server.url, "3"]) for rank in (0, 1)
    ]
    try:
        assert [rank.wait(WAIT_SECONDS) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    model = mixture(3)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.25)
    assert generates(server, model)
    assert server.request("/weight_info") == {"weight_version": str(before + 2)}
