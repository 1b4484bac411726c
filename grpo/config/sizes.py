"""Refusing sizes that no machine could hold, before anything tries to allocate them."""

from grpo.config.keys import leaves
from grpo.config.schema import Config
from grpo.errors import UserError

MOST_SAMPLES = 2**22  # of a step or an evaluation, which the first rank holds all at once
MOST_PROCESSES = 2**14
FEW_PROMPTS = 64
LARGEST = {
    "lora.rank": 2**14,
    "inference_model.max_tokens": 10**8,
    "task.max_episode_tokens": 10**8,
    "task.reward_concurrency": MOST_SAMPLES,
    "train.passes_per_batch": MOST_SAMPLES,
    "train_model.num_devices": MOST_PROCESSES,
    "inference_model.num_replicas": MOST_PROCESSES,
    "inference_model.tensor_parallel_size": MOST_PROCESSES,
    "cluster.nodes": MOST_PROCESSES,
    "cluster.gpus_per_node": 2**10,
}


def check_sizes(config: Config) -> None:
    for key, value, _ in leaves(config):
        if key in LARGEST and isinstance(value, int) and value > LARGEST[key]:
            raise UserError(f"{key}={value} is more than any machine can hold. It must be at most {LARGEST[key]}.")
    train, evaluation = config.train, config.eval
    _check_samples(
        train.prompts_per_step * train.group_size,
        f"train.prompts_per_step={train.prompts_per_step} with train.group_size={train.group_size}",
    )
    # eval.max_prompts is only a cap, which may be far above the number of prompts that there are.
    prompts = min(evaluation.max_prompts or FEW_PROMPTS, FEW_PROMPTS)
    _check_samples(prompts * evaluation.samples, f"eval.samples={evaluation.samples}")


def _check_samples(count: int, cause: str) -> None:
    if count > MOST_SAMPLES:
        raise UserError(
            f"{cause} asks for {count:,} samples at once, which no machine can hold. "
            f"Keep that to at most {MOST_SAMPLES:,}."
        )
