import subprocess

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import tensorswap.torch as ts
from tensorswap.torch import _channel_files
from tensorswap.torch._channel_files import Draft, spec_of

FILE = "model.safetensors"


def noise(seed, *shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def state_at(step):
    """Its size changes with the step, so a file that is written over must grow or shrink."""
    return {
        "turned": noise(step, 700, 1600).T,
        "long rows": noise(step, 2, 200_000)[:, ::2],
        "wide": noise(0, 4 * (300_000 + step % 3)).view(torch.int32),
        "none": noise(0, 0),
    }


def draft_of(publisher, state, **more):
    specs = {name: spec_of(name, tensor) for name, tensor in state.items()}
    with publisher._channel.reached() as (bridge, handle):
        return Draft(bridge, {FILE: specs}, handle=handle, **more)


def assert_holds(update, state):
    stored = load_file(update.path / FILE)
    assert stored.keys() == state.keys() and all(torch.equal(stored[name], state[name]) for name in state)


def test_drafts_in_any_order_and_drafts_that_fail(tmp_path, monkeypatch):
    monkeypatch.setattr(_channel_files, "PIECE_BYTES", 50_000)
    small = {"config.json": b"{}", "sub/empty": b""}
    with ts.Publisher("policy", home=str(tmp_path / "home")) as publisher, ts.follow(publisher.ticket) as follower:
        for step in range(1, 6):
            state = state_at(step)
            with draft_of(publisher, state, small_files=small, header_metadata={"a": "b"}, keep=1) as draft:
                for name in sorted(state, reverse=step % 2 == 0):
                    draft.write(name, state[name])
                assert draft.commit()["version"] == step
            assert_holds(update := next(follower), state)
        assert {name: (update.path / name).read_bytes() for name in small} == small
        with safe_open(update.path / FILE, "pt") as file:
            assert file.metadata() == {"format": "pt", "a": "b"}

        with draft_of(publisher, state) as draft:
            draft.write("wide", state["wide"])
            with pytest.raises(ts.TensorSwapError, match="wide came twice"):
                draft.write("wide", state["wide"])
            with pytest.raises(ts.TensorSwapError, match=r"turned is torch.uint8 \[700, 1600\], but was announced"):
                draft.write("turned", state["turned"].T)
            with pytest.raises(ts.TensorSwapError, match="lacks turned, long rows, none"):
                draft.commit()
        assert publisher.publish(state_at(6)).version == 6
        assert_holds(next(follower), state_at(6))


def test_a_peer_that_is_killed_during_a_draft_starts_again_with_what_it_had(tmp_path, monkeypatch):
    home, children, start = str(tmp_path / "home"), [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1])
    with ts.Publisher("policy", home=home) as publisher:
        for step in (1, 2, 3):
            publisher.publish(state_at(step))
        state = state_at(4)
        with draft_of(publisher, state) as draft, pytest.raises(ts.TensorSwapError, match="has ended"):
            draft.write("wide", state.pop("wide"))
            children[0].kill()
            for name, tensor in state.items():
                draft.write(name, tensor)
            draft.commit()
    with ts.Publisher("policy", home=home) as publisher, ts.follow(publisher.ticket, dir=tmp_path / "f") as follower:
        assert_holds(next(follower), state_at(3))
        assert publisher.publish(state_at(5)).version == 4
        assert_holds(next(follower), state_at(5))
    assert len(list(tmp_path.glob("home/channels/*/versions/*"))) == 2
