"""`MLflowLogger`: copies the metrics to an MLflow run, through the client process in `mlflow_client.py`."""

import base64
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from stretto.arguments import require
from stretto.errors import ConfigError
from stretto.loggers.destination import Attachment, Destination, Outcome, Row, Start
from stretto.loggers.sender import TrackerLogger
from stretto.redaction import redact, redact_text
from stretto.reporting.history import as_table, flattened

_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class MLflowLogger(TrackerLogger):
    """Sends the metrics log to MLflow. A resumed run continues the same MLflow run.

    Settings become parameters, and images and tables become artifacts. It needs the `mlflow` extra.

    Args:
        experiment: The name of the experiment, which is created if it does not exist. By default it is
            `MLFLOW_EXPERIMENT_NAME`, or else `"Default"`.
        run_name: The name of the MLflow run. By default it is the name of the `run_dir`.
        tracking_uri: The address of a server or a database. By default MLflow chooses, from `MLFLOW_TRACKING_URI`.
        tags: Tags to set on the MLflow run.
        timeout: How many seconds `fit` waits, as it ends, for the last lines to be written.
    """

    def __init__(
        self,
        experiment: str | None = None,
        *,
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, Any] | None = None,
        timeout: float = 30,
    ) -> None:
        require("mlflow", "mlflow", "MLflowLogger")
        super().__init__(timeout)
        for argument, value in {"experiment": experiment, "run_name": run_name, "tracking_uri": tracking_uri}.items():
            if not isinstance(value, str | None):
                raise ConfigError(f"MLflowLogger's {argument} must be a string, but got {value!r}.")
        if not isinstance(tags, Mapping | None):
            raise ConfigError(f'MLflowLogger\'s tags must be a dict, such as {{"team": "vision"}}, but got {tags!r}.')
        self.experiment, self.run_name, self.tracking_uri, self.tags = experiment, run_name, tracking_uri, tags

    def _destination(self) -> Destination:
        tags = {str(key): str(value) for key, value in redact(dict(self.tags or {})).items()}
        return _ClientProcess(
            self.run_name, {"tracking_uri": self.tracking_uri, "experiment": self.experiment, "tags": tags}
        )


class _ClientProcess(Destination):
    """Talks to MLflow's client in a process of its own.

    The client can't be interrupted, waits minutes for a silent server, and draws from Python's global generator,
    which from a thread would change the training's randomness.
    """

    def __init__(self, run_name: str | None, options: dict[str, Any]) -> None:
        self._run_name, self._options = run_name, options
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._abandoned = threading.Lock(), False

    def open(self, start: Start) -> int:
        settings = {name: str(value) for name, value in flattened(start.settings).items()}
        self._run = {"identity": start.identity, "name": self._run_name or start.name, "settings": settings}
        return int(self._call("last_batch"))

    def send(self, rows: Sequence[Row]) -> Exception | None:
        refusal = None
        for media, data in chain.from_iterable(row.attachments() for row in rows):
            try:
                self._send_media(media, data)
            except (OSError, ValueError) as error:
                self._call("ping")  # If the whole server is down, everything is tried again later.
                refusal = error
        self._call("send", rows=[(row.batch, row.values, row.time) for row in rows])
        return refusal

    def _send_media(self, media: Attachment, data: bytes) -> None:
        if media.kind == "images":
            self._call("send_image", name=media.name, step=media.step, png=base64.b64encode(data).decode())
        else:
            columns, rows = as_table(data)
            self._call("send_table", name=media.name, step=media.step, columns=columns, rows=rows)

    def close(self, outcome: Outcome) -> None:
        self._call("close", status=_STATUS[outcome])

    def abandon(self) -> None:
        with self._lock:
            self._abandoned = True
        self._end_process()

    def _call(self, method: str, **arguments: Any) -> Any:
        process = self._living_process()
        assert process.stdin is not None and process.stdout is not None
        request = {"run": self._options | self._run, "method": method, "arguments": arguments}
        process.stdin.write(json.dumps(request).encode() + b"\n")
        process.stdin.flush()
        reply = json.loads(process.stdout.readline() or '{"error": "The process of MLflow\'s client has ended."}')
        if "error" in reply:
            raise OSError(redact_text(reply["error"], self._options["tracking_uri"] or ""))
        return reply["result"]

    def _living_process(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._abandoned:
                raise TimeoutError("The fit has ended.")
            if self._process is None or self._process.poll() is not None:
                self._end_process()
                self._process = subprocess.Popen(
                    [sys.executable, "-P", Path(__file__).with_name("mlflow_client.py")],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
                    start_new_session=True,  # Ctrl-C is for the Trainer, whose last lines are still to be sent.
                )
            return self._process

    def _end_process(self) -> None:
        if self._process is not None:
            with suppress(OSError), self._process:
                self._process.kill()
