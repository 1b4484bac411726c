"""A server applies an adapter as the learner does, or the run is told what to set."""

import pytest

from grpo.errors import UserError
from tests.engines.servers import SERVERS, model_folder, server
from tests.learner.build import make_learner
from tests.learner.plain import make_peft_adapter
from tests.models.architectures import make_architecture
from tests.sync.build import largest_gap, sample


@pytest.mark.parametrize("name", SERVERS)
@pytest.mark.parametrize(
    "options", [{"use_rslora": True}, {"target_modules": ["q_proj", "v_proj", "down_proj"], "layers_to_transform": [1]}]
)
async def test_a_server_samples_from_the_adapter_that_a_run_starts_from(tmp_path, name, options):
    make_peft_adapter(model_folder(), tmp_path / "start", **options)
    learning = make_learner(model_folder(), init_from=str(tmp_path / "start"), stored_names=True)
    async with learning as learner, server(name, "adapter") as engine:
        assert await largest_gap(learner, await sample(engine)) > 0.05
        await learner.save_adapter(tmp_path / "sent")
        await engine.load_adapter(tmp_path / "sent", 1)
        assert await largest_gap(learner, await sample(engine)) < 1e-3


@pytest.mark.parametrize("name", SERVERS)
async def test_layers_that_a_server_cannot_adapt_are_refused_with_the_scheme_that_works(tmp_path, name):
    async with make_learner(make_architecture(tmp_path / "model", "phi"), stored_names=True) as learner:
        await learner.save_adapter(tmp_path / "sent")
    async with server(name, "adapter") as engine:
        with pytest.raises(UserError, match=r"dense, fc1, fc2.*sync_scheme=disk"):
            await engine.load_adapter(tmp_path / "sent", 1)
