"""Rewards that fork, start processes or print, as a user would write them."""

import multiprocessing
import os
import subprocess
import sys
import time
from multiprocessing.connection import Connection

import psutil

from grpo.rewards import math_answer


def forks(completions):
    """Its child returns too."""
    os.fork()
    return [float(text) for text in completions]


def exit_code(completions):
    if not (child := os.fork()):
        sys.exit(int(completions[0]))
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]


def crashes_beside_a_child(completions):
    if os.fork():
        os._exit(3)
    time.sleep(1000)


def answers_twice(completions):
    """Sends the reply to an earlier call before its own."""
    Connection(os.dup(int(sys.argv[2]))).send((-1, "stale"))
    return [float(text) for text in completions]


def number(text):
    return float(text)


def pooled(completions, method=("fork",)):
    context = multiprocessing.get_context(method[0])
    for _ in range(20 if method[0] == "fork" else 1):  # a child that is ended at once has had no time to prepare
        stuck = context.Process(target=time.sleep, args=[1000])
        stuck.start()
        stuck.terminate()
        stuck.join()
    with context.Pool(1) as pool:
        return pool.map(number, completions)


def is_two(text):
    return math_answer(completions=[text], answer=["2"])[0]


def pooled_math(completions):
    def checkers():
        return {child.pid for child in psutil.Process().children()}

    first = is_two("2")
    before = checkers()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        scores = pool.map(is_two, completions)
    assert first == is_two("2") == 1 and checkers() == before
    return scores


def prints(completions):
    print("from Python \ud800")
    print("to standard error", file=sys.stderr)
    return [1 - subprocess.run(["echo", "from a program"]).returncode]
