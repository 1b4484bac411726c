"""Runs the GPU tests on the simulated device. It changes torch for a whole process, so each file gets its own."""

import os
import re
import subprocess
import sys

import pytest

from tests.commands import ROOT

pytestmark = pytest.mark.slow
FILES = {f"gpu/{file.name}": {} for file in sorted(ROOT.glob("tests/gpu/test_*.py"))}
FILES |= {"gpu/test_ranks.py": {"PRETEND_GPUS": "2"}, "simulated/planted_faults.py": {"PRETEND_GB": "2"}}


@pytest.mark.parametrize("file", FILES)
def test_every_test_passes(simulated_device, tmp_path, file):
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}/t", f"tests/{file}"]
    environment = os.environ | simulated_device | FILES[file] | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-12000:] + done.stderr[-2000:]
    assert not re.search(r"\d+ skipped", done.stdout), done.stdout
