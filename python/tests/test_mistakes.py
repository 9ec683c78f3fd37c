"""What people do by mistake, or by running a notebook's cell twice."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch
from peers import children, command, eventually, serving

import tensorswap
import tensorswap.torch as ts

LONG = pytest.mark.skipif(not os.environ.get("LONG_TESTS"), reason="it runs in test:long")
STATE = {"weight": torch.ones(1, 1)}
TICKET = "tswap1" + "a" * 60


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSWAP_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    (tmp_path / "user").mkdir()
    monkeypatch.chdir(tmp_path)


@contextmanager
def fails(code, match=None):
    with pytest.raises(ts.TensorSwapError, match=match) as raised:
        yield
    assert raised.value.code == code


@LONG
@pytest.mark.filterwarnings("error::tensorswap.TensorSwapWarning")
def test_a_publisher_takes_over_from_an_earlier_one():
    with ts.Publisher("policy") as first, ts.Publisher("other") as other, ts.follow(first.ticket) as follower:
        first.publish(STATE)
        assert follower.next(timeout=60).version == 1
        with ts.Publisher("policy") as second:
            assert (second.ticket, second.publish(STATE).version) == (first.ticket, 2)
            assert follower.next(timeout=60).version == 2
            for _ in range(2):
                with fails("CLOSED", "taken over 'policy'"):
                    first.publish(STATE)
        assert other.publish(STATE).version == 1


@LONG
def test_publishers_share_a_daemons_channel():
    with serving("daemon"), ts.Publisher("policy") as first, ts.Publisher("policy") as second:
        assert [each.publish(STATE).version for each in (first, second, first)] == [1, 2, 3]


@LONG
@pytest.mark.parametrize("has_daemon", [False, True])
def test_a_follower_takes_over_its_folder(has_daemon):
    with serving("daemon") if has_daemon else nullcontext(), ts.Publisher("policy") as publisher:
        publisher.publish(STATE)
        with ThreadPoolExecutor() as pool, ts.follow(publisher.ticket, dir="out") as first:
            assert first.next(timeout=60).version == 1
            waiting = pool.submit(first.next, timeout=60)
            with fails("FOLDER_BUSY"):
                ts.follow(publisher.ticket, dir="out", number=1)
            with ts.follow(publisher.ticket, dir="out") as second:
                assert second.next(timeout=60).version == 1
            for call in (waiting.result, first.poll):
                with fails("CLOSED", "taken over"):
                    call()


@LONG
def test_a_forgotten_follower_stops_with_its_last_update():
    with ts.Publisher("policy") as publisher:
        before = set(children(os.getpid()))
        publisher.publish(STATE)
        update = next(ts.follow(publisher.ticket))
        update.apply_to(torch.nn.Linear(1, 1, bias=False))
        publisher.wait_applied(1, timeout=60)
        path = update.path
        del update
        eventually(lambda: not publisher.followers and set(children(os.getpid())) <= before)
        assert (path / "model.safetensors").exists()


@LONG
def test_a_follower_with_a_folder_goes_on_with_nothing_that_refers_to_it(tmp_path):
    with ts.Publisher("policy") as publisher:
        ts.follow(publisher.ticket, dir=tmp_path)
        gc.collect()
        publisher.publish(STATE)
        eventually((tmp_path / "current" / "model.safetensors").exists)
        ts.follow(publisher.ticket, dir=tmp_path).close()


@LONG
def test_a_tilde_is_the_users_folder(tmp_path):
    user = tmp_path / "user"
    command("keygen", "-o", user / "key")
    (user / "model").mkdir()
    (user / "model" / "a.txt").write_text("a")
    with ts.Publisher("policy", key_file="~/key", home="~/state", secret_file="~/key") as publisher:
        publisher.publish("~/model", include={"*.txt"})
        (user / "ticket").write_text(publisher.ticket)
        with ts.follow("@~/ticket", dir="~/out") as follower:
            assert follower.next(timeout=60).path.is_relative_to(user / "out")
    assert (user / "state").is_dir() and not (tmp_path / "~").exists()


@pytest.mark.parametrize("encoding", ["ascii", "utf-16"])
def test_a_tickets_file_without_its_mark_is_no_model(tmp_path, encoding):
    (tmp_path / "my.ticket").write_text(f"{TICKET}\n", encoding)
    for call in (tensorswap.snapshot, ts.open, ts.from_pretrained, ts.follow, ts.join):
        for given in ("my.ticket", tmp_path / "my.ticket"):
            with fails("BAD_TICKET", f'write "@{given}"'):
                call(given)


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: tensorswap.snapshot(TICKET, allow_patterns="*"), "use include"),
        (lambda: tensorswap.snapshot(TICKET, local_dir="a"), "use dir"),
        (lambda: ts.open(TICKET, revision="main"), "use hf://org/name@revision"),
        (lambda: ts.from_pretrained(TICKET, attn_implementation="eager"), "use model_kwargs"),
        (lambda: ts.open(TICKET, device="gpu"), "like 'cpu'"),
        (lambda: ts.open(TICKET, device="cuda:99"), "'cuda:99' cannot be used here"),
        (lambda: next(ts.iter_weights(TICKET, device="auto")), "only from_pretrained"),
        (lambda: ts.follow(TICKET, dir=3), "dir must be a path"),
        (lambda: ts.Publisher("policy", keep=0), "keep must be"),
        (lambda: ts.Publisher(torch.nn.ReLU()), "name must be a string, not ReLU"),
    ],
)
def test_a_bad_argument_is_named_before_any_work(call, says):
    with fails("BAD_ARGUMENT", says):
        call()


@LONG
def test_an_argument_of_the_wrong_kind_is_named():
    with ts.Publisher("policy") as publisher, ts.follow(publisher.ticket) as follower:
        published = publisher.publish(STATE)
        with fails("BAD_ARGUMENT", "^version .* takes no Published"):
            publisher.wait_applied(published)
        with fails("BAD_ARGUMENT", "^at_least .* takes no Published"):
            follower.next(at_least=published)
        with fails("BAD_ARGUMENT", "not AutoTokenizer"):
            ts.from_pretrained(publisher.ticket, "AutoTokenizer")
        with fails("BAD_ARGUMENT", "not 'bf16'"):
            ts.from_pretrained(publisher.ticket, dtype="bf16")
