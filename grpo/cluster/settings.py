"""The `cluster` section. Most of its keys speak to Slurm only."""

import re
from dataclasses import dataclass
from typing import Any

from grpo.errors import UserError
from grpo.setting import setting


def site(default: Any, explanation: str, **limits: Any) -> Any:
    """Where a run happens is no part of the experiment."""
    return setting(default, explanation, may_change=True, **limits)


@dataclass
class ClusterSettings:
    name: str = site("local", "Where runs are started.", choices=("local", "slurm"))
    share_devices: bool = site(False, "Make engine and learner take turns on the same devices, even if both would fit.")
    partition: str | None = site(None, "Slurm's partition; null is the site's default.")
    account: str | None = site(None, "The Slurm account to charge.")
    qos: str | None = site(None, "Slurm's quality of service.")
    constraint: str | None = site(None, "The features that nodes must have.")
    nodes: int = site(1, "Slurm nodes per run.", at_least=1)
    gpus_per_node: int = site(1, "GPUs on each Slurm node; 0 trains on CPUs.", at_least=0)
    cpus_per_task: int = site(4, "CPUs that Slurm gives each learner rank; servers share them.", at_least=1)
    mem_gb: int | None = site(None, "Memory on each Slurm node; null is the site's default.", at_least=1)
    timeout_min: int = site(240, "Slurm's time limit. A run that needs longer saves and is requeued.", at_least=1)
    warning_seconds: int | None = site(
        None, "How long before the time limit a run saves; null is a quarter of the limit, up to 300.", at_least=1
    )
    max_parallel: int = site(8, "The most points of a sweep that Slurm runs at once.", at_least=1)
    setup: list[str] = setting([], "Shell lines to run first in each Slurm job.", may_change=True)
    sbatch: dict[str, Any] = setting({}, "Further sbatch options, such as {exclude: node7}.", may_change=True)
    wait: bool = site(True, "Wait for the Slurm jobs and report on them; they run on either way.")
    gpu_type: str | None = site(None, "The kind of GPU to ask Slurm for, as the site names it, such as h100.")
    gpu_memory_gb: float | None = site(
        None, "One GPU's memory, for planning where there is none; null asks the device or Slurm.", above=0
    )
    check_memory: bool = site(True, "Refuse a run that cannot fit in memory; false launches it anyway.")

    def check(self) -> None:
        if self.warning_seconds and self.warning_seconds >= self.timeout_min * 60:
            raise UserError(
                f"cluster.warning_seconds={self.warning_seconds} leaves no time to train within "
                f"cluster.timeout_min={self.timeout_min}. Lower the first or raise the second."
            )
        if self.gpu_type is not None and not re.fullmatch(r"[\w.-]+", self.gpu_type):
            raise UserError(
                f"cluster.gpu_type={self.gpu_type} must be one name, such as h100. `sinfo -o %G` lists them."
            )
        if self.name == "local":
            for key in ("partition", "account", "qos", "constraint", "nodes", "gpu_type"):
                if getattr(self, key) != getattr(ClusterSettings, key):
                    raise UserError(f"cluster.{key} is for Slurm, and this run would be local. Add cluster=slurm.")
