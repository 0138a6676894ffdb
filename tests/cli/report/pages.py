"""Writes run folders, and makes their report."""

import json
import re

import pytest

from stretto.cli import main

ODD = "</script><!--<img src=x onerror=alert(1)>$title ${data} $x^2$ %{y} &amp; \"é'"


def stretto(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code


def report(folder, *run_dirs):
    assert stretto("report", *run_dirs, "--output", folder / "page.html") == 0
    return folder / "page.html"


def data_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page.read_text("utf-8"))[1])


def line(batch, **values):
    counters = {"batch": batch, "epoch": 0, "sample": 10 * batch, "token": 0, "seconds": batch / 2}
    return json.dumps(counters | values) + "\n"


def write_run(folder, lines, **facts):
    folder.mkdir(parents=True)
    with (folder / "metrics.jsonl").open("w") as file:
        file.writelines(lines)
    (folder / "run.json").write_text(json.dumps(facts))
    return folder


def traces(browser, chart=0):
    drawn = f"document.querySelectorAll('.plot')[{chart}].data"
    return dict(browser.run(f"{drawn}.map((trace) => [trace.meta ?? trace.name, [trace.x, trace.y]])"))
