"""For each tracker: how to make its logger, and how to read back what it holds with the tracker's own library."""

import csv
import json
import struct
from collections import defaultdict
from dataclasses import dataclass, field

from stretto.loggers import CSVLogger, MLflowLogger, TensorBoardLogger, WandBLogger

NOWHERE = "http://127.0.0.1:9"
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "NO_PROXY": "127.0.0.1",
    "WANDB_BASE_URL": NOWHERE,
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    # W&B's system monitor asks a cloud metadata address about the machine.
    "WANDB__DISABLE_META": "true",
    "WANDB__DISABLE_STATS": "true",
    "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": NOWHERE,
}


@dataclass
class Held:
    """One tracker run. `curves` has `(batch, value)` pairs, with any repeats."""

    curves: dict = field(default_factory=lambda: defaultdict(list))
    settings: dict = field(default_factory=dict)

    def steps(self, name="train/loss"):
        return [batch for batch, _ in self.curves[name]]


def make_logger(kind, folder):
    return {
        "csv": CSVLogger,
        "tensorboard": TensorBoardLogger,
        "mlflow": lambda: MLflowLogger("trials", tracking_uri=(folder / "mlflow").as_uri(), timeout=120),
        "wandb": lambda: WandBLogger("trials", timeout=120),
    }[kind]()


def read(kind, folder):
    """The runs that the tracker has, after training with `run_dir=folder / "run"`."""
    return {
        "csv": lambda: [read_csv(folder / "run" / "metrics.csv")],
        "tensorboard": lambda: [read_tensorboard(folder / "run" / "tensorboard")],
        "mlflow": lambda: read_mlflow((folder / "mlflow").as_uri()),
        "wandb": lambda: read_wandb(folder / "run"),
    }[kind]()


def read_csv(path):
    held = Held()
    with open(path, newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            for name, value in row.items():
                if value != "":
                    held.curves[name].append((int(row["batch"]), float(value)))
    return held


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata
    from tensorboard.util.tensor_util import make_ndarray

    events, held = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0}).Reload(), Held()
    for tag in events.PluginTagToContent("scalars"):
        held.curves[tag] = [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]
    session = metadata.parse_session_start_info_plugin_data(*events.PluginTagToContent("hparams").values())
    held.settings = {name: getattr(value, value.WhichOneof("kind")) for name, value in session.hparams.items()}
    return held


def mlflow_runs(uri):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    return client, client.search_runs([client.get_experiment_by_name("trials").experiment_id])


def read_mlflow(uri):
    client, runs = mlflow_runs(uri)
    found = [Held(settings=run.data.params) for run in runs]
    for run, held in zip(runs, found, strict=True):
        for name in run.data.metrics:
            history = client.get_metric_history(run.info.run_id, name)
            held.curves[name] = sorted((metric.step, metric.value) for metric in history)
    return found


def read_wandb(folder):
    """Each offline fit leaves a file, and `wandb sync` joins those that have one run id."""
    runs, steps = defaultdict(Held), defaultdict(list)
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        for record in _wandb_records(path.read_bytes()):
            held = runs[path.name]
            held.settings |= _wandb_items(record.config.update)
            if row := _wandb_items(record.history.item):
                steps[path.name].append(row["_step"])
                for name, value in row.items():
                    if isinstance(value, int | float) or value == "NaN":
                        held.curves[name].append((row["batch"], float(value)))
    assert all(each == sorted(set(each)) for each in steps.values()), "W&B drops a step that does not rise"
    return list(runs.values())


def wandb_rows(folder):
    """Each row of the history, with the file that holds it."""
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        rows = (_wandb_items(record.history.item) for record in _wandb_records(path.read_bytes()))
        yield from ((path, row) for row in rows if row)


def _wandb_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _wandb_records(data):
    """After a header of 7 bytes comes LevelDB's log format, of which wandb has no reader in Python."""
    from wandb.proto.wandb_internal_pb2 import Record

    at, record = 7, b""
    while at + 7 <= len(data):
        if (left := -at % 2**15) < 7:
            at += left
        size, kind = struct.unpack_from("<HB", data, at + 4)
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4) and at <= len(data):
            yield Record.FromString(record)
            record = b""
