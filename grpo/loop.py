"""The training loop. Synchronous training is this loop with a staleness bound of 0."""

import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass

from grpo.errors import GrpoError, ProofError, Stopped, UserError
from grpo.learner.learner import Learner
from grpo.learner.saver import Saver
from grpo.rollout.batches import Batch, Rollouts
from grpo.rollout.evaluation import Evaluator
from grpo.rollout.statistics import NO_REWARDS, SignalWatch
from grpo.stopping import Interrupted, Stop
from grpo.sync.weight_sync import WeightSync
from grpo.tracking.records import METRICS, oldest_first
from grpo.tracking.tracker import Tracker
from grpo.trajectory import Metrics


@dataclass
class Loop:
    steps: int
    rollouts: Rollouts
    evaluator: Evaluator
    learner: Learner
    sync: WeightSync
    tracker: Tracker
    saver: Saver
    stop: Stop
    unlogged: Batch | None  # the newest step, from its update until it is evaluated and in the records

    async def run(self) -> None:
        self.evaluator.announce()
        try:
            await self._close_step()
            await self._train()
        except Interrupted as interruption:
            await self._checkpoint()
            raise Stopped(interruption.cause, self.learner.version) from None
        except GrpoError as error:
            # The newest update is not kept if it may have come from the wrong weights' samples.
            doubted = isinstance(error, ProofError) or (self.unlogged and self.sync.doubts(self.unlogged.metrics))
            if self.learner.intact and self.learner.version > 0 and not doubted:
                await self._checkpoint()
            raise
        self._check_scored()
        if self.steps:
            await self.saver.export("final")

    def _check_scored(self) -> None:
        """A run without a single reward has not finished. The records also know of the steps before a resume."""
        mean, missing = ("reward/mean", "reward/missing") if self.steps else ("eval/reward", "eval/missing")
        scored = {
            record.get(mean) is not None for record in oldest_first(self.saver.folder / METRICS) if missing in record
        }
        if scored == {False}:
            raise UserError(f"Every reward of this run is missing, so it has no result. {NO_REWARDS}")

    async def _train(self) -> None:
        watch, sampler = SignalWatch(), self.rollouts.sampler
        async with aclosing(self.rollouts.batches(self.learner.version, self.steps)) as batches:
            while self.learner.version < self.steps:
                times: Metrics = {}
                idle_before = sampler.idle_seconds()
                with _timed(times, "time/step"):
                    with self.stop.at_once():
                        batch = await anext(batches)
                    async with self.sync.learner_turn():
                        with _timed(times, "time/learn"):
                            batch.metrics |= await self.learner.step(batch.groups)
                        self.unlogged = batch
                    with _timed(times, "time/sync"):
                        batch.metrics |= await self.sync.publish()
                        batch.metrics |= await self.sync.check(batch.metrics)
                batch.metrics |= times | _idle_shares(times, sampler.idle_seconds() - idle_before)
                watch.see(batch.groups, batch.metrics)
                await self._close_step()
                self.learner.check_progress()
                watch.check()

    async def _close_step(self) -> None:
        if self.unlogged is None:
            return
        step, evaluation = self.learner.version, Batch([], {})
        if self.evaluator.is_due(step, self.steps):
            with self.stop.at_once():
                if step == self.steps:  # no later step will check the last update, so probe it
                    await self.sync.check({})
                evaluation = await self.evaluator.evaluate(step)
        await self.saver.keep_weights(evaluation.metrics)
        self.tracker.log(step, self.unlogged.metrics | evaluation.metrics, self.unlogged.groups, evaluation.groups)
        self.unlogged = None
        if self.saver.is_due():
            await self._checkpoint()

    async def _checkpoint(self) -> None:
        self.tracker.flush()
        await self.saver.checkpoint(self.unlogged.to_json() if self.unlogged else None)


@contextmanager
def _timed(times: Metrics, name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    times[name] = time.perf_counter() - began


def _idle_shares(times: Metrics, engines_idle: float) -> Metrics:
    step = times["time/step"]
    return {"idle/learner": 1 - times["time/learn"] / step, "idle/engine": min(1.0, engines_idle / step)}
