"""Builds the simulated device, which gives a CPU build of torch a `cuda` device whose tensors hold real values.

`python -m tests.simulated.build` prints a folder. With that on PYTHONPATH, each process has the device.
"""

import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
from pathlib import Path

import filelock

from tests.commands import ROOT

SOURCE = Path(__file__).with_name("device")
FILES = ("shim.cpp", "pretend_cuda.py", "sitecustomize.py")


def is_possible():
    """A CUDA build of torch has registered the device's kernels already."""
    return importlib.metadata.version("torch").endswith("+cpu") and shutil.which("g++") is not None


def build():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    contents = [str(torch), importlib.metadata.version("torch"), *((SOURCE / name).read_text() for name in FILES)]
    folder = ROOT / "outputs" / f"simulated-device-{hashlib.sha256(repr(contents).encode()).hexdigest()[:12]}"
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "shim.so").exists():
            shutil.copytree(SOURCE, folder, dirs_exist_ok=True)
            compiler = ["g++", "-std=c++20", "-O0", "-shared", "-fPIC", "-w", "shim.cpp", "-o", "draft.so"]
            libraries = [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
            subprocess.run([*compiler, *libraries], cwd=folder, check=True)
            (folder / "draft.so").rename(folder / "shim.so")
    return folder


if __name__ == "__main__":
    print(build())
