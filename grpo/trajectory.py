"""The nouns that every folder shares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Metrics = dict[str, float]


@dataclass(frozen=True)
class Prompt:
    """One problem, tokenized once."""

    ids: list[int]
    content: str | list[Message] = ""  # what rewards receive as the prompt
    columns: Mapping[str, Any] = field(default_factory=dict)  # the rest of its row, for the rewards
    index: int = 0  # its row in its split
    turn_start: str = ""  # the end of the prompt that belongs to the model's turn, which may open its reasoning


@dataclass(frozen=True)
class Parts:
    """A model's turn, split in two."""

    reasoning: str
    answer: str  # empty if the reasoning never ends
    well_formed: bool  # the turn begins with one thought, which is opened and closed


@dataclass
class Trajectory:
    """Everything after the prompt: sampled tokens, and between turns the environment's."""

    ids: list[int]
    sampled: list[bool]  # one per id; only sampled tokens are trained on
    logprobs: list[float]  # the engine's, one per sampled token
    versions: list[int]  # of the weights that sampled it, one per sampled token
    truncated: bool = False  # ended by a token limit, not by the model or the environment
    text: str = ""  # for people to read; never encoded again
    completion: str | list[Message] = ""  # what rewards receive, in the form of the prompt's content
    rewards: dict[str, float | None] = field(default_factory=dict)  # by name, before weighting
    reward: float | None = None  # None leaves the sample out of its group's baseline and of the loss
    extras: dict[str, str] = field(default_factory=dict)  # what rewards asked to have recorded
    parts: Parts | None = None  # of the model's last turn


@dataclass
class Group:
    """The samples of one prompt, which share a baseline."""

    prompt: Prompt
    trajectories: list[Trajectory]


def wording(content: str | list[Message]) -> str:
    """Equal for prompts that differ only in case or spacing."""
    text = content if isinstance(content, str) else " ".join(str(message["content"]) for message in content)
    return " ".join(text.casefold().split())
