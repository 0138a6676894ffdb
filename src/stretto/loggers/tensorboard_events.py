"""`TensorBoardLogger`: copies the metrics to TensorBoard's event files."""

import html
import io
import os
import struct
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from stretto import State
from stretto.arguments import require
from stretto.loggers.destination import Destination, Row, Start
from stretto.loggers.sender import TrackerLogger
from stretto.reporting.history import as_table, flattened
from stretto.state import Logger
from stretto.storage import Place

_PREFIX = "events.out.tfevents."
_LARGEST_UPLOAD = 2**20


class TensorBoardLogger(TrackerLogger):
    """Writes the metrics log as TensorBoard event files, with images, tables and the settings as hyperparameters.

    After a resume, TensorBoard shows only the new values of steps that are trained again. It needs the `tensorboard`
    extra.

    Args:
        log_dir: A path or an fsspec URL that no other run uses. By default it is `tensorboard` in the `run_dir`.
        timeout: How many seconds `fit` waits, as it ends, for the last lines to be written.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None, *, timeout: float = 30) -> None:
        require("tensorboard", "tensorboard", "TensorBoardLogger")
        super().__init__(timeout)
        self.log_dir = log_dir

    def init(self, state: State, logger: Logger) -> None:
        super().init(state, logger)
        self._folder = self._place(self.log_dir, "log_dir", "tensorboard")

    def _destination(self) -> Destination:
        return _EventFiles(self._folder)


class _EventFiles(Destination):
    """Writes event files itself, because TensorBoard's writer adds a thread and can't recover from a failed write."""

    def __init__(self, folder: Place) -> None:
        # Here, on the training thread: a loader's worker that is forked during an import would inherit its lock.
        from tensorboard.compat.proto import event_pb2
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder = folder
        self._event, self._session_start = event_pb2.Event, {"status": event_pb2.SessionLog.START}
        self._hparams, self._record_writer = hparams_pb, RecordWriter

    def open(self, start: Start) -> int:
        self._folder.make_folder()
        held = start.logged if start.delivered is None else min(start.logged, start.delivered)
        if not any(name.startswith(_PREFIX) for name in self._folder.names()):
            held = 0
        self._begin_file()
        self._write(
            [
                self._event(wall_time=time.time(), file_version="brain.Event:2"),
                self._event(wall_time=time.time(), step=held + 1, session_log=self._session_start),
                self._event(wall_time=time.time(), step=held + 1, summary=self._hparams(_simple(start.settings))),
            ]
        )
        return held

    def send(self, rows: Sequence[Row]) -> Exception | None:
        self._refusal: Exception | None = None
        if len(self._uploaded) > _LARGEST_UPLOAD:
            self._begin_file()
        self._write(event for row in rows for event in self._events(row))
        return self._refusal

    def _events(self, row: Row) -> Iterator[Any]:
        for media, data in row.attachments():
            try:
                value = {"tag": media.name, **(_image(data) if media.kind == "images" else _table(data))}
                yield self._event(wall_time=row.time, step=media.step, summary={"value": [value]})
            except (ValueError, struct.error) as error:  # The file is damaged.
                self._refusal = error
        yield self._event(wall_time=row.time, step=row.batch, summary=_scalars(row))

    def _begin_file(self) -> None:
        """TensorBoard reads files in the order of their names, which must hold on a machine with a slow clock too."""
        stamps = [name.removeprefix(_PREFIX).partition(".")[0] for name in self._folder.names()]
        stamp = max([int(time.time()), *(int(text) + 1 for text in stamps if text.isdecimal())])
        self._file, self._size, self._uploaded = self._folder / f"{_PREFIX}{stamp:010}.stretto", 0, b""

    def _write(self, events: Iterable[Any]) -> None:
        buffer = io.BytesIO()
        for event in events:
            self._record_writer(buffer).write(event.SerializeToString())
        data = buffer.getvalue()
        if self._file.remote is not None:  # Remote storage can't append.
            self._file.replace(self._uploaded + data)
            self._uploaded += data
            return
        with open(self._file.path, "ab") as file:
            file.truncate(self._size)  # Whatever a failed attempt left.
            file.write(data)
        self._size += len(data)


def _scalars(row: Row) -> dict[str, Any]:
    return {"value": [{"tag": name, "simple_value": value} for name, value in row.values.items()]}


def _image(png: bytes) -> dict[str, Any]:
    width, height = struct.unpack_from(">II", png, 16)
    return {"image": {"width": width, "height": height, "encoded_image_string": png}}


def _table(data: bytes) -> dict[str, Any]:
    """TensorBoard reads text as Markdown, but leaves alone what is inside HTML that stands on one line."""

    def cells(tag: str, values: Iterable[Any]) -> str:
        texts = ("<br>".join(html.escape("" if cell is None else str(cell)).splitlines()) for cell in values)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    columns, rows = as_table(data)
    body = "".join(cells("td", row) for row in rows)
    text = f"<table><thead>{cells('th', columns)}</thead><tbody>{body}</tbody></table>"
    return {
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": "DT_STRING", "string_val": [text.encode()]},
    }


def _simple(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat = flattened(settings)
    return {name: value if isinstance(value, int | float | str) else str(value) for name, value in flat.items()}
