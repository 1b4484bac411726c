import functools
import os

import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("qwen2")` is the folder of a tiny random model, shared by all tests: do not write to it."""

    @functools.cache
    def folder(family="llama"):
        from tests.tiny import make_model

        return make_model(tmp_path_factory.mktemp(family), family)

    return folder


@pytest.fixture(scope="session")
def simulated_device():
    """The environment variables under which a new process has the simulated device."""
    from tests.simulated.build import build, is_possible

    if not is_possible():
        pytest.skip("needs g++, and a CPU build of torch")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(build()), os.environ.get("PYTHONPATH")]))}
