"""On-policy training on the CPU. A trainer steps SmolLM2, and two vLLM engines follow it and make its rollouts.

    python examples/vllm_rollouts.py --steps 3

The reward favours varied words. Prompts and rollouts go through pipes here, and the weights through a channel.
"""

import argparse
import multiprocessing
from contextlib import suppress
from multiprocessing.connection import Connection

import tensorswap.torch as ts
import tensorswap.vllm
import torch

PROMPT = "Gravity is"


def make_rollouts(folder: str, ticket: str, seed: int, trainer: Connection) -> None:
    """An engine. It needs only the ticket, so it could be on any machine."""
    from vllm import LLM, SamplingParams

    small = {"max_model_len": 128, "kv_cache_memory_bytes": 64 << 20, "enforce_eager": True}
    llm = LLM(folder, dtype="bfloat16", seed=seed, **small)
    sampling = SamplingParams(n=2, max_tokens=12, ignore_eos=True)
    with tensorswap.vllm.follow(llm, ticket) as updates, suppress(EOFError):
        while trainer.recv():
            version = updates.apply(wait=True)
            [probe] = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=4, logprobs=0), use_tqdm=False)
            [answer] = llm.generate(PROMPT, sampling, use_tqdm=False)
            rollouts = [[*answer.prompt_token_ids, *each.token_ids] for each in answer.outputs]
            trainer.send((version, probe.outputs[0].cumulative_logprob, rollouts))


def learn(model: torch.nn.Module, optimizer: torch.optim.Optimizer, rollouts: list[list[int]]) -> None:
    """One step of REINFORCE."""
    tokens = torch.tensor(rollouts)
    rewards = torch.tensor([len(set(each)) / len(each) for each in rollouts])
    logprobs = model(tokens[:, :-1]).logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).sum((1, 2))
    optimizer.zero_grad()
    ((0.5 - rewards) * logprobs).mean().backward()
    optimizer.step()


def main() -> None:
    from transformers import AutoModelForCausalLM

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()

    folder = tensorswap.snapshot(args.model, include=["*.json", "*.txt", "*.safetensors"])
    processes = multiprocessing.get_context("spawn")
    with ts.Publisher("rollouts-example") as publisher:
        engines = []
        for seed in range(2):
            ours, theirs = processes.Pipe()
            processes.Process(target=make_rollouts, args=(folder, publisher.ticket, seed, theirs)).start()
            theirs.close()
            engines.append(ours)
        try:
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
            for step in range(args.steps):
                version = publisher.publish(model, {"step": step}, dtype=torch.bfloat16).version
                for engine in engines:
                    engine.send(True)
                answers = [engine.recv() for engine in engines]
                publisher.wait_applied(version, followers=2)
                for at, (applied, logprob, _) in enumerate(answers):
                    print(
                        f"engine {at} has version {applied}, whose greedy answer has logprob {logprob:.5f}", flush=True
                    )
                learn(model, optimizer, [each for *_, rollouts in answers for each in rollouts])
        finally:
            for engine in engines:
                engine.close()


if __name__ == "__main__":
    main()
