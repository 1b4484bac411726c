"""Three proofs that engines sample from the learner's weights: at start, after each update and at each step."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

import torch

from grpo.engines.protocol import Engine, EngineSpec
from grpo.engines.settings import InferenceSettings
from grpo.errors import ProofError
from grpo.learner.protocol import Policy
from grpo.sync.buckets import buckets
from grpo.sync.probe import LONG_PROMPT, NEW_TOKENS, SHORT_PROMPT, Probe, gap, reported
from grpo.sync.sequence import fan_out
from grpo.sync.settings import SyncSettings
from grpo.trajectory import Group

log = logging.getLogger(__name__)

BASELINE, PERTURBED = -2, -1  # the start proof's versions, which no step can have
SCALES = (0.05, 0.07, 0.1, 0.14, 0.2, 0.3, 0.5, 0.8, 1.6)
MATCH, DRIFT, EFFECT = 4, 5, 10  # in units of noise: the start proof's tolerance, the step's, and the least effect


@dataclass(frozen=True)
class Precision:
    """The noise, as a mean gap in nats, that a healthy engine shows."""

    name: str
    least: float  # assumed even if less is measured, since noise depends on the text and grows with training
    most: float
    share: float  # of a perturbation's effect that may be noise too, since a damaged model amplifies rounding
    margin: float  # the most by which a step's gap may exceed the measured noise


FLOAT32 = Precision("float32", 2e-4, 0.02, 0.0, 0.2)
BFLOAT16 = Precision("bfloat16", 0.03, 0.3, 0.15, 0.2)
QUANTIZED = Precision("8-bit", 0.1, 1.5, 0.6, 1.0)


class Proofs:
    """Call these with the policy held."""

    def __init__(self, policy: Policy, settings: SyncSettings, inference: InferenceSettings, spec: EngineSpec) -> None:
        self._policy, self._settings, self._spec = policy, settings, spec
        exact = spec.dtype == "float32" and policy.dtype == torch.float32
        usual = QUANTIZED if inference.quantization else FLOAT32 if exact else BFLOAT16
        sharpening = max(1.0, 1 / policy.temperature)  # it multiplies the logits' errors too
        self._precision = replace(usual, least=usual.least * sharpening, most=usual.most * sharpening)
        self._measured = 0.0  # the largest noise of any start
        room = spec.context_tokens - NEW_TOKENS
        lengths = enumerate((LONG_PROMPT, LONG_PROMPT, SHORT_PROMPT))
        self._baseline, self._long, self._short = (Probe(policy, min(length, room), i) for i, length in lengths)

    @property
    def bound(self) -> float:
        """The largest `sync/logprob_gap` of a healthy step."""
        return min(DRIFT * max(self._precision.least, self._measured), self._measured + self._precision.margin)

    async def prove_route(self, engines: Sequence[Engine], send: Callable[[int], Awaitable[None]], whole: bool) -> None:
        """Sends the policy to measure noise, then a perturbed copy and the policy again, which samples must match.

        The proof's prompt is first cached under the perturbed copy, so a stale cache shows where noise is known.
        """

        async def send_and_sample(version: int, probe: Probe) -> list[Group]:
            await send(version)
            if whole and version != BASELINE:  # only now does a tensor that was dropped differ from the last one sent
                await self._prove_tensors(engines)
            return await fan_out(probe.sample(engine, version) for engine in engines)

        first = await send_and_sample(BASELINE, self._baseline)
        original = await self._baseline.score(first)
        measured = self._measure_noise(engines, first, original)
        noise = max(self._precision.least, measured)
        async with self._policy.perturbed(await self._find_scale(first[0], original[0], noise)):
            changed = await send_and_sample(PERTURBED, self._long)
            perturbed = await self._long.score(changed)
        last = await send_and_sample(self._policy.version, self._long)
        real = await self._long.score(changed + last)

        allowed = MATCH * noise
        for i, engine in enumerate(engines):
            seen, restored = reported(changed[i]), reported(last[i])
            moved = gap(seen, real[i])
            wider = max(allowed, self._precision.share * moved)
            self._require_match(engine, "a perturbed policy", gap(seen, perturbed[i]), wider, moved <= allowed)
            stuck = gap(restored, seen) <= allowed
            self._require_match(engine, "the policy", gap(restored, real[len(engines) + i]), allowed, stuck)
        self._accept_noise(measured)

    async def prove_version(self, engines: Sequence[Engine], version: int) -> None:
        for engine, held in zip(engines, await fan_out(engine.version() for engine in engines), strict=True):
            if held != version:
                raise ProofError(
                    f"{engine.name} reports version {held} after it was sent version {version}: it ignored the "
                    f"update, or something else is updating it. {self._advice()}"
                )

    async def probe(self, engine: Engine) -> float:
        """The gap of a few fresh tokens, which must be within the bound."""
        for samples, tokens in ((4, 3), (24, NEW_TOKENS)):  # a quick look, and a longer one before stopping a run
            group = await self._short.sample(engine, self._policy.version, samples, tokens)
            found = gap(reported(group), *await self._short.score([group]))
            if found <= self.bound:
                return found
        raise self.drifted(engine.name, found)

    def drifted(self, name: str, found: float) -> ProofError:
        return ProofError(
            f"{name} no longer matches the learner: sync/logprob_gap is {found:.3g}, over the {self._precision.name} "
            f"bound of {self.bound:.3g}. Likely it lost an update, kept a stale prefix cache or woke with old "
            f"weights, or training has diverged. {self._advice()}"
        )

    def _measure_noise(self, engines: Sequence[Engine], groups: list[Group], scores: list[list[float]]) -> float:
        gaps = [gap(reported(group), score) for group, score in zip(groups, scores, strict=True)]
        for engine, found in zip(engines, gaps, strict=True):
            if not found <= self._precision.most:
                raise ProofError(
                    f"{engine.name} does not match the learner: log-probs differ by {found:.3g}, and "
                    f"{self._precision.name} explains {self._precision.most:g} at most. Likely it serves another "
                    f"model or precision, does not apply the temperature, or did not take the weights. {self._advice()}"
                )
        return max(gaps)

    def _accept_noise(self, measured: float) -> None:
        before, self._measured = self._measured, max(self._measured, measured)
        if before <= self._precision.margin / 2 < measured:
            log.warning(
                "The per-step proof is weak: engine and learner already differ by %.2g in %s, so only a "
                "sync/logprob_gap over %.2g stops the run, and a lost update may stay below that. "
                "Sample and train in a higher precision, or watch that metric for a climb.",
                measured,
                self._precision.name,
                self.bound,
            )

    async def _find_scale(self, group: Group, original: list[float], noise: float) -> float:
        """The gentlest perturbation whose effect is so large that the original weights could not match it."""
        for scale in (scale for scale in SCALES if scale >= min(noise, 0.14)):
            async with self._policy.perturbed(scale):
                effect = gap(original, *await self._baseline.score([group]))
            if effect >= EFFECT * noise:
                return scale
        log.warning(
            "The start proof is weak: perturbing the trained weights moves log-probs by only %.2g, against noise of "
            "%.2g. An engine that ignores updates could pass it. Train more layers, or sample in a higher precision.",
            effect,
            noise,
        )
        return scale

    async def _prove_tensors(self, engines: Sequence[Engine]) -> None:
        async with buckets(self._policy, self._spec.dtype, self._settings.bucket_mb) as stream:
            async for bucket in stream:
                answers = await fan_out(engine.differing(bucket) for engine in engines)
                for engine, names in zip(engines, answers, strict=True):
                    if names:
                        listed = ", ".join(names[:3]) + (" and others" if len(names) > 3 else "")
                        raise ProofError(
                            f"{engine.name} does not hold {listed} as sent. Likely it ignored the update, or knows "
                            f"the tensor by another name. {self._advice()}"
                        )

    def _require_match(self, engine: Engine, sent: str, found: float, allowed: float, ignored: bool) -> None:
        if found <= allowed:
            return
        if ignored:
            cause = "It still matches the weights before: it ignored the update, or the adapter was not applied."
        else:
            cause = "It matches neither these weights nor those before: likely a stale prefix cache or a lost tensor."
        raise ProofError(
            f"{engine.name} failed the start proof: after it was sent {sent}, log-probs differ from the learner's "
            f"by {found:.3g}, where {allowed:.3g} is allowed. {cause} {self._advice()}"
        )

    def _advice(self) -> str:
        return f"See its log, or try another route than sync_scheme={self._spec.scheme}."
