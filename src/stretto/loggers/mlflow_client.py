"""The script that `MLflowLogger` runs: it answers one line of JSON with another. It imports nothing of Stretto."""

import base64
import io
import json
import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

_IDENTITY, _LAST_BATCH = "stretto.identity", "stretto.last_batch"
_TABLES = "mlflow.loggedArtifacts"
# MLflow's limits.
_METRICS_AT_ONCE, _LONGEST_NAME, _LONGEST_VALUE = 900, 240, 6000
_LONGEST_TAG, _LONGEST_FILE_NAME = 5000, 100


class _Run:
    """Finds the run by its identity, or creates it."""

    def __init__(
        self,
        tracking_uri: str | None,
        experiment: str | None,
        tags: Mapping[str, str],
        identity: str,
        name: str | None,
        settings: Mapping[str, str],
    ) -> None:
        from mlflow import MlflowClient

        self._client = client = MlflowClient(tracking_uri)
        experiment_id = self._experiment_id(experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default")
        found = client.search_runs([experiment_id], f"tags.`{_IDENTITY}` = '{identity}'", max_results=1)
        run = found[0] if found else client.create_run(experiment_id, tags={_IDENTITY: identity}, run_name=name)
        self._id, self._last_batch = run.info.run_id, int(run.data.tags.get(_LAST_BATCH, 0))
        self._tables: list[dict[str, str]] = json.loads(run.data.tags.get(_TABLES, "[]"))
        self._images: set[str] | None = None
        client.update_run(self._id, status="RUNNING")
        self._describe(settings, tags, run.data)

    def last_batch(self) -> int:
        return self._last_batch

    def send(self, rows: Sequence[tuple[int, Mapping[str, float], float]]) -> None:
        """A batch's metrics stay in one request if they fit, so that a kill leaves all of them or none."""
        from mlflow.entities import Metric

        waiting: list[Metric] = []
        last_batch = 0
        for batch, lines in groupby(rows, key=itemgetter(0)):
            metrics = [
                Metric(_legal(name), value, int(time * 1000), batch)
                for _, values, time in lines
                for name, value in values.items()
            ]
            if waiting and len(waiting) + len(metrics) > _METRICS_AT_ONCE:
                self._send_with_mark(waiting, last_batch)
                waiting = []
            waiting += metrics
            last_batch = batch
        if rows:
            self._send_with_mark(waiting, last_batch)

    def send_image(self, name: str, step: int, png: str) -> None:
        """MLflow gives each upload a random name, so one that is sent again would be there twice."""
        from PIL import Image

        if self._images is None:
            files = self._client.list_artifacts(self._id, "images")
            self._images = {file.path.partition("+timestamp+")[0] for file in files}
        key = re.sub(r"[^ -~]", "_", _legal(name[:_LONGEST_FILE_NAME]))
        if (stem := f"images/{key.replace('/', '~')}+step+{step}") not in self._images:
            image = Image.open(io.BytesIO(base64.b64decode(png)))
            self._client.log_image(self._id, image, key=key, step=step, synchronous=True)
            self._images.add(stem)

    def send_table(self, name: str, step: int, columns: list[str], rows: list[list[Any]]) -> None:
        """What MLflow's `log_table` writes. That needs pandas, and appends the rows again if it is repeated."""
        path = f"tables/{_legal(name[:_LONGEST_FILE_NAME])}/{step:012}.json"
        self._client.log_text(self._id, json.dumps({"columns": columns, "data": rows}), path)
        if (listed := {"path": path, "type": "table"}) not in self._tables:
            self._tables.append(listed)
        while len(tag := json.dumps(self._tables)) > _LONGEST_TAG:  # The oldest are still among the artifacts.
            del self._tables[0]
        self._client.set_tag(self._id, _TABLES, tag, synchronous=True)

    def ping(self) -> None:
        self._client.get_run(self._id)

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, status)

    def _send_with_mark(self, metrics: list[Any], last_batch: int) -> None:
        """The mark travels with the last of the metrics, so it is right whenever the training process is killed.

        MLflow splits a long list into several requests by itself, but puts the tags in the first of them.
        """
        from mlflow.entities import RunTag

        earlier, last = metrics[:-_METRICS_AT_ONCE], metrics[-_METRICS_AT_ONCE:]
        self._client.log_batch(self._id, earlier, synchronous=True)
        self._client.log_batch(self._id, last, tags=[RunTag(_LAST_BATCH, str(last_batch))], synchronous=True)

    def _experiment_id(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        if (found := self._client.get_experiment_by_name(name)) is None:
            try:
                return str(self._client.create_experiment(name))
            except MlflowException:
                if (found := self._client.get_experiment_by_name(name)) is None:  # Else another job was quicker.
                    raise
        return str(found.experiment_id)

    def _describe(self, settings: Mapping[str, str], tags: Mapping[str, str], known: Any) -> None:
        """A parameter can't be changed, so a setting that differs after a resume becomes a tag."""
        from mlflow.entities import Param, RunTag

        settings = {_legal(name): value[:_LONGEST_VALUE] for name, value in settings.items()}
        changed = {
            f"changed.{name}": value
            for name, value in settings.items()
            if known.params.get(name, value) != value or f"changed.{name}" in known.tags
        }
        self._client.log_batch(
            self._id,
            params=[Param(name, value) for name, value in settings.items() if name not in known.params],
            tags=[RunTag(_legal(name), value) for name, value in {**tags, **changed}.items()],
            synchronous=True,
        )


def _legal(name: str) -> str:
    """MLflow takes few characters, and only names that are tidy as relative paths."""
    parts = re.sub(r"[^/\w.\- ]", "_", name)[:_LONGEST_NAME].split("/")
    return "/".join(re.sub(r"^\.+$|^\.\.|^$", "_", part) for part in parts)


def _serve() -> None:
    # A scheduler signals every process of a job, and the last lines come after that. The Trainer ends this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # The logger warns, and tries again by itself.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # MLflow prints.
    run = None
    for line in sys.stdin:
        request = json.loads(line)
        try:
            run = run or _Run(**request["run"])
            reply = {"result": getattr(run, request["method"])(**request["arguments"])}
        except Exception as error:
            reply = {"error": str(error) or repr(error)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        _serve()
