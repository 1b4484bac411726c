"""The `task` section."""

import math
from dataclasses import dataclass
from typing import Any

from grpo.errors import UserError
from grpo.setting import setting

REPLY_TOKENS = 256  # in the default budget of an episode, for each reply of the environment


@dataclass
class TaskSettings:
    _target_: str = setting("???", "The function that gives the task's rows, called with this section and the seed.")
    name: str = setting("???", "The task's name in records.")
    # Data may move between a run and its resume: the task's fingerprint notices if the rows changed.
    train_data: str | None = setting(
        None, "A file, a folder, or a Hub name as owner/name[:subset[:split]][@revision].", may_change=True
    )
    eval_data: str | None = setting(None, "Like train_data; null holds out a seeded part of that.", may_change=True)
    holdout: float = setting(
        0.1, "The share held out without eval_data, up to 2,000 distinct prompts.", above=0, at_most=0.9
    )
    data_seed: int = setting(0, "Seeds generated problems and the held-out part, so all seeds share them.", at_least=0)
    prompt_field: str = setting("prompt", "The column with the prompt, dotted when nested.")
    answer_field: str | None = setting("answer", "The column that rewards receive as `answer`, dotted when nested.")
    system_prompt: str | None = setting(None, "A system message to put before each prompt, in place of its own.")
    prompt_template: str = setting("{prompt}", "Text around each prompt; {name} stands for that column.")
    chat: bool = setting(True, "Use the model's chat template, if it has one; false sends plain text.")
    as_messages: bool = setting(False, "Give rewards chat messages even where a row's prompt is text.")
    last_reply: str | None = setting(
        None,
        "For a row that ends in an assistant message: continue it, or drop it and answer anew. null continues, "
        "with a warning.",
        choices=("continue", "drop"),
    )
    template_args: dict[str, Any] = setting({}, "Arguments of the chat template, such as enable_thinking.")
    max_prompt_tokens: int = setting(1024, "Longer prompts are dropped and counted, never cut.", at_least=1)
    shuffle: bool = setting(True, "Take the training prompts in a new seeded order in each epoch.")
    rewards: list[Any] = setting(
        [], "Each is package.module.fn, path/to/file.py:fn, a _target_ mapping, or a reward model's name or folder."
    )
    reward_weights: list[float] | None = setting(None, "One weight per reward; null is 1 for each.")
    reward_timeout: float = setting(60.0, "Seconds for one reward on one group.", above=0, may_change=True)
    reward_concurrency: int = setting(4, "The most calls at once, for each reward.", at_least=1, may_change=True)
    reward_retries: int = setting(1, "How often a failed reward call is repeated.", at_least=0, may_change=True)
    reward_errors: str = setting(
        "stop",
        "A reward that still fails stops the run, or its sample counts as missing.",
        choices=("stop", "missing"),
        may_change=True,
    )
    in_process: bool = setting(
        False, "Call rewards and tools in the trainer itself, with no time limit, for a debugger.", may_change=True
    )
    max_turns: int = setting(1, "The most model turns; without tools or an environment, tries.", at_least=1)
    max_episode_tokens: int | None = setting(
        None, "The most tokens after the prompt; null is max_tokens per turn and 256 per reply.", at_least=1
    )
    tools: list[str] = setting([], "Functions that the model may call, named like rewards.")
    tool_timeout: float = setting(10.0, "Seconds for a tool call or an environment's step.", above=0, may_change=True)
    environment: Any = setting(None, "A class that answers each model turn: its name, or a _target_ mapping.")
    options: dict[str, Any] = setting({}, "Settings of a generated task, or of a task of your own.")

    def episode_tokens(self, max_tokens: int) -> int:
        """The most tokens that can follow a prompt, if one turn has up to `max_tokens`."""
        return self.max_episode_tokens or self.max_turns * max_tokens + (self.max_turns - 1) * REPLY_TOKENS

    def check(self) -> None:
        """Refuses mistakes across fields. Reads no file and imports none of the user's code."""
        if self._target_ == "grpo.tasks.data.rows" and not self.train_data:
            raise UserError(f"task={self.name} needs data: set task.train_data to a file or a Hub name.")
        if not self.rewards and not self.environment:
            raise UserError("task.rewards is empty. Name one, such as task.rewards=[my_rewards.py:is_correct].")
        for key, items in ("rewards", self.rewards), ("environment", filter(None, [self.environment])):
            for item in items:
                if not isinstance(item.get("_target_") if isinstance(item, dict) else item, str):
                    raise UserError(
                        f"task.{key}: {item!r} must be package.module.name, file.py:name or have a _target_."
                    )
        weights = self.reward_weights
        if weights is not None and (len(weights) != len(self.rewards) or not all(map(math.isfinite, weights))):
            raise UserError(f"task.reward_weights={weights} needs a number for each of {len(self.rewards)} rewards.")
        if self.tools and self.environment:
            raise UserError("task.tools and task.environment exclude each other. Call the tools from your environment.")
        if self.tools and self.max_turns < 2:
            raise UserError("task.tools needs task.max_turns of 2 or more, so that the model sees a tool's result.")
        if "{" not in self.prompt_template:
            raise UserError("task.prompt_template needs {prompt}, which stands for each row's prompt.")
