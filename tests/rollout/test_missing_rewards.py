"""A run without a single reward does not end as finished."""

import json
import re

import pytest

from tests.commands import read_records
from tests.runs import run

pytestmark = pytest.mark.slow
CODE = """
def nothing(completions):
    return [None] * len(completions)
def early(completions, trainer_state):
    return [None if trainer_state.global_step else n for n in range(len(completions))]
"""


def rewards(tmp_path, name):
    (tmp_path / "scarce.py").write_text(CODE)
    return f"task.rewards=[{tmp_path}/scarce.py:{name}]", "task.in_process=true"


def status(folder):
    return json.loads((folder / "run.json").read_text())["status"]


@pytest.mark.parametrize(("steps", "starts"), [(2, 2), (0, 1)])
def test_a_run_without_rewards_fails_and_so_does_its_resume(tiny, tmp_path, steps, starts):
    folder = tmp_path / "run"
    for _ in range(starts):
        ending = run(tiny(), folder, *rewards(tmp_path, "nothing"), f"train.steps={steps}", ok=False)
        assert "Every reward of this run is missing" in ending.output
        assert status(folder) == "failed" and not (folder / "final").exists()
    announced = re.findall(r"(\d+) evaluation prompts", ending.output)
    assert announced == [str(int(read_records(folder)[0]["eval/prompts"]))]


def test_rewards_from_before_a_resume_count(tiny, tmp_path):
    for steps in 1, 2:
        run(tiny(), tmp_path / "run", *rewards(tmp_path, "early"), f"train.steps={steps}", "eval.every=0")
    assert status(tmp_path / "run") == "finished" and "reward/mean" not in read_records(tmp_path / "run")[-1]
