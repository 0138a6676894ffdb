"""Images, tables and the config, read back with each tracker's own library."""

import html
import io
import json
import random
import re
from pathlib import Path

import pytest
import torch
from PIL import Image

from stretto import Callback, Checkpoints, Event
from stretto.loggers import MLflowLogger, TensorBoardLogger
from tests.loggers.trackers import make_logger, mlflow_runs, read, wandb_rows
from tests.support import Watch, make_trainer

pytestmark = pytest.mark.filterwarnings("error:.*Training is not affected")

TEXT = "<img src=x> **b** | `c` [d](e) &amp; é\n\n# f\n```\n</td></table>"
COLUMNS = ["<b>", "step"]


class Samples(Callback):
    """Between two lines of the log, and with one."""

    def batch_end(self, state, logger):
        if state.step in (1, 2, 5):
            logger.log_images("../a b/é*", torch.full((3, 2, 2), state.step, dtype=torch.uint8))
            logger.log_table("lr", [{"<b>": TEXT, "step": state.step}, {"<b>": [1]}])


def shade_of(file):
    return Image.open(file).getpixel((0, 0))[0]


def in_tensorboard(folder):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugins.text.text_plugin import text_array_to_html
    from tensorboard.util.tensor_util import make_ndarray

    def shown(event):
        page = text_array_to_html(make_ndarray(event.tensor_proto), enable_markdown=True)
        assert set(re.findall(r"<(\w+)", page)) == {"table", "thead", "tbody", "tr", "th", "td", "br"}
        cells = [html.unescape(cell.replace("<br>", "\n")) for cell in re.findall("<t[hd]>(.*?)</t[hd]>", page)]
        return cells[:2], [[cells[2], int(cells[3])], [cells[4], cells[5] or None]]

    events = EventAccumulator(str(folder / "run" / "tensorboard")).Reload()
    assert (list(events.PluginTagToContent("images")), list(events.PluginTagToContent("text"))) == (
        ["../a b/é*"],
        ["media/lr"],
    )
    images = [
        (each.step, shade_of(io.BytesIO(each.tensor_proto.string_val[2]))) for each in events.Tensors("../a b/é*")
    ]
    return images, [(each.step, *shown(each)) for each in events.Tensors("media/lr")]


def in_mlflow(folder):
    client, (run,) = mlflow_runs((folder / "mlflow").as_uri())
    root = Path(client.download_artifacts(run.info.run_id, "", str(folder)))
    images = sorted((int(file.name.split("+")[2]), shade_of(file)) for file in root.glob("images/*.png"))
    tables = []
    for listed in json.loads(run.data.tags["mlflow.loggedArtifacts"]):
        frame = client.load_table(run.info.experiment_id, listed["path"], [run.info.run_id])
        rows = frame.astype(object).where(frame.notna(), None).values.tolist()
        tables.append((int(Path(listed["path"]).stem), list(frame.columns), rows))
    return images, tables


def in_wandb(folder):
    images, tables = [], []
    for path, row in wandb_rows(folder / "run"):
        assert row["_step"] == row["batch"]
        if "media/lr.path" in row:
            table = json.loads((path.parent / "files" / row["media/lr.path"]).read_text("utf-8"))
            tables.append((row["batch"], table["columns"], table["data"]))
            images.append((row["batch"], shade_of(path.parent / "files" / row["__/a b/é_.path"])))
    return images, tables


@pytest.mark.parametrize("kind", ["tensorboard", "mlflow", "wandb"])
def test_a_tracker_gets_each_steps_media_once_across_a_resume_and_text_stays_text(kind, tmp_path):
    def trainer(*more):
        callbacks = [make_logger(kind, tmp_path), Samples(), *more]
        arguments = {"max_duration": "6ba", "log_interval": "2ba", "checkpoints": Checkpoints(every="1ba")}
        return make_trainer(callbacks=callbacks, run_dir=tmp_path / "run", config={"net": {"width": 16}}, **arguments)

    with pytest.raises(ZeroDivisionError):
        trainer(Watch(Event.BATCH_START, lambda state: 1 / (state.step - 3))).fit()
    second, before = trainer(), random.getstate()
    second.fit()
    assert random.getstate() == before
    images, tables = {"tensorboard": in_tensorboard, "mlflow": in_mlflow, "wandb": in_wandb}[kind](tmp_path)
    assert images == [(1, 1), (2, 2), (5, 5)]
    assert tables == [(step, COLUMNS, [[TEXT, step], ["[1]", None]]) for step in (1, 2, 5)]
    (held,) = read(kind, tmp_path)
    assert {2, 4, 6} <= set(held.steps())
    assert float(held.settings.get("config.net.width") or held.settings["config"]["net"]["width"]) == 16


def test_media_reach_a_tracker_from_a_run_with_no_folder(tmp_path):
    logger = TensorBoardLogger(tmp_path / "run" / "tensorboard")
    make_trainer(callbacks=[logger, Samples()], max_duration="6ba").fit()
    assert in_tensorboard(tmp_path)[0] == [(1, 1), (2, 2), (5, 5)]


def test_an_artifact_store_that_fails_is_one_warning_and_costs_no_metric(tmp_path):
    from mlflow import MlflowClient

    (tmp_path / "a file").touch()
    uri = (tmp_path / "mlflow").as_uri()
    MlflowClient(uri).create_experiment("trials", artifact_location=(tmp_path / "a file" / "artifacts").as_uri())
    callbacks = [MLflowLogger("trials", tracking_uri=uri, timeout=120), Samples()]
    with pytest.warns(RuntimeWarning, match="left out images or tables"):
        make_trainer(callbacks=callbacks, log_interval="2ba").fit()
    assert read("mlflow", tmp_path)[0].steps() == [2, 4]


def test_no_row_of_wandbs_claims_a_batch_before_the_numbers_of_that_batch(tmp_path):
    """A resume sends only what comes after the last row's batch. These two names are one to W&B, and need two rows."""

    class Twins(Callback):
        def batch_end(self, state, logger):
            for name in ("a.b", "a*b") if state.step == 4 else ():
                logger.log_images(name, torch.zeros(3, 2, 2))

    make_trainer(
        callbacks=[make_logger("wandb", tmp_path), Twins()], log_interval="2ba", run_dir=tmp_path / "run"
    ).fit()
    rows = [row for _, row in wandb_rows(tmp_path / "run")]
    assert "train/loss" in next(row for row in rows if row["batch"] == 4)
    assert sum("a_b.path" in row for row in rows) == 2
