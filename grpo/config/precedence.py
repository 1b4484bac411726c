"""Which file's value counts: a group that the command line chooses wins over the experiment.

Hydra merges an experiment after the groups' options, so the experiment's keys would cancel the choice. The keys in
which that group's options differ are therefore left out of the experiment before the merge.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import yaml
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from grpo.config.keys import declared

Key = tuple[Any, ...]  # the names that lead to a value; one in a free-form mapping may itself hold a dot
Values = dict[Key, Any]
Options = dict[tuple[Any, ...], list[Values]]  # what a group's options set, by the group and the other choices
TASK_DATA, TASK_REWARDS = ("task", "train_data"), ("task", "rewards")
MODEL_NAME, MODEL_REVISION = ("model", "name"), ("model", "revision")


@dataclass
class Layer:
    """One of the files and schemas that Hydra merges."""

    default: ResultDefault
    group: str | None  # whose option it belongs to; None for experiments and main configs
    values: Values
    dropped: set[Key] = field(default_factory=set)

    @property
    def is_schema(self) -> bool:
        return str(self.default.config_path).startswith("schema/")

    def kept(self) -> dict[Any, Any]:
        tree: dict[Any, Any] = {}
        for key, value in self.values.items():
            if key not in self.dropped:
                branch = tree
                for name in key[:-1]:
                    branch = branch.setdefault(name, {})
                branch[key[-1]] = value
        return tree


class Layers:
    """The layers that one command composes."""

    def __init__(
        self,
        repo: IConfigRepository,
        config_name: str | None,
        typed: list[str],
        read: Callable[[ResultDefault], Values],
        known: Options,  # filled in here, so that a sweep's points need not each read every option
    ) -> None:
        self._repo, self._config_name, self._read, self._known = repo, config_name, read, known
        self._overrides = [it for it in OverridesParser.create().parse_overrides(typed) if not it.is_sweep_override()]
        self.all = self._layers(self._overrides)
        groups = {layer.group for layer in self.all}
        self._chosen = {
            it.key_or_group: it for it in self._overrides if it.key_or_group in groups and isinstance(it.value(), str)
        }

    def let_choices_win(self) -> list[str]:
        """Drops the keys that would cancel a chosen group, and says which of them made a difference."""
        notes = []
        for group, choice in self._chosen.items():
            section = tuple(group.split("."))
            # Another group's option may set keys here, as a task does with max_tokens, but keeps those elsewhere.
            rivals = [
                (layer, key)
                for layer in self.all
                for key in layer.values
                if layer.group != group and layer.default.config_path != "schema/Config" and key[:1] != ("hydra",)
                if layer.group is None or _within(key, [section])
            ]
            if not rivals:
                continue
            keys, wanted = self._distinguishing(group), self._defaults() | _merged(self.all, group)
            if group == "task" and _fills_in_file_task(wanted, [key for _, key in rivals]):
                keys = {("task", "_target_"), ("task", "name")}
            pins_revision = group == "model" and any(key == MODEL_REVISION for _, key in rivals)
            if pins_revision and self._model_without(choice) != wanted.get(MODEL_NAME):
                keys.add(MODEL_REVISION)  # it is a commit of the other model
            replaced = {}
            for layer, key in rivals:
                if _within(key, keys):
                    layer.dropped.add(key)
                    replaced[key] = layer.values[key]
            if names := [_dotted(key) for key, value in replaced.items() if wanted.get(key, ...) != value]:
                notes.append(f"{group}={choice.value()} replaces {', '.join(names)} of the experiment.")
        return notes

    def set_keys(self) -> set[str]:
        """The keys that the user or an experiment set, by name or by choosing an option that sets them."""
        found = {
            _dotted(key)
            for layer in self.all
            for key in layer.values.keys() - layer.dropped
            if not layer.is_schema and (layer.default.config_path != "lora/r8" or "lora" in self._chosen)
        }
        return found | {_dotted(key) for it in self._overrides for key, _ in flatten(it.value(), (it.key_or_group,))}

    def _layers(self, overrides: list[Override]) -> list[Layer]:
        listed = create_defaults_list(self._repo, self._config_name, overrides, prepend_hydra=True, skip_missing=True)
        options = {f"{group}/{name}": group for group, name in listed.overrides.known_choices.items()}
        files = {it.config_path: it for it in listed.defaults}
        sections = {key.rpartition(".")[0] for key in declared()}

        def group_of(default: ResultDefault) -> str | None:
            if group := options.get(str(default.config_path)):
                # A group whose options may set anything, and that is no section, holds experiments under any name.
                return group if default.package or group in sections else None
            return group_of(files[default.parent]) if default.parent in files else None

        ours = [it for it in listed.defaults if not str(it.config_path).startswith("hydra/")]
        return [Layer(it, group_of(it), self._read(it)) for it in ours]

    def _defaults(self) -> Values:
        return next((it.values for it in self.all if it.default.config_path == "schema/Config"), {})

    def _model_without(self, choice: Override) -> Any:
        """The model that the files would name if `choice` were not on the command line."""
        layers = self._layers([it for it in self._overrides if it is not choice])
        return [it.values[MODEL_NAME] for it in layers if MODEL_NAME in it.values][-1]

    def _distinguishing(self, group: str) -> set[Key]:
        """The keys in which the group's options differ, and any other that the chosen one sets."""
        choices = [it for it in self._overrides if self._repo.group_exists(it.key_or_group)]
        place = (group, self._config_name, *(it.input_line for it in choices if it.key_or_group != group))
        if place not in self._known:
            self._known[place] = list(self._options(group))
        options = [self._defaults() | values for values in (_merged(self.all, group), *self._known[place])]
        keys = {key for it in self.all if it.group == group and not it.is_schema for key in it.values}
        for option in options:
            keys |= {key for key, value in option.items() if options[0].get(key, ...) != value}
        # One option's entries in a mapping such as task.options mean nothing to another.
        whole = [tuple(name.split(".")) for name in declared() if name.startswith(f"{group}.")]
        keys = {next((mapping for mapping in whole if _within(key, [mapping])), key) for key in keys}
        return keys | ({("task", "reward_weights")} if TASK_REWARDS in keys else set())

    def _options(self, group: str) -> Iterator[Values]:
        for name in self._repo.get_group_options(group):
            other = dataclasses.replace(self._chosen[group], _value=name)
            overrides = [other if it.key_or_group == group else it for it in self._overrides]
            with suppress(HydraException, OmegaConfBaseException, yaml.YAMLError):  # it is refused when it is chosen
                yield _merged(self._layers(overrides), group)


def read_values(config: Container) -> Values:
    return dict(flatten(OmegaConf.to_container(config))) if config else {}


def flatten(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, dict) and value:
        for name, child in value.items():
            yield from flatten(child, (*key, name))
    else:
        yield key, value


def _merged(layers: list[Layer], group: str) -> Values:
    return {key: value for layer in layers if layer.group == group for key, value in layer.values.items()}


def _fills_in_file_task(option: Values, experiment: list[Key]) -> bool:
    """task=file has no data of its own. An experiment that names some is describing that task, not another."""
    from_file = option.get(("task", "_target_")) == "grpo.tasks.data.rows" and not option.get(TASK_DATA)
    return from_file and TASK_DATA in experiment


def _within(key: Key, sections: Collection[Key]) -> bool:
    return any(key[: len(section)] == section for section in sections)


def _dotted(key: Key) -> str:
    return ".".join(map(str, key))
