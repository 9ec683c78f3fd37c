"""A trainer that starts again, with no option that fixes its port."""

import json
import socket

import pytest
import torch

import tensorswap.torch as ts

STATE = {"a": torch.ones(2)}


def test_followers_find_a_publisher_that_starts_again(tmp_path):
    home = tmp_path / "home"
    # Two addresses, as by default, where they are IPv4 and IPv6.
    options = {"home": home, "listen": ["127.0.0.1:0", "127.0.0.2:0"]}
    with ts.Publisher("policy", **options) as first, ts.follow(first.ticket, dir=tmp_path / "out") as follower:
        first.publish(STATE)
        assert follower.next(timeout=60).version == 1
        first.close()
        with ts.Publisher("policy", **options) as second:
            assert (second.ticket, second.publish(STATE).version) == (first.ticket, 2)
            assert follower.next(timeout=60).version == 2

    (record,) = (home / "ports").iterdir()
    (port,) = json.loads(record.read_text())["ports"]
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.warns(match=f"port {port} is taken"),
        ts.Publisher("policy", **options) as third,
    ):
        assert third.ticket != first.ticket and third.publish(STATE).version == 3
