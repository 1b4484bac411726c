import asyncio
from dataclasses import replace

import pytest
import torch

from grpo.errors import ProofError
from grpo.sync.proofs import PERTURBED
from tests.learner.build import make_learner
from tests.sync import faults
from tests.sync.build import embedded, join, sample
from tests.tiny import make_model

GAP = "sync/logprob_gap"
PRECISIONS = ["float32", "bfloat16", "int8"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def snapshot(learner):
    return {name: tensor.clone() for name, tensor in learner.worker.model.state_dict().items()}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("scheme", "rank"), [("adapter", 8), slow("tensor", 8), slow("tensor", 0)])
async def test_healthy_engine_passes_and_the_learner_is_left_bit_identical(
    tiny, tmp_path, caplog, precision, scheme, rank
):
    async with make_learner(tiny(), rank=rank, lr=1e-2) as learner:
        before = snapshot(learner)
        async with join(learner, *embedded(tiny(), tmp_path, scheme, precision)) as run:
            torch.testing.assert_close(snapshot(learner), before, rtol=0, atol=0)
            for _ in range(2):
                metrics = await run.step(await sample(run.replicas))
                assert GAP in metrics and await run.sync.check(metrics) == {}
        # As a resumed run does: the engine starts from the base model, far from the policy.
        async with join(learner, *embedded(tiny(), tmp_path, scheme, precision)) as run:
            assert (await sample(run.replicas)).trajectories[0].versions[0] == 2
    warnings = [record.message for record in caplog.records if record.name.startswith("grpo.sync")]
    assert all("merges LoRA" in warning for warning in warnings)
    assert bool(warnings) == (scheme == "tensor" and rank > 0 and precision != "float32")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("fault", "scheme", "rank", "cause"),
    [
        slow(faults.ignore_updates, "tensor", 0, "ignored the update"),
        (faults.ignore_updates, "adapter", 8, "ignored the update"),
        (faults.misname_one_tensor, "tensor", 0, f"does not hold model.{faults.VICTIM}weight as sent"),
        slow(faults.misname_one_tensor, "tensor", 8, f"does not hold model.{faults.VICTIM}weight as sent"),
        (faults.leave_adapter_unmerged, "tensor", 8, "the adapter was not applied"),
        (faults.keep_prefix_cache, "tensor", 0, "stale prefix cache"),
        slow(faults.keep_prefix_cache, "adapter", 8, "stale prefix cache"),
    ],
)
async def test_start_proof_catches(tiny, tmp_path, precision, fault, scheme, rank, cause):
    engine, inference, spec = embedded(tiny(), tmp_path, scheme, precision)
    async with make_learner(tiny(), rank=rank) as learner:
        before = snapshot(learner)
        fault(engine, learner)
        with pytest.raises(ProofError, match=f"{engine.name}.*{cause}"):
            async with join(learner, engine, inference, spec):
                pass
        torch.testing.assert_close(snapshot(learner), before, rtol=0, atol=0)


async def test_start_proof_catches_one_lost_adapter_layer_by_log_probs_alone(tiny, tmp_path):
    engine, inference, spec = embedded(tiny(), tmp_path, "adapter")
    async with make_learner(tiny()) as learner:
        faults.misname_one_tensor(engine, learner)
        with pytest.raises(ProofError, match="lost tensor"):
            async with join(learner, engine, inference, spec):
                pass


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
async def test_start_proof_catches_an_engine_that_keeps_the_perturbed_copy(tiny, tmp_path, precision):
    engine, inference, spec = embedded(tiny(), tmp_path, "adapter", precision)
    load = engine.load_adapter
    engine.load_adapter = lambda folder, v: load(folder.with_name(f"adapter_{min(v, PERTURBED)}"), v)
    async with make_learner(tiny()) as learner:
        with pytest.raises(ProofError, match=r"after it was sent the policy.*ignored the update"):
            async with join(learner, engine, inference, spec):
                pass


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
async def test_another_model_is_not_taken_for_noise(tiny, tmp_path, precision):
    other = make_model(tmp_path / "other", seed=1)
    async with make_learner(tiny()) as learner:
        with pytest.raises(ProofError, match="another model"):
            async with join(learner, *embedded(other, tmp_path, "adapter", precision)):
                pass


