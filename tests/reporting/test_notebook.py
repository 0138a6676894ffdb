import os
from pathlib import Path

import pytest
from jupyter_client import KernelManager

SET_UP = """
import threading, time
from stretto import Event
from tests.support import Watch, assert_same_bits, batches, make_trainer, mlp

def dawdle(state):
    while state.step == 3 and not state._context.requests.signal:
        time.sleep(0.01)

def build(**arguments):
    metrics = {"<b>$x$": lambda outputs, targets: outputs.new_ones(())}
    return make_trainer(mlp(dropout=0.2), max_duration="8ba", eval_dataloader=batches(1), metrics=metrics, **arguments)

unbroken = build()
unbroken.fit()
trainer = build(progress=True, callbacks=[Watch(Event.BATCH_END, dawdle)])
"""


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    """Runs code in a real kernel, and returns its messages by kind. `interrupt_at` is text to wait for."""
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(cwd=Path(__file__).parents[2], env=dict(os.environ))
    client = manager.client()
    client.start_channels()

    def run(code, interrupt_at=None):
        found = {}

        def take(message):
            nonlocal interrupt_at
            found.setdefault(message["msg_type"], []).append(message["content"])
            if interrupt_at and interrupt_at in message["content"].get("data", {}).get("text/plain", ""):
                interrupt_at = None
                manager.interrupt_kernel()

        client.execute_interactive(code, output_hook=take, stop_on_error=False, timeout=120)
        return found

    try:
        client.wait_for_ready(timeout=120)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_cell_shows_one_live_bar_and_carries_on_after_an_interrupt(run_cell):
    assert "error" not in run_cell(SET_UP)

    first = run_cell("trainer.fit()", interrupt_at="3/8 ba")
    assert [error["ename"] for error in first["error"]] == ["KeyboardInterrupt"]
    assert "Stopped after step 3" in "".join(stream["text"] for stream in first["stream"])

    second = run_cell("trainer.fit();")
    assert "error" not in second
    for cell in (first, second):
        (bar,) = cell["display_data"]
        assert all(frame["transient"] == bar["transient"] for frame in cell["update_display_data"])
        assert all(stream["name"] == "stdout" and "%" not in stream["text"] for stream in cell["stream"])
    assert "3/8 ba" in second["display_data"][0]["data"]["text/plain"]
    last = second["update_display_data"][-1]["data"]["text/html"]
    assert '<progress value="1.0000"' in last and "100%  8/8 ba  took" in last and "&lt;b&gt;$x$ 1.0000" in last

    checks = """
assert_same_bits(trainer.state.model, unbroken.state.model)
assert "stretto-progress" not in [thread.name for thread in threading.enumerate()]
"""
    assert "error" not in run_cell(checks)
