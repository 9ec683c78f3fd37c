"""The example in which two plain `LLM`s follow a trainer. It downloads SmolLM2."""

import re
import sys

from engines import PROJECT, WAIT_SECONDS, Running


def test_two_engines_follow_the_trainer_of_the_example():
    command = [sys.executable, str(PROJECT.parent / "examples/vllm_rollouts.py"), "--steps", "2"]
    example = Running(command, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    try:
        assert example.process.wait(WAIT_SECONDS) == 0
        said = re.findall(r"engine (\d) has version (\d+), whose greedy answer has logprob (\S+)", example.log())
    finally:
        example.end()
    assert [(engine, version) for engine, version, _ in said] == [("0", "1"), ("1", "1"), ("0", "2"), ("1", "2")]
    first, first_too, second, second_too = (logprob for *_, logprob in said)
    assert first == first_too != second == second_too
