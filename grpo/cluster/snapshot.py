"""Copying the code and the files that jobs read, so that later edits do not reach them."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from grpo.cluster.protocol import SNAPSHOT, mirror
from grpo.config.schema import Config
from grpo.config.user_code import code_references, users_root
from grpo.errors import UserError
from grpo.tasks.hub import Source
from grpo.tracking.provenance import commit, user_commit

PACKAGE = Path(__file__).resolve().parent.parent
NO_CACHES = shutil.ignore_patterns("__pycache__", ".*")


def take(configs: Sequence[Config], snapshot: Path) -> dict[str, str]:
    """Returns the environment variables under which a process uses the snapshot."""
    shutil.copytree(PACKAGE, snapshot / "code" / "grpo", ignore=NO_CACHES)
    references = {reference for config in configs for reference in code_references(config)}
    files = {Path(found[1]).expanduser() for name in references if (found := re.match(r"(.+\.py):", name))}
    for file in files:
        if not file.is_file():
            raise UserError(f"Nothing was submitted: {file}, which the config names, does not exist. Correct the path.")
    roots, folders = set(), {file.parent for file in files}
    for parts in (re.split("[.:]", name) for name in references if ".py:" not in name):
        if root := users_root(parts[0]):
            roots.add(root)
            folders |= {root.joinpath(*parts[:depth]) for depth in range(len(parts))}
    for folder in folders and folders | {Path.cwd()}:  # any of the user's code may import from the working folder
        _copy_modules(folder, mirror(snapshot, folder))
    for name in {name for config in configs for name in (config.task.train_data, config.task.eval_data) if name}:
        for data in map(Path, {name, Source.parse(name).name or name}):  # a folder's name may be followed by a split
            _copy_data(data.expanduser(), mirror(snapshot, data))
    path = [snapshot / "code", *(mirror(snapshot, root) for root in sorted(roots))]
    variables = {SNAPSHOT: str(snapshot), "PYTHONPATH": os.pathsep.join(map(str, path))}
    return variables | {"GRPO_COMMIT": commit(), "GRPO_USER_COMMIT": user_commit()}


def _copy_modules(folder: Path, copy: Path) -> None:
    """A reward file comes with what it may import or open: the small files beside it, and Python folders below."""
    for path in folder.iterdir() if folder.is_dir() else ():
        if path.name.startswith((".", "__pycache__")) or not os.access(path, os.R_OK):
            continue
        if path.is_file() and (path.suffix == ".py" or path.stat().st_size < 2**20):
            copy.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy / path.name)
        elif path.is_dir() and path.name.isidentifier() and any(path.glob("*.py")) and path.resolve() != PACKAGE:
            _copy_modules(path, copy / path.name)


def _copy_data(path: Path, copy: Path) -> None:
    if path.is_dir():
        shutil.copytree(path, copy, ignore=NO_CACHES, dirs_exist_ok=True)
    elif path.is_file():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, copy)
