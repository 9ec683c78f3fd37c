"""A trainer that starts again, with no option that fixes its port."""

import json
import socket

import pytest
import torch

import tensorswap.torch as ts

STATE = {"a": torch.ones(2)}


def test_followers_find_a_publisher_that_starts_again(tmp_path):
    home = tmp_path / "home"
    with ts.Publisher("policy", home=home) as first, ts.follow(first.ticket, dir=tmp_path / "out") as follower:
        first.publish(STATE)
        assert follower.next(timeout=60).version == 1
        first.close()
        with ts.Publisher("policy", home=home) as second:
            assert (second.ticket, second.publish(STATE).version) == (first.ticket, 2)
            assert follower.next(timeout=60).version == 2

    (record,) = (home / "ports").iterdir()
    (port,) = json.loads(record.read_text())["ports"]
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.warns(match=f"port {port} is taken"),
        ts.Publisher("policy", home=home) as third,
    ):
        assert third.ticket != first.ticket and third.publish(STATE).version == 3
