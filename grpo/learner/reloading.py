"""The proof that a folder of weights, loaded by plain transformers and peft, is the learner's policy.

The second model stays in host memory, mapped from its files where the types agree, and visits the device a layer at a
time. Log-probs show a wrong config or name; tensors are compared too, since a small update hides in bfloat16's noise.
"""

import copy
import random
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from torch import Tensor

from grpo.errors import UserError
from grpo.learner.building import ADAPTER, lora_layers
from grpo.learner.export import adapter_weights, merged_weights
from grpo.learner.network import Network
from grpo.learner.samples import flatten
from grpo.models.loading import LOADING, load_model
from grpo.models.names import PEFT_PREFIX, Named, bare, enclosing_model
from grpo.models.targets import has_no_effect
from grpo.trajectory import Group, Prompt, Trajectory

CPU = torch.device("cpu")
PROMPT_TOKENS, SCORED_TOKENS = 8, 32
MOST_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.3}  # the mean difference in log-prob that rounding explains
SAMPLED_VALUES = 256  # of each tensor of a whole model


class Differs(Exception):
    """Completes the sentence "Loaded the plain way, ..."."""


def probe(vocab_size: int) -> Group:
    """Random tokens, so that every weight matters, from between the special ones at a vocabulary's ends."""
    ids = random.Random(0).choices(range(vocab_size // 16, vocab_size * 3 // 4), k=PROMPT_TOKENS + SCORED_TOKENS)
    scored = Trajectory(ids[PROMPT_TOKENS:], [True] * SCORED_TOKENS, [0.0] * SCORED_TOKENS, [0] * SCORED_TOKENS)
    return Group(Prompt(ids[:PROMPT_TOKENS]), [scored])


def adapter_marks(model: Any) -> dict[str, Tensor]:
    """What two adapters must agree in, under names that no class changes. A collective, if the model is sharded."""
    marks = {f"{bare(name)}.{side}": tensor.float() for (name, side), tensor in adapter_weights(model).items()}
    for name, layer in lora_layers(model).items():
        marks[f"the scale of {bare(name)}"] = torch.tensor(float(layer.scaling[ADAPTER]))
    return {name: mark for name, mark in marks.items() if not has_no_effect(name)}


def model_marks(model: Any) -> dict[str, Tensor]:
    """The same for a whole model, with LoRA merged: a few values of each tensor."""
    return _sampled(merged_weights(model))


def host_of(adapter: Path, hosts: Sequence[Any]) -> Any:
    """The one of these models on which most of the adapter's names are found."""
    layers = {
        key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in peft.load_peft_weights(str(adapter), "cpu")
    }
    return max(hosts, key=lambda host: len(layers & dict(host.named_modules()).keys()))


def _sampled(tensors: Iterable[Named]) -> dict[str, Tensor]:
    return {
        bare(name): tensor.detach().flatten()[:: tensor.numel() // SAMPLED_VALUES | 1].to(CPU, torch.float32, copy=True)
        for name, tensor in tensors
    }


@dataclass
class Expectation:
    """What the learner says of itself. Its methods need no other rank, and raise `Differs`."""

    network: Network
    logprobs: list[float]  # of the probe
    marks: dict[str, Tensor]

    def check_model(self, folder: Path) -> None:
        """As a causal language model, and as the class that its config names, if that is another."""
        enclosing = enclosing_model(self.network.model, folder)
        for kind in [None] if enclosing is None else [None, type(enclosing)]:
            with _loading():
                model = load_model(folder, torch.float32, CPU, kind)
            found = _sampled(model.state_dict().items())
            self._compare_marks({name: mark for name, mark in found.items() if name in self.marks})
            self._compare_logprobs(model)

    def check_adapter(self, folder: Path, base: Path, hosts: Sequence[Any]) -> None:
        """On the checkpoint in `base`, loaded as the class of each of `hosts`."""
        own, dtype = self.network.model, self.network.dtype
        for host in hosts:
            if getattr(own, "is_loaded_in_4bit", False):
                model = _dequantized_base(own, dtype, host)
            else:
                model = load_model(base, dtype, CPU, None if host is own else type(host))
            with _loading(), LOADING, warnings.catch_warnings(action="ignore"):
                peft.PeftModel.from_pretrained(model, str(folder), torch_device="cpu")  # changes `model`
            self._compare_marks(adapter_marks(model))
            self._compare_logprobs(model)

    def _compare_marks(self, found: dict[str, Tensor]) -> None:
        for name in sorted(found.keys() | self.marks.keys()):
            if not (name in found and name in self.marks and torch.equal(found[name], self.marks[name])):
                raise Differs(f"it differs from the learner in {name}")

    @torch.no_grad()
    def _compare_logprobs(self, model: Any) -> None:
        network = self.network
        _run_on(network.device, model.eval())
        unpacked = Network(model, network.dtype, network.device, network.temperature)  # the model's own forward pass
        found = unpacked(flatten([probe(network.vocab_size)]))[0]
        gap = (found.cpu() - torch.tensor(self.logprobs)).abs().mean().item() * min(1, network.temperature)
        if not gap <= MOST_GAP[network.dtype]:
            raise Differs(f"its log-probs differ from the learner's by {gap:.3g}")


def _run_on(device: torch.device, model: Any) -> None:
    """Each decoder layer is on the device only while it runs. The rest stays there, since it may be read anywhere."""
    kinds = {kind for module in model.modules() for kind in getattr(module, "_no_split_modules", None) or ()}
    layers = [module for module in model.modules() if type(module).__name__ in kinds]
    homes = {tensor: tensor.data for tensor in [*model.parameters(), *model.buffers()]}

    def move(tensors: Iterable[Tensor], target: torch.device) -> None:
        for tensor in tensors:
            tensor.data = homes[tensor].to(target)

    move(homes.keys() - {tensor for layer in layers for tensor in layer.parameters()}, device)
    for layer in layers:
        layer.register_forward_pre_hook(lambda layer, _: move(layer.parameters(), device))
        layer.register_forward_hook(lambda layer, *_: move(layer.parameters(), CPU))


@contextmanager
def _loading() -> Iterator[None]:
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except (UserError, ValueError, RuntimeError, SafetensorError) as error:
        reason = str(error).removeprefix("model.name: ").partition("\n")[0].rstrip(".")
        raise Differs(f"it fails to load ({reason})") from None


def _dequantized_base(model: Any, dtype: torch.dtype, host: Any) -> Any:
    """The base of a QLoRA model, in host memory: its adapter is right only on these rounded weights."""
    config = copy.deepcopy(host.config)
    vars(config).pop("quantization_config", None)
    weights = {name: tensor.to(CPU) for name, tensor in merged_weights(model, adapter=False)}
    if host is not model:  # its other parts have no effect on text
        own = {bare(name): tensor for name, tensor in weights.items()}
        weights = {
            name: own[bare(name)] if bare(name) in own else torch.zeros_like(tensor, device=CPU)
            for name, tensor in host.named_parameters()
        }
    with LOADING:
        return type(host).from_pretrained(
            None, config=config, state_dict=weights, dtype=dtype, attn_implementation="eager"
        )
