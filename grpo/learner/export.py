"""The one way in which weights leave the learner. On several ranks, every rank must take each tensor."""

import copy
import dataclasses
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
from peft.utils.integrations import dequantize_module_weight
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from grpo.learner.building import ADAPTER, SIDES, as_alpha, lora_layers
from grpo.learner.ranks import whole
from grpo.models.loading import quantization
from grpo.models.names import PEFT_PREFIX, Named, as_stored, names_in
from grpo.models.targets import TOWER, has_experts, leaf

SHARD_BYTES = 2 * 2**30


def merged_weights(model: Any, adapter: bool = True) -> Iterator[Named]:
    """Under the model's own names. LoRA is merged in float32, into a copy."""
    adapted, tied = lora_layers(model) if adapter else {}, set(model.all_tied_weights_keys)
    for path, module in model.named_modules():
        if ".lora_" in path:
            continue
        owner = path.removesuffix(".base_layer")
        buffers = [
            item for item in module.named_buffers(recurse=False) if item[0] not in module._non_persistent_buffers_set
        ]
        for kind, tensor in [*module.named_parameters(recurse=False), *buffers]:
            name = f"{owner}.{kind}".lstrip(".")
            if name in tied:
                continue
            value = dequantize_module_weight(module) if hasattr(tensor, "quant_state") else whole(tensor)
            if kind == "weight" and owner in adapted:
                value = value.float() + _delta(adapted[owner])
            yield name, value.contiguous()


def _delta(layer: Any) -> Tensor:
    delta = whole(layer.lora_B[ADAPTER].weight) @ whole(layer.lora_A[ADAPTER].weight) * layer.scaling[ADAPTER]
    return delta.T if layer.fan_in_fan_out else delta


def adapter_weights(model: Any) -> dict[tuple[str, str], Tensor]:
    """By layer and side."""
    return {
        (name, side): whole(getattr(layer, side)[ADAPTER].weight).cpu()
        for name, layer in lora_layers(model).items()
        for side in SIDES
    }


def write_adapter(
    tensors: dict[tuple[str, str], Tensor], config: peft.LoraConfig, hosts: Sequence[Any], folder: Path
) -> None:
    """peft finds a layer only by its exact name, so the file has each tensor under its name in each of `hosts`."""
    named: dict[str, Tensor] = {}
    layers: set[str] = set()
    for host in hosts:
        names = names_in(host, {layer for layer, _ in tensors})
        layers.update(names.values())
        for (layer, side), tensor in tensors.items():
            named[f"{PEFT_PREFIX}{names[layer]}.{side}.weight"] = tensor.clone() if len(hosts) > 1 else tensor
    dataclasses.replace(config, target_modules=_shortest(layers, hosts)).save_pretrained(str(folder))
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})


def _shortest(layers: set[str], hosts: Sequence[Any]) -> list[str]:
    """Such as q_proj, unless peft would take that to mean more layers, or the experts."""
    leaves = set(map(leaf, layers))
    meant = {name for host in hosts for name, _ in host.named_modules() if leaf(name) in leaves}
    return sorted(leaves if meant == layers and not has_experts(hosts[0]) else layers)


def without_rslora(config: peft.LoraConfig) -> peft.LoraConfig:
    """The same scale as a plain alpha, for engines: SGLang ignores `use_rslora`."""
    alpha = config.lora_alpha * math.sqrt(config.r) if config.use_rslora else config.lora_alpha
    return dataclasses.replace(config, lora_alpha=as_alpha(alpha), use_rslora=False)


def write_model(model: Any, tensors: Iterable[Named], dtype: torch.dtype, folder: Path, enclosing: Any = None) -> None:
    """As `save_pretrained` would, but holding one shard at a time.

    With `enclosing`, the result is a model of that class, whose other parts are copied from its checkpoint.
    """
    if enclosing is not None and not quantization(enclosing.config):
        tensors = itertools.chain(as_stored(model, tensors, enclosing), _towers(enclosing))
        config = copy.deepcopy(enclosing.config)
    else:
        tensors, config = as_stored(model, tensors), copy.deepcopy(model.config)
    for part in filter(None, [config, *(getattr(config, name) for name in config.sub_configs)]):
        part.dtype = dtype
        vars(part).pop("quantization_config", None)
    config.save_pretrained(folder)
    (folder / "generation_config.json").write_text(model.generation_config.to_json_string())
    files: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_shards(tensors, dtype), 1):
        save_file(shard, folder / f"model-{number:05}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(shard, f"model-{number:05}.safetensors")
        size += sum(tensor.nbytes for tensor in shard.values())
    if len(set(files.values())) == 1:
        (folder / "model-00001.safetensors").rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _towers(enclosing: Any) -> Iterator[Named]:
    for path in sorted(Path(enclosing.name_or_path).glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if TOWER.search(name) or name.startswith("mtp.")]  # noqa: SIM118
            yield from ((name, file.get_tensor(name)) for name in names)


def _shards(tensors: Iterable[Named], dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if size >= SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype)
        size += shard[name].nbytes
    yield shard
