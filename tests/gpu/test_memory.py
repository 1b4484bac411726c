import logging

import pytest
import torch

from grpo.errors import GrpoError
from grpo.learner.ranks import Ranks
from grpo.trajectory import Group, Prompt, Trajectory
from tests.engines.embedded.rig import tokens
from tests.gpu.peaks import LONG_SAMPLES, limit_memory, planned_and_measured
from tests.learner.build import make_learner, make_worker
from tests.learner.plain import assert_same_gradient, record_gradients

pytestmark = pytest.mark.gpu


def assert_planned(model, *overrides):
    planned, measured = planned_and_measured(model, Ranks(torch.device("cuda")), *LONG_SAMPLES, *overrides)
    print(f"planned {planned / 1e9:.3f} GB, measured {measured / 1e9:.3f} GB")
    assert planned == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_planned_peak_of_lora_is_the_measured_one(large, checkpointing):
    assert_planned(large, f"train_model.gradient_checkpointing={checkpointing}")


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_planned_peak_of_all_weights_is_the_measured_one(medium, checkpointing):
    assert_planned(medium, "lora=none", f"train_model.gradient_checkpointing={checkpointing}")


def test_short_samples_behind_a_long_prompt_stay_within_the_plan(medium):
    shape = ["task.max_prompt_tokens=400", "inference_model.max_tokens=8", "train.group_size=48"]
    shape += ["train_model.micro_batch_tokens=512", "train_model.gradient_checkpointing=false"]
    planned, measured = planned_and_measured(medium, Ranks(torch.device("cuda")), "train.prompts_per_step=1", *shape)
    assert measured <= planned


def groups(length=60):
    def trajectory(seed):
        return Trajectory(tokens(length, seed), [True] * length, [-5.0] * length, [0] * length, reward=seed % 3)

    return [Group(Prompt(tokens(9, g)), [trajectory(10 * g + i) for i in range(6)]) for g in (1, 2)]


@pytest.mark.parametrize("keys", [{"rank": 8, "kl_to_ref_coeff": 0.1}, {"rank": 0, "minibatches": 2, "lr": 0.0}])
def test_a_step_that_runs_out_of_memory_is_repeated_in_smaller_parts_with_the_same_gradient(tiny, caplog, keys):
    roomy, tight = make_worker(tiny(), "cuda", **keys), make_worker(tiny(), "cuda", **keys)
    expected, found = record_gradients(roomy), record_gradients(tight)
    right = roomy.step(groups(), 0)

    # In the backward pass, when the last layer's gradients have been added already.
    def fail(module, inputs, output):
        if output.requires_grad and output.shape[1] > 200:
            output.register_hook(lambda _: torch.empty(2**42, device="cuda"))

    tight.model.model.layers[0].mlp.register_forward_hook(fail)
    with caplog.at_level(logging.WARNING):
        metrics = tight.step(groups(), 0)
    assert "ran out of GPU memory, and goes on with micro-batches of" in caplog.text
    for pair in zip(found, expected, strict=True):
        assert_same_gradient(*pair)
    assert metrics == pytest.approx(right, rel=1e-3, abs=1e-4)
    caplog.clear()
    tight.step(groups(), 1)
    assert not caplog.text, "the smaller budget is kept"


def test_a_full_device_lowers_the_budget_until_the_step_fits(medium):
    worker = make_worker(medium, "cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    worker.step(groups(), 0)
    limit_memory((torch.cuda.max_memory_allocated() - resting) * 0.6)
    assert worker.step(groups(), 1)["grad_norm"] > 0
    assert int(worker.paths["micro_batch_tokens"]) < 500


async def test_a_sample_that_cannot_fit_ends_with_the_setting_to_change(medium):
    async with make_learner(medium, "cuda", dtype=torch.bfloat16, max_tokens=1900) as learner:
        limit_memory(4e6)
        with pytest.raises(GrpoError, match=r"ran out of GPU memory.*train_model.gradient_checkpointing=true"):
            await learner.step(groups(1900))
        assert not learner.intact
