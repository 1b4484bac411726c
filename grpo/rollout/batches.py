"""Each step's groups, generated no earlier than the staleness bound allows."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import asdict, dataclass
from typing import Any

from grpo.errors import ProofError
from grpo.rollout.plan import Plan, derive_seed
from grpo.rollout.sampler import Sampler, Sampling
from grpo.rollout.statistics import has_signal, sample_metrics, staleness_metrics
from grpo.trajectory import Group, Metrics, Prompt, Trajectory


@dataclass
class Batch:
    groups: list[Group]
    metrics: Metrics

    def to_json(self) -> dict[str, Any]:
        """Part of the checkpoint format. It leaves out what only playing and scoring needed."""
        return asdict(self, dict_factory=lambda fields: {k: v for k, v in fields if k not in ("turn_start", "parts")})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Batch":
        groups = [Group(Prompt(**g["prompt"]), [Trajectory(**t) for t in g["trajectories"]]) for g in stored["groups"]]
        return cls(groups, stored["metrics"])


@dataclass
class Rollouts:
    sampler: Sampler
    plan: Plan
    sampling: Sampling
    max_staleness: int
    resample_rounds: int

    async def batches(self, start: int, stop: int) -> AsyncGenerator[Batch]:
        """Ask for step n's batch once the engines hold version n. That starts the steps up to n + max_staleness."""
        running: dict[int, asyncio.Task[Batch]] = {}
        try:
            for step in range(start, stop):
                for ahead in range(step, min(stop, step + self.max_staleness + 1)):
                    if ahead not in running:
                        running[ahead] = asyncio.create_task(self._batch(ahead))
                batch = await running.pop(step)
                self._check_versions(batch, step)
                yield batch
        finally:
            for task in running.values():
                task.cancel()
            await asyncio.gather(*running.values(), return_exceptions=True)

    async def _batch(self, step: int) -> Batch:
        began = time.perf_counter()
        groups = await self._attempt(step, list(range(self.plan.prompts_per_step)), 0)
        # Of the planned prompts, so that resampling does not flatter or depress the reward curve.
        metrics = sample_metrics(groups)
        generated = list(groups)
        for attempt in range(1, self.resample_rounds + 1):
            slots = [slot for slot, group in enumerate(groups) if not has_signal(group)]
            for slot, group in zip(slots, await self._attempt(step, slots, attempt), strict=True):
                groups[slot] = group
                generated.append(group)
        seconds = time.perf_counter() - began
        tokens = sum(len(t.logprobs) for group in generated for t in group.trajectories)
        metrics |= {"time/rollout": seconds, "tokens/generated": tokens, "tokens/per_second": tokens / seconds}
        if self.resample_rounds:
            metrics["resampled_groups"] = len(generated) - len(groups)
        return Batch(groups, metrics | staleness_metrics(groups, step))

    async def _attempt(self, step: int, slots: list[int], attempt: int) -> list[Group]:
        rows, plan = self.sampler.task.train, self.plan
        prompts = [(rows[plan.row(step, slot, attempt)], derive_seed(plan.seed, step, slot, attempt)) for slot in slots]
        return await self.sampler.groups(prompts, self.sampling, step)

    def _check_versions(self, batch: Batch, step: int) -> None:
        versions = {version for group in batch.groups for t in group.trajectories for version in t.versions}
        if min(versions) < step - self.max_staleness or max(versions) > step:
            raise ProofError(
                f"Step {step + 1} got tokens from weight versions {sorted(versions)}, but the learner is at {step} and "
                f"mode.max_staleness is {self.max_staleness}. An engine missed an update, or another run is using it."
            )
