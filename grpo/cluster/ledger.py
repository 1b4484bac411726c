"""What a folder remembers of its launches: each point's name, its settings and its Slurm job."""

import hashlib
import json
import pprint
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from grpo.config.keys import at, earlier_default, leaves
from grpo.config.schema import Config
from grpo.errors import UserError
from grpo.setting import Rule
from grpo.tracking.redaction import HIDDEN, redact, without_credentials
from grpo.tracking.sweep import by_key

FORMAT = 1


@dataclass(frozen=True)
class Point:
    overrides: Sequence[str]
    config: Config

    @property
    def values(self) -> dict[str, str]:
        return by_key(redact(list(self.overrides)))


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.file = folder / ".launch" / "points.json"
        saved: dict[str, Any] = json.loads(self.file.read_text()) if self.file.exists() else {"format": FORMAT}
        if saved["format"] != FORMAT:
            raise UserError(f"{self.file} has format {saved['format']}, not {FORMAT}. Use the grpo that wrote it.")
        self.swept: list[str] = saved.get("swept", [])
        self.settings: dict[str, dict[str, str]] = saved.get("settings", {})  # digests, as values may be secret
        self.jobs: dict[str, str] = saved.get("jobs", {})

    def name(self, points: Sequence[Point]) -> dict[str, Point]:
        """Names points by the overrides that vary. One that is known keeps its folder, whatever varies now."""
        for key in points[0].values:
            if key not in self.swept and len({point.values.get(key) for point in points}) > 1:
                self.swept.append(key)
        named: dict[str, Point] = {}
        for point in points:
            name = _folder_name([f"{key}={point.values[key]}" for key in self.swept if key in point.values])
            if name not in self.settings:
                accepted, free = _accepted(point.config), (old for old in self.settings if old not in named)
                twins = (old for old in free if not any(self._differing(old, accepted)))
                name = next(twins, name)
            if name in named:
                hidden = any(HIDDEN in value for value in point.values.values())
                advice = " A key that is named like a secret cannot tell points apart: rename it." * hidden
                raise UserError(f"The point {name} occurs twice in the sweep. Give each value once.{advice}")
            named[name] = point
        return named

    def changes(self, name: str, config: Config) -> dict[str, Rule]:
        """The keys in which `config` differs from the one launched under this name."""
        differing = set(self._differing(name, _accepted(config))) if name in self.settings else set()
        return {key: rule for key, _, rule in leaves(config) if key in differing}

    def _differing(self, name: str, accepted: dict[str, set[str | None]]) -> Iterator[str]:
        return (key for key, digests in accepted.items() if self.settings[name].get(key) not in digests)

    def has_first_defaults(self) -> bool:
        return all(it.get("defaults_version") in (None, _digest("1")) for it in self.settings.values())

    def enter(self, name: str, config: Config) -> None:
        self.settings[name] = _digests(config)

    def save(self) -> None:
        draft = self.file.with_suffix(".tmp")
        draft.write_text(
            json.dumps({"format": FORMAT, "swept": self.swept, "settings": self.settings, "jobs": self.jobs})
        )
        draft.replace(self.file)


@contextmanager
def locked_ledger(folder: Path) -> Iterator[Ledger]:
    (folder / ".launch").mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".launch" / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another command is launching runs in {folder}. Wait for it, or use another folder.") from None
    try:
        yield Ledger(folder)
    finally:
        lock.release()


def _digests(config: Config) -> dict[str, str]:
    """Without credentials, which may change."""
    tree = without_credentials(asdict(config))
    keys = [key for key, _, _ in leaves(config) if not key.startswith(("cluster.", "mlflow."))]
    return {key: _digest(pprint.pformat(at(tree, key), width=sys.maxsize)) for key in keys}  # mappings are sorted


def _accepted(config: Config) -> dict[str, set[str | None]]:
    """For each key, what a ledger may hold for the same value. None is a point that is older than the key."""
    digests, accepted = _digests(config), {}
    for key, value, _ in leaves(config):
        if key in digests:
            as_first_released = _digest(repr(value))  # unsorted, and with the credentials left in
            accepted[key] = {digests[key], as_first_released, *[None] * (value == earlier_default(key, value))}
    return accepted


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _folder_name(overrides: list[str]) -> str:
    """A name that had to be altered gets a digest, so that different points never share a folder."""
    wanted = ",".join(overrides) or "run"
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]", "_", wanted)[:180]
    return safe if safe == wanted else f"{safe}-{_digest(wanted)}"
