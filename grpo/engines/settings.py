"""The `inference_model` section."""

from dataclasses import dataclass, field
from typing import Any

from grpo.setting import setting

UNPLANNED_UTILIZATION = 0.5  # stands in for gpu_memory_utilization=null where no memory plan has chosen a value


@dataclass
class BackendSettings:
    _target_: str = setting("???", "The backend's class, called with the `inference_model` section.")
    name: str = setting("???", "The backend's name in messages and records.")
    schemes: list[str] = setting([], "The sync schemes that it can receive, cheapest first.", may_change=True)
    quantizations: list[str] = setting([], "The values of inference_model.quantization it offers.", may_change=True)
    embedded: bool = setting(False, "Whether it runs inside the trainer's process, on the learner's device.")
    options: dict[str, Any] = setting({}, "Free-form settings for a backend of your own.")


@dataclass
class ServerSettings(BackendSettings):
    python: str | None = setting(None, "The Python of an environment that has the engine.", may_change=True)
    urls: list[str] = setting([], "Running servers to attach to, instead of starting any.", may_change=True)
    extra_args: list[str] = setting([], "Further command-line flags for the server.", may_change=True)
    timeout_s: float = setting(1800.0, "The deadline of a server's start, and of each call.", above=0, may_change=True)
    ping_timeout_s: float = setting(
        60.0, "A server that is silent for this long counts as frozen.", above=0, may_change=True
    )


@dataclass
class InferenceSettings:
    backend: BackendSettings = field(default_factory=BackendSettings)
    max_tokens: int = setting(16, "The most tokens sampled in one turn.", at_least=1)
    temperature: float = setting(1.0, "The temperature of training samples, and of the learner's log-probs.", above=0)
    dtype: str = setting(
        "auto", "The engine's precision; auto follows the learner.", choices=("auto", "float32", "bfloat16")
    )
    quantization: str | None = setting(None, "Quantize the engine's weights at each update.", choices=("fp8", "int8"))
    num_replicas: int = setting(1, "How many servers generate.", at_least=1, may_change=True)
    tensor_parallel_size: int = setting(1, "GPUs per server.", at_least=1, may_change=True)
    gpu_memory_utilization: float | None = setting(
        None,
        "The share of its GPUs' memory that an engine takes; null is what the learner leaves free.",
        above=0,
        at_most=1,
        may_change=True,
    )
    enable_prefix_caching: bool = setting(True, "Let servers reuse a prompt's cache.", may_change=True)
    max_restarts: int = setting(3, "How often each failed server is started again.", at_least=0, may_change=True)