async def test_proof_that_cannot_clear_the_noise_warns_and_lets_the_run_go_on(tmp_path, caplog):
    flat = make_model(tmp_path / "flat", initializer_range=0.005)
    async with make_learner(flat) as learner, join(learner, *embedded(flat, tmp_path, "adapter", "int8")):
        assert "start proof is weak" in caplog.text


async def test_engine_that_keeps_its_old_version_is_caught_after_the_update(tiny, tmp_path):
    async with make_learner(tiny()) as learner, join(learner, *embedded(tiny(), tmp_path, "adapter")) as run:
        run.engine.load_adapter = lambda *_: asyncio.sleep(0)
        with pytest.raises(ProofError, match="engine reports version 0 after it was sent version 1"):
            await run.step(await sample(run.replicas))


@pytest.mark.parametrize(("precision", "lr"), [("float32", 1e-4), slow("bfloat16", 1e-2), slow("int8", 2e-2)])
async def test_update_lost_in_mid_run_is_caught_by_the_gap_and_by_the_probe(tiny, tmp_path, precision, lr):
    async with (
        make_learner(tiny(), rank=0, lr=lr) as learner,
        join(learner, *embedded(tiny(), tmp_path, "tensor", precision)) as run,
    ):
        assert 0 < (await run.sync.check({}))[GAP] < 0.2
        faults.ignore_updates(run.engine, learner)
        await run.step(await sample(run.replicas))
        for metrics in ({}, await run.step(await sample(run.replicas))):
            with pytest.raises(ProofError, match="engine no longer matches the learner"):
                await run.sync.check(metrics)


async def test_high_gap_stops_the_run_unless_it_is_over_few_tokens_and_a_probe_clears_it(tiny, tmp_path):
    async with make_learner(tiny()) as learner, join(learner, *embedded(tiny(), tmp_path, "adapter")) as run:
        assert await run.sync.check({GAP: 0.5, "sync/gap_tokens": 3}) == {}
        for gap in (0.5, float("nan")):
            with pytest.raises(ProofError, match="over the float32 bound"):
                await run.sync.check({GAP: gap, "sync/gap_tokens": 300})


async def test_restarted_engine_is_proved_before_it_serves(tiny, tmp_path):
    async with make_learner(tiny()) as learner, join(learner, *embedded(tiny(), tmp_path, "adapter")) as run:
        await run.step(await sample(run.replicas))
        await run.engine.stop()
        assert await run.sync.check(await run.step(await sample(run.replicas))) == {}
        await run.engine.stop()
        faults.ignore_updates(run.engine, learner)
        with pytest.raises(ProofError):
            await sample(run.replicas)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "temperature", "precision"),
    [("llama", 0.1, "int8"), ("qwen2", 0.6, "bfloat16"), ("gemma2", 1.0, "float32"), ("gpt2", 1.5, "bfloat16")],
)
async def test_other_families_and_temperatures_raise_no_false_alarm(tiny, tmp_path, family, temperature, precision):
    async with (
        make_learner(tiny(family), temperature=temperature) as learner,
        join(learner, *embedded(tiny(family), tmp_path, "adapter", precision)) as run,
    ):
        assert GAP in await run.sync.check({})


@pytest.mark.parametrize(("noise", "temperature"), [(0.03, 1.0), (0.25, 1.0), (0.25, 0.5)])
async def test_in_bfloat16_a_noisy_start_warns_and_the_bound_stays_near_the_noise(
    tiny, tmp_path, caplog, noise, temperature
):
    engine, inference, spec = embedded(tiny(), tmp_path, "adapter", "float32")  # so that all its noise is known
    generate, spec = engine.generate, replace(spec, dtype="bfloat16")

    async def noisy(request):
        completion = await generate(request)
        return replace(completion, logprobs=[value - noise for value in completion.logprobs])

    engine.generate = noisy
    async with make_learner(tiny(), temperature=temperature) as learner, join(learner, engine, inference, spec) as run:
        assert ("per-step proof is weak" in caplog.text) == (noise > 0.1)
        assert await run.sync.check({GAP: noise + 0.1, "sync/gap_tokens": 300}) == {}
        with pytest.raises(ProofError, match="over the bfloat16 bound"):
            await run.sync.check({GAP: noise + 0.21, "sync/gap_tokens": 300})
