"""Defaults that follow from other keys. They apply only where neither the user nor an experiment set a value."""

import json
from collections.abc import Collection
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

FULL_TRAINING_LR = 1e-6


def lower_the_rate(config: DictConfig, set_keys: Collection[str]) -> list[str]:
    """The schema's rate suits an adapter, and would wreck a model whose weights are all trained."""
    if "optimizer.lr" in set_keys or OmegaConf.select(config, "lora.rank", throw_on_resolution_failure=False) != 0:
        return []
    OmegaConf.update(config, "optimizer.lr", FULL_TRAINING_LR)
    return [f"All weights are trained, so optimizer.lr defaults to {FULL_TRAINING_LR}."]


def follow_the_adapter(config: DictConfig, set_keys: Collection[str]) -> list[str]:
    """Takes the rank and alpha of lora.init_from. The learner refuses an adapter that cannot be read."""
    name = OmegaConf.select(config, "lora.init_from", throw_on_resolution_failure=False)
    unset = {key: theirs for key, theirs in (("lora.rank", "r"), ("lora.alpha", "lora_alpha")) if key not in set_keys}
    adapter = _adapter_config(name) if name else {}
    for key, theirs in unset.items():
        if isinstance(value := adapter.get(theirs), int | float) and value > 0:
            OmegaConf.update(config, key, value)
    made_for = str(adapter.get("base_model_name_or_path") or "")
    model = str(OmegaConf.select(config, "model.name", throw_on_resolution_failure=False))
    if made_for and Path(made_for).name.lower() != Path(model).name.lower():
        return [f"Warning: lora.init_from was made for {made_for}. Check that model.name={model} is the same model."]
    return []


def _adapter_config(name: str) -> dict:
    file = Path(name).expanduser() / "adapter_config.json"
    try:
        if not file.parent.is_dir():
            from huggingface_hub import hf_hub_download  # late: few runs need it

            file = Path(hf_hub_download(name, file.name))
        found = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}
