"""Which adapters one server holds, and which of them requests still use."""

import json
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from grpo.errors import UserError


@dataclass(eq=False)
class Adapter:
    version: int
    # Servers cache keys and values by adapter name, so no name is used twice: not even for a version sent again.
    tag: str = field(default_factory=lambda: secrets.token_hex(4))
    users: int = 0
    leaving: bool = False

    @property
    def name(self) -> str:
        return f"policy-{self.version}-{self.tag}"


class Adapters:
    def __init__(self) -> None:
        self.loaded: list[Adapter] = []  # oldest first

    @contextmanager
    def newest(self) -> Iterator[Adapter | None]:
        """Keeps it loaded for as long as the block lasts."""
        if not self.loaded:
            yield None
            return
        adapter = self.loaded[-1]
        adapter.users += 1
        try:
            yield adapter
        finally:
            adapter.users -= 1

    def claim_unused(self) -> list[Adapter]:
        """Those that the caller, and nobody else, is now to unload."""
        unused = [adapter for adapter in self.loaded[:-1] if not adapter.users and not adapter.leaving]
        for adapter in unused:
            adapter.leaving = True
        return unused

    def newest_among(self, names: Iterable[str]) -> int | None:
        known = set(names)
        return next((adapter.version for adapter in reversed(self.loaded) if adapter.name in known), None)


def unserved(engine: str, folder: Path) -> UserError:
    """For a server that has refused the layers of the adapter in `folder`."""
    config = json.loads((folder / "adapter_config.json").read_text())
    layers = ", ".join(sorted({name.rpartition(".")[2] for name in config["target_modules"]}))
    return UserError(
        f"{engine} cannot serve an adapter of rank {config['r']} on all of these layers: {layers}. "
        "Set sync_scheme=disk, which sends merged weights, or name fewer layers in lora.target_modules."
    )
