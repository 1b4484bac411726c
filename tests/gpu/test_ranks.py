import os
import subprocess

import pytest
import torch

from tests.commands import ROOT, read_records, torchrun, train

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")]

# Rank 1 runs out of memory in a backward pass, while rank 0 waits for it in a collective.
GREEDY_LOSS = """
import os, torch
from grpo.learner.loss import Loss

class Greedy(Loss):
    def __call__(self, tokens):
        if os.environ["RANK"] == "1":
            tokens.logprobs.register_hook(lambda _: torch.empty(2**42, device="cuda"))
        return super().__call__(tokens)
"""


def test_two_ranks_are_as_exact_as_one_and_stay_within_their_plan(tiny, medium):
    command = torchrun("tests.gpu.two_ranks", tiny(), medium)
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert "rank 0 agrees" in done.stdout and "rank 1 agrees" in done.stdout


def test_a_rank_that_runs_out_of_memory_ends_the_run_and_the_run_can_go_on(tiny, tmp_path):
    (tmp_path / "loss.py").write_text(GREEDY_LOSS)
    recipe = ["train_model.num_devices=2", "lora=none", "train.steps=2", f"loss._target_={tmp_path}/loss.py:Greedy"]
    done = train(tiny(), tmp_path / "run", *recipe, ok=False, timeout=600)
    assert "ran out of GPU memory" in done.stdout and "train_model.gradient_checkpointing=true" in done.stdout
    assert "Traceback" not in done.stdout
    (tmp_path / "loss.py").write_text(GREEDY_LOSS.replace('"1"', '"none"'))
    train(tiny(), tmp_path / "run", *recipe, "train_model.gradient_checkpointing=true")
    assert [record["grad_norm"] > 0 for record in read_records(tmp_path / "run")[1:]] == [True, True]
