"""What the tests of live updates share. The functions that take `llm` run in an engine's process."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

from engines import PROMPTS, WAIT_SECONDS, EngineError, is_same
from tiny_models import expected

import tensorswap.vllm

# The last prompt is longer than a block of the prefix cache on the CPU.
CACHED = [(7 * at) % 250 + 3 for at in range(150)]
ASKED = [PROMPTS[0], CACHED]
ENGINE = {"max_model_len": 384, "enable_prefix_caching": True}
BACK_END = {"weight_transfer_config": {"backend": "tensorswap"}}


def generates(engine, model) -> bool:
    return is_same(engine.generate(ASKED), expected(model, ASKED))


def weights_of(model) -> dict:
    """The state dict of a dense model, as its checkpoint has it."""
    return {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def wait_until(holds) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def failure_of(engine, function, *args) -> str:
    """The last line of the error that a call raises."""
    try:
        engine.call(function, *args)
    except EngineError as error:
        return str(error).strip().splitlines()[-1]
    raise AssertionError("the call has not failed")


def init(llm, ticket, options=None):
    llm.init_weight_transfer_engine({"init_info": {"channel": ticket, **(options or {})}})


def receive(llm, number):
    llm.start_weight_update()
    llm.update_weights({"update_info": {"version": number}})


def push(llm, number):
    receive(llm, number)
    llm.finish_weight_update()


def follow(llm, ticket, options=None):
    llm.updates = tensorswap.vllm.follow(llm, ticket, **(options or {}))


def apply(llm, wait=True):
    return llm.updates.apply(wait=wait)


def unfollow(llm):
    llm.updates.close()


class Traffic:
    """Keeps a server busy with long requests, and gathers their answers."""

    NEW_TOKENS = 200

    def __init__(self, server, clients: int) -> None:
        self.answers = []
        self._server, self._is_over = server, False
        self._pool = ThreadPoolExecutor(clients)
        self._clients = [self._pool.submit(self._ask, [3 + at, 17, 99]) for at in range(clients)]

    def _ask(self, prompt) -> None:
        greedy = {"temperature": 0, "max_tokens": self.NEW_TOKENS, "ignore_eos": True, "logprobs": 0}
        is_last = False
        while not is_last:
            is_last = self._is_over
            [choice] = self._server.request("/v1/completions", greedy | {"prompt": prompt, "return_token_ids": True})[
                "choices"
            ]
            self.answers.append((prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"]))

    def __enter__(self) -> "Traffic":
        return self

    def __exit__(self, *_) -> None:
        """Each client asks once more, so some answers are from after whatever happened in the block."""
        self._is_over = True
        for client in self._clients:
            client.result()
        self._pool.shutdown()

    def authors(self, models: dict) -> set:
        """For each answer, the key of the model that gives every one of its logprobs, or None."""
        return {
            next((key for key, model in models.items() if _has_written(model, *answer)), None)
            for answer in self.answers
        }


def _has_written(model, prompt, tokens, logprobs) -> bool:
    import torch

    with torch.no_grad():
        steps = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return torch.allclose(steps[range(len(tokens)), tokens], torch.tensor(logprobs), atol=2e-3, rtol=0)
