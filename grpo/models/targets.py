"""Which layers of a model take an adapter. This depends on its structure alone, so its weights may be absent."""

import re
from collections.abc import Sequence
from typing import Any

from grpo.errors import UserError

# Other subclasses of nn.Linear, such as routers, do more than multiply.
LINEAR = ("Linear", "FastLinear", "FalconLinear", "Conv1D", "Linear4bit")
TOWER = re.compile(r"vision|visual|image|audio|multi_modal")
# Mamba's kernels read these layers' weights instead of calling them, so an adapter there would be passed over.
READ_DIRECTLY = ("dt_proj",)
PEFT_REFUSES_OUT_PROJ = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h")


def has_no_effect(name: str) -> bool:
    """Whether an adapter on this layer, or this tensor of one, leaves the log-probs of text as they are."""
    return bool(TOWER.search(name)) or any(part in READ_DIRECTLY for part in name.split("."))


def is_linear(module: Any) -> bool:
    return type(module).__name__ in LINEAR


def language_layers(model: Any) -> list[str]:
    """What `all-linear` means: the language model's linear layers, without its output layer."""
    skipped = (*READ_DIRECTLY, "out_proj") if model.config.model_type in PEFT_REFUSES_OUT_PROJ else READ_DIRECTLY
    head = model.get_output_embeddings()
    return [
        name
        for name, module in model.named_modules()
        if is_linear(module) and module is not head and not TOWER.search(name) and leaf(name) not in skipped
    ]


def choose_layers(model: Any, targets: str | Sequence[str]) -> list[str]:
    """The full names of the layers that `lora.target_modules` means."""
    return choose_among(language_layers(model), targets, has_experts(model))


def choose_among(layers: Sequence[str], targets: str | Sequence[str], with_experts: bool) -> list[str]:
    if targets == "all-linear":
        return list(layers)
    for target in [targets] if isinstance(targets, str) else targets:
        if isinstance(targets, str) or not any(_ends_with(name, target) for name in layers):
            names = ",".join(dict.fromkeys(map(leaf, layers)))
            experts = " Its experts are no linear layers: only lora=none trains them." if with_experts else ""
            raise UserError(
                f"lora.target_modules: {target!r} is not valid. Use all-linear, or a list from [{names}].{experts}"
            )
    return [name for name in layers if any(_ends_with(name, target) for target in targets)]


def has_experts(model: Any) -> bool:
    """Whether it holds the experts of a layer stacked in one tensor."""
    return any("expert" in name and parameter.dim() == 3 for name, parameter in model.named_parameters())


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _ends_with(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")
