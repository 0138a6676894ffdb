import io
import logging
import os
import re
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from rich.text import Text

from stretto.reporting import live_bar, progress
from stretto.reporting.progress import open_progress
from stretto.time import Clock, Time, Timer


class SteppedClock(Clock):
    """Steps of 10 samples that take half a second each; an epoch is 40 of them."""

    def __init__(self, max_duration="100ba", tokens_per_step=0):
        super().__init__(Timer(), Time.from_timestring(max_duration))
        self.steps_per_epoch = 40
        self.tokens_per_step = tokens_per_step

    def step(self, steps=1, seconds=0.5, **metrics):
        """Advance, and return a metrics line. In the name of a metric, `__` stands for a slash."""
        counts = self.timer.counts
        for _ in range(steps):
            counts.seconds += seconds
            self.timer.on_batch_complete(10, self.tokens_per_step)
            if counts.batch % self.steps_per_epoch == 0:
                self.timer.on_epoch_complete()
        line = {name: getattr(counts, name) for name in ("batch", "epoch", "sample", "token", "seconds")}
        return line | {name.replace("__", "/"): value for name, value in metrics.items()}


class Terminal(io.StringIO):
    """Follows the few control sequences that the display uses, to tell what is left on the screen."""

    def __init__(self):
        super().__init__()
        self.written = threading.Condition()

    def isatty(self):
        return True

    def write(self, text):
        with self.written:
            self.written.notify_all()
            return super().write(text)

    def wait_for(self, *texts):
        with self.written:
            assert self.written.wait_for(lambda: all(text in "".join(self.screen()) for text in texts), timeout=30)
            return self.screen()

    def screen(self):
        rows, row = [""], 0
        for piece in re.split(r"(\x1b\[[\d;?]*[A-Za-z]|\n)", self.getvalue().replace("\r", "")):
            if piece == "\n":
                row += 1
                rows += [""] * (row == len(rows))
            elif piece == "\x1b[1A":
                row -= 1
            elif piece == "\x1b[2K":
                rows[row] = ""
            elif not piece.startswith("\x1b"):
                rows[row] += piece
        return "\n".join(text.rstrip() for text in rows).rstrip().split("\n")


@pytest.fixture
def attach_terminal(monkeypatch):
    def attach(columns=80, streams=("stdout", "stderr")):
        terminal = Terminal()
        for name in streams:
            monkeypatch.setattr(sys, name, terminal)
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setattr(live_bar, "_SECONDS_BETWEEN_FRAMES", 0.005)
        return terminal

    return attach


@pytest.fixture
def wall(monkeypatch):
    wall = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: wall.now))
    return wall


def test_plain_lines_are_throttled_but_keep_the_first_flush_evaluations_and_the_end(capsys, wall):
    clock = SteppedClock()
    with open_progress(True, clock) as display:
        for batch in range(1, 101):
            wall.now = 6.0 * (batch >= 70)
            display.update(clock.step(train__loss=1 / batch, **({"eval__loss": 0.25} if batch == 30 else {})))
    out, err = capsys.readouterr()
    assert out == "" and "\x1b" not in err
    assert re.findall(r"(\d+)/100 ba", err) == ["1", "30", "70", "100"]
    assert ["eval loss 0.2500" in line for line in err.splitlines()] == [False, True, False, False]
    assert "loss 0.0100" in err.splitlines()[-1]


def test_a_final_state_that_was_just_shown_is_not_repeated(capsys):
    clock = SteppedClock()
    with open_progress(True, clock) as display:
        display.update(clock.step(100, eval__loss=1.0))
    assert capsys.readouterr().err.count("100%") == 1


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        ("2000ba", "  2%  50/2,000 ba  16:15 left"),
        ("5ep", " 25%  1.25/5 ep  1:15 left"),
        ("1000sp", " 50%  500/1k sp  0:25 left"),
        ("2e6tok", "  2%  50k/2M tok  16:15 left"),
        ("2h", "  0%  0:25/2:00:00  1:59:35 left"),
    ],
)
def test_progress_is_in_the_budgets_own_unit(capsys, budget, expected):
    clock = SteppedClock(budget, tokens_per_step=1000)
    with open_progress(True, clock) as display:
        display.update(clock.step(50, train__loss=2.5, lr=3e-4, discarded_steps=0))
    assert capsys.readouterr().err == f"{expected}  loss 2.5000  lr 3.00e-04  2k tok/s\n"


def test_after_a_resume_the_pace_counts_only_this_fit(capsys):
    clock = SteppedClock()
    clock.step(80, seconds=100)
    with open_progress(True, clock) as display:
        display.update(clock.step(10, train__loss=None, discarded_steps=3))
    assert capsys.readouterr().err == " 90%  90/100 ba  0:05 left  loss non-finite  3 discarded  20 sp/s\n"


def test_throughput_forgets_a_slow_start(capsys):
    clock = SteppedClock()
    with open_progress(True, clock) as display:
        display.update(clock.step(seconds=300, eval__loss=1))
        display.update(clock.step(50, eval__loss=1))
    assert "  20 sp/s" in capsys.readouterr().err.splitlines()[-1]


