"""Folders that the first release made, continued by today's code with their old commands."""

import json
import os
import subprocess
import tarfile

import pytest
import yaml

from grpo.config.compose import load
from tests.commands import ROOT, read_records, tiny_command
from tests.runs import run

pytestmark = pytest.mark.slow

FIRST_RELEASE = "a668cef"
EXPERIMENT = "# @package _global_\nloss: {normalize: token, kl_to_ref_coeff: 0.1}\nlora: {rank: 0}\n"


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """`first_release(arguments)` runs its command."""
    folder = tmp_path_factory.mktemp("first_release")
    if subprocess.run(["git", "archive", "-o", folder / "code.tar", FIRST_RELEASE], cwd=ROOT).returncode:
        pytest.skip("This copy has no git history.")
    with tarfile.open(folder / "code.tar") as archive:
        archive.extractall(folder, filter="data")

    def command(arguments):
        python, _, *rest = arguments
        environment = os.environ | {"PYTHONPATH": str(folder)}
        subprocess.run([python, folder / "grpo/main.py", *rest], cwd=folder, env=environment, check=True)

    return command


@pytest.fixture
def conf(tmp_path):
    """An experiment with no rate of its own, and keys that cancelled the command line's groups."""
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text(EXPERIMENT)
    return ["--config-dir", str(tmp_path / "conf"), "experiment=mine"]


def settings(folder):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    return config["loss"]["normalize"], config["loss"].get("reference"), config["lora"]["rank"]


def test_a_run_resumes_with_its_stored_values_and_says_so(first_release, tiny, tmp_path, conf):
    folder = tmp_path / "run"
    typed = [*conf, "loss=dr_grpo", "lora=r8", "eval.every=0"]
    (tmp_path / "mine.py").write_text(
        "class Length:\n    def __init__(self, secret_length): pass\n"
        "    def __call__(self, completions, **_): return [len(text) for text in completions]\n"
    )
    typed += [f"task.rewards=[{{_target_:'{tmp_path}/mine.py:Length',secret_length:4}}]"]
    first_release(tiny_command(tiny(), folder, *typed, "train.steps=1"))
    for steps in (2, 3):  # the second time from a checkpoint of today's code
        output = run(tiny(), folder, *typed, f"train.steps={steps}").output
        assert f"Resuming after step {steps - 1}," in output and "stored values" in output
        assert all(kept in output for kept in ("loss.normalize=token", "lora.rank=0", "loss.reference=base"))
        assert settings(folder) == ("token", "base", 0)
    assert [record["step"] for record in read_records(folder)] == [0, 1, 2, 3]
    assert "loss.reference was 'base'" in run(tiny(), folder, *typed, "loss.reference=start", ok=False).output

    def composed(where):
        config = load("lora=none", f"hydra.run.dir={where}")
        return config.optimizer.lr, config.loss.reference

    assert (composed(folder), composed(tmp_path / "new")) == ((5e-4, "base"), (1e-6, "start"))


def test_a_sweep_knows_its_points_and_gives_new_ones_the_same_values(first_release, tiny, tmp_path, conf):
    sweep = tmp_path / "sweep"
    typed = [*conf, "-m", f"hydra.sweep.dir={sweep}", "loss=grpo,dr_grpo", "train.steps=1", "eval.every=0"]
    first_release(tiny_command(tiny(), tmp_path / "unused", *typed))
    output = run(tiny(), tmp_path / "unused", *typed).output
    assert output.count("already finished.") == 2 and "stored values" in output and "only in labels" in output

    typed[typed.index("loss=grpo,dr_grpo")] = "loss=dr_grpo"
    typed[typed.index("train.steps=1")] = "train.steps=2"
    assert "Resuming after step 1," in run(tiny(), tmp_path / "unused", *typed, "seed=0,1").output
    names = ["loss=grpo", "loss=dr_grpo", "loss=dr_grpo,seed=1"]
    assert list(json.loads((sweep / "sweep.json").read_text())["points"]) == names
    assert [settings(sweep / name) for name in names[1:]] == [("token", "base", 0)] * 2


def test_a_new_folder_never_gets_the_old_values(tiny, tmp_path, conf):
    run(tiny(), tmp_path / "run", *conf, "train.steps=1", "eval.every=0")
    output = run(tiny(), tmp_path / "run", *conf, "lora=r8", "eval.every=0", ok=False).output
    assert "lora.rank was 0, and is now 8" in output


def test_the_first_releases_values_can_be_asked_for():
    config = load("experiment=gsm8k_verl", "loss=dr_grpo", "defaults_version=1")
    assert (config.loss.normalize, config.loss.reference) == ("token", "base")
