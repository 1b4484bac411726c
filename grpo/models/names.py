"""A layer can have three names: in the model that is trained, in the class that its checkpoint names, and in files."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from grpo.models.loading import LOADING

Named = tuple[str, Tensor]
PEFT_PREFIX = "base_model.model."
WRAPPERS = re.compile(r"^((model|language_model|text_model)\.)*")
LAYER = re.compile(r".*?\.\d+\.|.*")


def bare(name: str) -> str:
    """A name without what depends on the class that holds the language model: `layers.0.mlp.up_proj`."""
    return WRAPPERS.sub("", name)


def enclosing_model(model: Any, folder: Path) -> Any:
    """The checkpoint's own class, without weights, if `model` is only its language model, as for Qwen3.5."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if type(config) is type(model.config):
        return None
    kind: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if kind is None:
        return None
    with LOADING, torch.device("meta"):
        return kind._from_config(config)


def names_in(other: Any, names: Iterable[str]) -> dict[str, str]:
    """What another class of the same checkpoint calls each of these modules."""
    known = {bare(name): name for name, _ in other.named_modules()}
    return {name: known[bare(name)] for name in names}


def as_stored(model: Any, tensors: Iterable[Named], enclosing: Any = None) -> Iterator[Named]:
    """Undoes what transformers renamed or fused while loading, such as the experts. Holds one layer at a time."""
    prefix = model.base_model_prefix
    if type(getattr(enclosing, prefix, None)) is type(model):  # as in Llama 4
        return ((f"{prefix}.{name}", tensor) for name, tensor in _reverted(model, tensors))
    return _reverted(model, tensors)


def _reverted(model: Any, tensors: Iterable[Named]) -> Iterator[Named]:
    if getattr(model, "_weight_conversions", None) == []:
        yield from tensors
        return
    for _, layer in itertools.groupby(tensors, key=lambda named: LAYER.findall(named[0])[0]):
        for name, tensor in revert_weight_conversion(model, dict(layer)).items():
            yield name, tensor.contiguous()
