"""A training step against TRL's, on the same work."""

import json
import statistics
from argparse import ArgumentParser, Namespace
from pathlib import Path

from benchmarks import limit, work
from benchmarks.report import spread, table
from benchmarks.trainers import TRL, WARM_UP, overrides_for, run_ours, run_trl

SHAPES = {
    "addition": lambda options: work.addition(),
    "gsm8k": lambda options: work.gsm8k(options.gsm8k),
    "0.5b": lambda options: work.synthetic("0.5b", 8, 8, 256, 256, "bfloat16"),
    "7b": lambda options: work.synthetic("7b", 4, 8, 256, 256, "bfloat16"),
}
MICRO_BATCHES = {"addition": [32, 8], "gsm8k": [16, 4], "0.5b": [32, 16], "7b": [8, 4]}  # TRL's faster one counts
LOCAL_GSM8K = work.ROOT / "../shared/data/gsm8k_train.jsonl"


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, help="default: addition gsm8k; on a GPU, 0.5b 7b")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one of warm-up")
    parser.add_argument("--gsm8k", type=Path, default=LOCAL_GSM8K if LOCAL_GSM8K.exists() else None, help="a file")
    parser.add_argument("--no-trl", action="store_true", help="time grpo alone, where TRL cannot be installed")
    parser.add_argument("--trl-micro-batches", type=int, nargs="+", help="samples in each of TRL's forward passes")
    parser.add_argument("--trl-config", type=json.loads, default={}, help="further keys of GRPOConfig, as JSON")


def measure(options: Namespace) -> str:
    import torch

    rows, verdicts = [], []
    for name in options.shapes or (["0.5b", "7b"] if torch.cuda.is_available() else ["addition", "gsm8k"]):
        shape = SHAPES[name](options)
        ours = run_ours(f"grpo {name}", overrides_for(shape, options.steps))
        rivals = {}
        for size in [] if options.no_trl else options.trl_micro_batches or MICRO_BATCHES[name]:
            trainer, settings = f"TRL {TRL}, micro-batch {size}", {"micro_batch": size, "config": options.trl_config}
            rivals[trainer] = run_trl(f"{trainer} {name}", shape, WARM_UP + options.steps, settings)
        rate = limit.best_rate(shape.dtype)
        for trainer, result in [("grpo", ours), *rivals.items()]:
            steps = result.values("time/step")
            rows.append(
                {
                    "Shape": shape,
                    "Trainer": trainer,
                    "Step, s": spread(steps),
                    "Tokens a step": round(statistics.fmean(result.values("tokens/generated"))),
                    "Peak memory, GB": f"{result.peak:.2f}",
                    "Share of the limit": f"{limit.operations(shape, result) / rate / sum(steps):.0%}",
                    "Start and end, s": round(result.seconds - sum(r.get("time/step", 0) for r in result.records)),
                }
            )
        parts = ", ".join(f"{part} {ours.median(f'time/{part}'):.2f} s" for part in ("rollout", "learn", "sync"))
        if theirs := min(rivals.values(), key=lambda result: result.median("time/step"), default=None):
            speed, memory = theirs.median("time/step") / ours.median("time/step"), ours.peak / theirs.peak
            parts = f"{speed:.1f} times as fast as TRL's best, in {memory:.0%} of its memory ({parts})"
        verdicts.append(f"- {shape.name}: {parts}. The limit is at {rate / 1e9:,.0f} GFLOP/s.")
    return table(rows) + "\n\n" + "\n".join(verdicts)
