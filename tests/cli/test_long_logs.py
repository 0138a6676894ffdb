import json
import tracemalloc

import pytest

from stretto.cli import main


def log_of(count):
    def line(batch):
        counters = {"batch": batch, "epoch": 0, "sample": 0, "token": 0, "seconds": 0, "padding": "x" * 300}
        discarded = {"steps": list(range(20 * batch, 20 * batch + 20)), "reasons": {"spike": [20 * batch]}}
        return json.dumps(counters | {"eval/loss": abs(batch - 70), "discarded": discarded}) + "\n"

    return "".join(map(line, range(count))).encode()


@pytest.mark.parametrize("protocol", ["file", "local"])  # The second goes through fsspec, as a remote run does.
def test_inspect_takes_no_more_memory_for_a_longer_log(protocol, tmp_path, monkeypatch):
    peaks = []
    for count in (5000, 15_000):
        (tmp_path / "metrics.jsonl").write_bytes(log_of(count))
        with open(tmp_path / "output.json", "w") as output, pytest.raises(SystemExit, match="0"):
            monkeypatch.setattr("sys.stdout", output)
            tracemalloc.start()
            try:
                main(["inspect", "--json", f"{protocol}://{tmp_path}"])
            finally:
                peaks.append(tracemalloc.get_traced_memory()[1])
                tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
    summary = json.loads((tmp_path / "output.json").read_text())
    assert (summary["best"]["batch"], summary["metrics"]) == (70, {"eval/loss": count - 71})
    assert summary["discarded"] == {
        "spike": list(range(0, 20 * count, 20)),
        "non-finite": [step for step in range(20 * count) if step % 20],
    }
