import json
import shutil
from pathlib import Path

import pytest
import torch

from stretto.checkpoint.manifest import FORMAT
from stretto.checkpoint.migrate import migrate
from stretto.checkpoint.reader import open_checkpoint
from stretto.parallel import Channel
from stretto.reporting.describe import plain
from stretto.storage import Place
from tests.fixtures import recipe, rollback_recipe

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.mark.parametrize(
    ("name", "script"),
    [*((f"format-{version}", recipe) for version in range(1, FORMAT + 1)), ("format-2-rollback", rollback_recipe)],
)
def test_a_run_stored_in_each_format_resumes(tmp_path, name, script):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    trainer = script.make_run(run_dir := shutil.copytree(FIXTURES / name / "run", tmp_path / "run"))
    assert (trainer.state.step, script.outcome(trainer, run_dir)) == (script.STOP, expected["saved"])
    trainer.fit()
    torch.testing.assert_close(script.outcome(trainer, run_dir), expected["finished"], rtol=1e-4, atol=1e-5)


def test_migrating_format_1_gives_every_entry_that_is_saved_today(tmp_path):
    def entries(run_dir):
        with open_checkpoint(Place.of(max((run_dir / "checkpoints").glob("ba*")), "run_dir"), Channel()) as checkpoint:
            training, process = checkpoint.read("training"), checkpoint.read_own(0)
        inner = [training[key] for key in ("clock", "data", "data_lead", "log")]
        return [set(state) for state in (training, process, training["optimizers"][0], *inner)]

    recipe.make_run(tmp_path, recipe.STOP).fit()
    assert entries(FIXTURES / "format-1" / "run") == entries(tmp_path)


def test_a_lambda_that_was_stored_by_its_names_is_no_changed_loss():
    trees = json.loads((FIXTURES / "format-2/run/checkpoints/ba000000000004/state.json").read_text())
    trees["training"]["experiment"]["loss"] = ["a lambda of F, mse_loss, 2", "mse_loss"]
    assert migrate(trees)["training"]["experiment"]["loss"] == plain([lambda: None, torch.nn.functional.mse_loss])
