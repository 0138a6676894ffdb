"""`WandBLogger`: copies the metrics to a Weights & Biases run, online or offline."""

import inspect
import io
import re
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stretto.arguments import require
from stretto.errors import ConfigError
from stretto.loggers.destination import Attachment, Destination, Outcome, Row, Start
from stretto.loggers.sender import TrackerLogger
from stretto.redaction import redact
from stretto.reporting.history import as_table

# An offline run's file is in LevelDB's log format, for which wandb has no reader in Python.
_MAGIC, _FILE_HEADER, _BLOCK = b":W&B", 7, 2**15
_CHUNK_HEADER = struct.Struct("<IHB")
_WHOLE, _FIRST, _LAST = 1, 2, 4


class WandBLogger(TrackerLogger):
    """Sends the metrics log to Weights & Biases. A resumed run continues the same W&B run.

    Images and tables are sent too, and the settings become the run's config. It needs the `wandb` extra.

    Args:
        project: The name of the project. By default W&B chooses, from `WANDB_PROJECT`.
        run_name: The name of the W&B run. By default it is the name of the `run_dir`.
        timeout: How many seconds `fit` waits, as it ends, for the last lines to be written.
        **options: Options for `wandb.init`, such as `entity`, `group`, `tags`, `mode` or `config`.
    """

    def __init__(
        self, project: str | None = None, *, run_name: str | None = None, timeout: float = 30, **options: Any
    ) -> None:
        require("wandb", "wandb", "WandBLogger")
        import wandb

        super().__init__(timeout)
        known = sorted(inspect.signature(wandb.init).parameters)
        if unknown := [name for name in options if name not in known]:
            raise ConfigError(f"WandBLogger got {unknown[0]!r}, which wandb.init lacks. It takes {', '.join(known)}.")
        for name in ("config", "settings"):
            if not isinstance(options.get(name), Mapping | None):
                raise ConfigError(f"WandBLogger's {name} must be a dict, but got {type(options[name]).__name__}.")
        self.project, self.run_name, self.options = project, run_name, options

    def _destination(self) -> Destination:
        options = {"project": self.project, "name": self.run_name, **self.options}
        if self._run_dir is not None and self._run_dir.remote is None:
            options.setdefault("dir", self._run_dir.path)
        settings = {
            "console": "off",  # It would record every frame of the live bar.
            "init_timeout": self.timeout,
            "login_timeout": self.timeout,
            "finish_timeout": self.timeout,
            "finish_timeout_raises": True,
        }
        return _Run(options | {"settings": settings | dict(options.get("settings") or {})})


class _Run(Destination):
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._run: Any = None
        self._next_step = 0

    def open(self, start: Start) -> int:
        import wandb

        options = {"id": start.identity, "resume": "allow", "reinit": "create_new", **self._options}
        options["name"] = options["name"] or start.name
        config = start.settings | redact(dict(options.pop("config", None) or {}))
        run = self._run = self._run or wandb.init(**options)  # A second try would find the id in use.
        if run.disabled:
            return sys.maxsize  # It wants nothing.
        run.config.update(config, allow_val_change=True)
        run.define_metric("*", step_metric="batch")
        held = self._held_offline(start) if run.offline else int(run.summary.get("batch") or 0)
        self._next_step = max(held + 1, run.step if run.resumed else 0)
        return held

    def _held_offline(self, start: Start) -> int:
        """The last batch in the earlier fits' files. If those were synced and removed, the last batch that was sent."""
        settings = self._run.settings
        saved = _last_saved_batch(Path(settings.wandb_dir), self._run.id, Path(settings.sync_file))
        return (start.delivered or 0) if saved is None else saved

    def send(self, rows: Sequence[Row]) -> Exception | None:
        self._refusal: Exception | None = None
        for row in rows:
            # Media from between two lines get a row of their own. If their step has passed, they join the next row.
            steps: dict[int, dict[str, Any]] = {}
            for media, data in row.attachments():
                step, key = min(max(media.step, self._next_step), row.batch), _legal(media.name)
                if key in steps.get(step, ()):
                    # A resume takes a row with this line's batch to mean that the line's numbers have arrived.
                    self._log(min(steps[step][key][0].step, row.batch - 1), {}, {key: steps[step][key]})
                steps.setdefault(step, {})[key] = media, data
            for step in sorted({*steps, row.batch}):
                self._log(step, row.values if step == row.batch else {}, steps.get(step, {}))
        return self._refusal

    def _log(self, batch: int, values: Mapping[str, float], media: Mapping[str, tuple[Attachment, bytes]]) -> None:
        step = max(batch, self._next_step)  # W&B takes one row for each step, and a batch may have two.
        for key, (attachment, data) in media.items():
            try:
                self._run.log({key: _as_wandb(attachment, data)}, step=step, commit=False)
            except Exception as error:
                self._refusal = error
        self._run.log({"batch": batch, **values}, step=step, commit=True)
        self._next_step = step + 1

    def close(self, outcome: Outcome) -> None:
        self._run.finish(exit_code=int(outcome == "failed"))


def _as_wandb(media: Attachment, data: bytes) -> Any:
    import wandb

    if media.kind == "table":
        columns, rows = as_table(data)
        return wandb.Table(columns=[*columns], data=[*rows], allow_mixed_types=True)
    from PIL import Image

    return wandb.Image(Image.open(io.BytesIO(data)), caption=f"step {media.step}")


def _legal(name: str) -> str:
    """W&B makes a path of the name."""
    return "/".join(re.sub(r"[^\w\- ]", "_", part) or "_" for part in name[:80].split("/"))


def _last_saved_batch(wandb_dir: Path, run_id: str, own_file: Path) -> int | None:
    """The last batch in the files of earlier fits, or None if there are none that can be read.

    W&B buffers its file, so a kill loses rows that it had accepted.
    """
    from google.protobuf.message import DecodeError
    from wandb.proto import wandb_internal_pb2

    record, last = vars(wandb_internal_pb2)["Record"], None
    files = [file for file in wandb_dir.glob("offline-run-*/*.wandb") if file.name == f"run-{run_id}.wandb"]
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns, reverse=True):
        if file.resolve() == own_file.resolve():
            continue
        last = 0
        try:
            for data in _records(file):
                for item in record.FromString(data).history.item:
                    if (item.key or "/".join(item.nested_key)) == "batch":
                        last = int(item.value_json)
        except (ValueError, DecodeError):
            return last or None
        if last:
            break
    return last


def _records(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        block, at, record = file.read(_BLOCK), _FILE_HEADER, b""
        if not _MAGIC.startswith(block[: len(_MAGIC)]):
            raise ValueError(f"'{path}' is in an unknown format.")
        while block:
            while at + _CHUNK_HEADER.size <= len(block):
                _, size, kind = _CHUNK_HEADER.unpack_from(block, at)
                at += _CHUNK_HEADER.size + size
                record = (b"" if kind in (_WHOLE, _FIRST) else record) + block[at - size : at]
                if kind in (_WHOLE, _LAST) and at <= len(block):
                    yield record
            block, at = file.read(_BLOCK), 0
