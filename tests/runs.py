"""Whole runs on a tiny model, each in a process of its own, forked from one that has done the slow imports."""

import functools
import importlib
import multiprocessing
import os
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from tests.commands import tiny_command

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["grpo.run", "grpo.main", "torch.distributed.checkpoint", "transformers.models.llama.modeling_llama"]
)


@dataclass
class Blow:
    """A signal to the run, `delay` seconds into a call of a method."""

    method: str  # module:Class.name
    call: int
    signal: int = signal.SIGKILL
    delay: float = 0.0
    times: int = 1

    def arm(self):
        module, _, path = self.method.partition(":")
        kind, name = path.split(".")
        owner = getattr(importlib.import_module(module), kind)
        original, calls = getattr(owner, name), iter(range(1, 10**9))

        def strike():
            for _ in range(self.times):
                signal.raise_signal(self.signal)

        @functools.wraps(original)
        async def struck(*arguments, **keywords):
            if next(calls) != self.call:
                return await original(*arguments, **keywords)
            if not self.delay:
                strike()
                return await original(*arguments, **keywords)
            timer = threading.Timer(self.delay, strike)
            timer.start()
            result = await original(*arguments, **keywords)
            strike()  # it ended sooner
            return result

        setattr(owner, name, struck)


@dataclass
class Ending:
    code: int
    output: str


def start(model, folder, *overrides, prepare=None):
    Path(folder).parent.mkdir(parents=True, exist_ok=True)
    Path(f"{folder}.out").unlink(missing_ok=True)  # a run that is still alive must not write into this one's output
    process = FORKS.Process(target=_main, args=(tiny_command(model, folder, *overrides)[1:], f"{folder}.out", prepare))
    process.start()
    return process


def run(model, folder, *overrides, prepare=None, ok=True):
    process = start(model, folder, *overrides, prepare=prepare)
    process.join()
    ending = Ending(process.exitcode, Path(f"{folder}.out").read_text())
    assert (ending.code == 0) == ok and "Traceback" not in ending.output, ending.output
    return ending


def _main(argv, output, prepare):
    import torch

    from grpo.main import main

    torch.set_num_threads(1)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # tests started under nohup inherit an ignored SIGHUP
    with open(output, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare:
        prepare()
    sys.argv = argv
    main()