def test_a_disabled_display_prints_nothing_and_imports_no_rich():
    script = """
import sys
from stretto.reporting.progress import open_progress
with open_progress(False, None) as display:
    display.note("resumed")
    display.update({"batch": 1, "eval/loss": 1.0})
assert "rich" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_dumb_terminal_gets_plain_lines(attach_terminal, monkeypatch):
    terminal, clock = attach_terminal(), SteppedClock()
    monkeypatch.setenv("TERM", "dumb")
    with open_progress(True, clock) as display:
        display.update(clock.step(50))
    assert terminal.getvalue() == " 50%  50/100 ba  0:25 left  20 sp/s\n"


@pytest.mark.parametrize("columns", [60, 160])
def test_the_bar_fits_and_moves_between_flushes(attach_terminal, columns):
    terminal, clock = attach_terminal(columns), SteppedClock("100000ba", tokens_per_step=6170)
    with open_progress(True, clock) as display:
        display.update(clock.step(10, eval__loss=1.5, **{"eval/[/bold]:smile:": 0.75}))
        display.update(clock.step(10, train__loss=2.0, lr=1e-3, discarded_steps=12))
        clock.step(12_325)
        rows = terminal.wait_for("12%  12,345/100,000 ba  12:10:28 left", "12.3k")
    assert rows[1:] == [
        "loss 2.0000  lr 1.00e-03  12 discarded  12.3k tok/s",
        "eval loss 1.5000  [/bold]:smile: 0.7500",
    ]
    assert all(Text(row).cell_len <= columns for row in rows)


def test_the_last_frame_shows_every_metric_however_narrow_the_terminal(attach_terminal):
    terminal, clock = attach_terminal(60), SteppedClock()
    with open_progress(True, clock) as display:
        display.update(clock.step(100, **{f"eval/metric_{index}": 0.5 for index in range(9)}))
    assert "100%  100/100 ba  took" in terminal.screen()[0]
    assert "".join(terminal.screen()).count("0.5000") == 9


@pytest.mark.parametrize("columns", [24, 30, 44, 52])
def test_a_narrow_terminal_never_cuts_a_number_or_parts_it_from_its_name(attach_terminal, columns):
    terminal, clock = attach_terminal(columns), SteppedClock("1000ba", tokens_per_step=6170)
    items = {"loss 2.0000", "12 discarded", "12.3k tok/s", "eval loss 1.5000", "accuracy 0.7500", "perplexity 4.5000"}
    with open_progress(True, clock) as display:
        metrics = {"train__loss": 2, "eval__loss": 1.5, "eval__accuracy": 0.75, "eval__perplexity": 4.5}
        display.update(clock.step(500, discarded_steps=12, **metrics))
        live = terminal.wait_for("500/1,000 ba", "eval loss")
    assert len(live) == 3 and ("━" in live[0]) == (columns >= 44)
    assert {item for row in live[1:] for item in row.removesuffix(" …").split("  ")} <= items
    assert {item for row in terminal.screen() for item in row.split("  ")} >= items
    assert all(Text(row).cell_len <= columns for row in live + terminal.screen())


def test_prints_logs_and_notes_stay_whole_above_the_bar(attach_terminal, monkeypatch):
    terminal, clock = attach_terminal(60), SteppedClock()
    logger = logging.getLogger("test_progress")
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(sys.stderr)])
    with open_progress(True, clock) as display:
        display.note("[red]resumed")
        print("[/x] half", end="", flush=True)
        clock.step(7)
        terminal.wait_for("7/100")
        print(" and half")
        print("wide " * 20 + "end", file=sys.stderr)
        logger.warning("logged")
        print("unfinished", end="")
        kept = sys.stdout
    print("later", file=kept)
    rows = terminal.screen()
    assert rows[:5] == ["[red]resumed", "[/x] half and half", "wide " * 20 + "end", "logged", "unfinished"]
    assert "7/100" in rows[5] and rows[7:] == ["later"]
    assert logger.handlers[0].stream is terminal


def test_a_piped_stdout_keeps_its_prints(capsys, attach_terminal):
    terminal = attach_terminal(streams=["stderr"])
    with open_progress(True, SteppedClock()):
        print("result")
    assert capsys.readouterr().out == "result\n" and "result" not in terminal.getvalue()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_can_print_while_a_frame_is_being_drawn(attach_terminal, tmp_path):
    terminal = attach_terminal()
    with (tmp_path / "tty").open("w") as file:
        terminal.fileno = file.fileno
        with open_progress(True, SteppedClock()), terminal.written:
            time.sleep(0.05)  # The drawing thread is now stuck in a write, holding rich's locks.
            if (pid := os.fork()) == 0:
                try:
                    print("from a worker")
                finally:
                    os._exit(0)
            os.waitpid(pid, 0)
    assert "from a worker\n" in (tmp_path / "tty").read_text()


def test_an_exception_leaves_no_thread_and_restores_the_terminal(attach_terminal):
    terminal, threads = attach_terminal(), threading.enumerate()
    with pytest.raises(KeyboardInterrupt), open_progress(True, SteppedClock()):
        assert len(threading.enumerate()) == len(threads) + 1
        raise KeyboardInterrupt
    assert threading.enumerate() == threads
    assert sys.stdout is sys.stderr is terminal
    assert re.findall(r"\x1b\[\?25[hl]", terminal.getvalue())[-1] == "\x1b[?25h"
