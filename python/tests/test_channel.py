import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import pytest
import torch
from peers import serving
from safetensors.torch import load_file

import tensorswap.torch as ts
from tensorswap.torch._dtypes import DTYPES

STEPS = 4


def bits(tensors):
    return {
        name: (each.dtype, each.shape, each.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, each in dict(tensors).items()
    }


def tied():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def test_state_dicts_arrive_bit_for_bit(tmp_path):
    with ts.Publisher("shapes") as publisher, ts.follow(publisher.ticket, dir=tmp_path) as follower:
        assert follower.poll() is None
        noise = torch.randint(256, (3, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        state = {name: (noise % 2 if dtype == torch.bool else noise).view(dtype) for name, dtype in DTYPES.items()}
        state |= {"turned": noise.T, "strided": noise[:, ::3], "scalar": torch.tensor(1.5), "empty": torch.ones(0, 2)}
        expected = bits(state)
        published = publisher.publish(state, metadata={"step": "7"})
        assert (published.version, published.ticket) == (1, publisher.ticket)
        assert published.ticket not in repr(published)
        noise.zero_()
        update = next(follower)
        assert (update.version, update.metadata, bits(update.tensors())) == (1, {"step": "7"}, expected)

        for bad, cause in [({"a": 1}, "not a tensor"), ({"a": torch.ones(1, dtype=torch.complex128)}, "complex128")]:
            with pytest.raises(ts.TensorSwapError, match=cause):
                publisher.publish(bad)

        trained, served = tied(), tied()
        publisher.publish(trained.state_dict())
        update = next(follower)
        update.apply_to(served)
        assert update.version == 2 and served[1].weight is served[0].weight
        assert bits(served.state_dict()) == bits(load_file(update.path / "model.safetensors"))
        assert bits(served.state_dict()) == bits(trained.state_dict())

        other = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 4))
        before = bits(other.state_dict())
        with pytest.raises(ts.TensorSwapError, match=r"1\.\w+ of version 2 is \[5"):
            update.apply_to(other)
        assert bits(other.state_dict()) == before
        with pytest.raises(ts.TensorSwapError, match="lacks weight, bias"):
            update.apply_to(torch.nn.Linear(1, 1))

        # Closing waits for the follower.
        publisher.publish(tmp_path / "current")
        publisher.close()
        assert (next(follower).version, os.readlink(tmp_path / "current")) == (3, "versions/3")


@pytest.mark.parametrize("has_daemon", [False, True])
def test_a_version_is_a_model_and_a_follower_can_stay_at_it(tmp_path, monkeypatch, has_daemon):
    monkeypatch.setenv("TENSORSWAP_HOME", str(tmp_path / "home"))
    with serving("daemon") if has_daemon else nullcontext(), ts.Publisher("steps") as publisher:
        for step in (1, 2):
            publisher.publish({"step": torch.tensor(step)})
        (tmp_path / "ticket").write_text(f"{publisher.ticket}\n")
        for model, step in [(publisher.ticket, 2), (f"@{tmp_path}/ticket@1", 1)]:
            with ts.open(model) as weights:
                assert weights.tensor("step") == step
        with ts.follow(publisher.ticket, dir=tmp_path / "out", number=1) as follower:
            assert dict(next(follower).tensors()) == {"step": 1}


def test_three_followers_hold_the_bits_of_a_model_in_training(tmp_path):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    torch.manual_seed(0)
    model, tokenizer = AutoModel.from_pretrained(name).train(), AutoTokenizer.from_pretrained(name)
    served = AutoModel.from_pretrained(name, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    texts = ["A cat sleeps on the mat.", "Rates rose again.", "The kitten is napping.", "Borrowing costs more now."]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        publisher = stack.enter_context(ts.Publisher("policy"))
        started = pool.map(lambda n: ts.follow(publisher.ticket, dir=tmp_path / str(n)), range(3))
        followers = [stack.enter_context(follower) for follower in started]
        roots = set()
        for step in range(STEPS + 1):
            state = {key: value.to(torch.bfloat16) for key, value in model.state_dict().items()}
            roots.add(publisher.publish(state, metadata={"step": str(step)}).root)
            updates, expected = [next(follower) for follower in followers], bits(state)
            for update in updates:
                assert update.metadata == {"step": str(step)} and bits(update.tensors()) == expected
            share = max(update.wire_bytes / update.nbytes for update in updates)
            print(f"step {step}: {share:.2%} of {updates[0].nbytes:,} bytes")
            assert step == 0 or share < 0.1

            vectors = torch.nn.functional.normalize(model(**batch).last_hidden_state.mean(1))
            torch.nn.functional.cross_entropy(5 * vectors[:2] @ vectors[2:].T, torch.arange(2)).backward()
            optimizer.step()
            optimizer.zero_grad()
        updates[0].apply_to(served)
        assert len(roots) == STEPS + 1 and bits(served.state_dict()) == expected
