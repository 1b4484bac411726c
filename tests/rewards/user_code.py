"""Rewards, tools and environments as a user would write them."""

import asyncio
import json
import os
import re
import sys
import time
from pathlib import Path

from grpo.rewards import numeric_answer


def length(completions, **kwargs):
    return [len(completion) for completion in completions]


def trl_style(prompts, completions, completion_ids, trainer_state, task, log_metric, log_extra, **kwargs):
    log_metric("turns", len(completions[0]))
    log_extra("said", [completion[0]["content"] for completion in completions])
    progress = trainer_state.global_step / trainer_state.max_steps
    return [len(ids) + progress if kind == "math" else None for ids, kind in zip(completion_ids, task, strict=True)]


async def later(completions, **kwargs):
    await asyncio.sleep(0)
    return [0.5] * len(completions)


def literal(completions, **kwargs):
    return [None if completion == "none" else float(completion) for completion in completions]


def picky(completions, **kwargs):
    for completion in completions:
        if completion == "raise":
            raise KeyError("no such thing")
        if completion == "hang":
            re.match("(a*)*b", "a" * 100)  # holds the interpreter's lock
        if completion == "exit":
            os._exit(3)
    return [len(completions)] * len(completions)


def needs_level(completions, level):
    return [float(value) for value in level]


def scalar(completions, **kwargs):
    return 1.0


def text(completions, **kwargs):
    return ["1"] * len(completions)


def pid(completions, **kwargs):
    return [os.getpid()] * len(completions)


def imported(completions, **kwargs):
    return [completion in sys.modules for completion in completions]


def flaky(completions, folder, **kwargs):
    """Fails until it has been called as often as the completion says."""
    with Path(folder[0], "calls").open("a") as calls:
        calls.write("x")
    assert len(Path(folder[0], "calls").read_text()) >= int(completions[0])
    return [1] * len(completions)


def gated(completions, folder, **kwargs):
    Path(folder[0], f"{os.getpid()}.pid").touch()
    while not Path(folder[0], "go").exists():
        time.sleep(0.01)
    return picky(completions)


def verified(completions, answer, **kwargs):
    from math_verify import parse, verify

    return [verify(parse(right), parse(given)) for given, right in zip(completions, answer, strict=True)]


def shows_split(completions, completion_reasoning, completion_answers, reasoning_well_formed, log_extra):
    rows = zip(completions, completion_reasoning, completion_answers, reasoning_well_formed, strict=True)
    log_extra("split", [json.dumps(row) for row in rows])
    return [0] * len(completions)


def spelled_numbers(completions, **kwargs):
    return numeric_answer(completions=[text.replace("seven", "7") for text in completions], **kwargs)


def reads_messages(prompts, completions, **kwargs):
    return [len(prompt) + len(reply[0]["content"]) for prompt, reply in zip(prompts, completions, strict=True)]


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, completions, **kwargs):
        return [self.factor] * len(completions)


def constant(completions, value=0, **kwargs):
    return [value] * len(completions)


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


async def echo(words):
    return words


def stall():
    time.sleep(1000)


class Guess:
    def __init__(self, prompt, prize=2.0):
        self.answer, self.prize = prompt.columns["answer"], prize

    async def step(self, messages):
        said = messages[-1]["content"]
        if said == "raise":
            raise KeyError("no such thing")
        if said == "hang":
            await asyncio.sleep(1000)
        if said == "text":
            return "Go on."
        return self.prize if said == self.answer else [{"role": "user", "content": "No."}]
