"""Running the real command on a tiny model."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
REWARD = f"{ROOT}/tests/toy_rewards.py:letters"


def tiny_command(model, folder, *overrides):
    """A run of three small steps, whose reward varies within every group. Later overrides win."""
    settings = [f"model.name={model}", f"hydra.run.dir={folder}", f"task.rewards=[{REWARD}]", "mlflow.enabled=false"]
    settings += ["train.steps=3", "train.prompts_per_step=2", "train.group_size=4", "eval.max_prompts=4"]
    settings += ["inference_model.max_tokens=8", "optimizer.lr=1e-3"]
    return [sys.executable, str(ROOT / "grpo/main.py"), *settings, *overrides]


def train(model, folder, *overrides, ok=True, **options):
    """Runs to the end; the result's `stdout` holds both streams."""
    command = tiny_command(model, folder, *overrides)
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert (done.returncode == 0) == ok, done.stdout
    return done


def grpo(*arguments, **options):
    return subprocess.run(
        [sys.executable, ROOT / "grpo/main.py", *arguments], capture_output=True, text=True, **options
    )


def torchrun(module, *arguments):
    """The command that runs a module on two ranks."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    return [*command, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", module, *arguments]


def read_records(folder, name="metrics"):
    return [json.loads(line) for line in Path(folder, f"{name}.jsonl").read_text().splitlines()]
