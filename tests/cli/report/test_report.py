import subprocess
import sys
import warnings
from itertools import pairwise

import pytest
import torch

from stretto import Callback, Event
from tests.cli.report.pages import ODD, data_of, line, report, stretto, traces, write_run
from tests.support import Watch, batches, make_trainer, metrics_lines


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A plain run, and an fp16 one that discards step 3 and is resumed after step 5."""
    folder, spoilt = tmp_path_factory.mktemp("runs"), batches(8)
    spoilt[2][0][0, 0] = torch.nan
    common = {"eval_dataloader": batches(1), "eval_interval": "4ba", "log_interval": "2ba"}
    make_trainer(train_dataloader=batches(8), run_dir=folder / "plain", **common).fit()
    stop = Watch(Event.BATCH_END, lambda state: state.step == 5 and state.request_stop())
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            make_trainer(
                train_dataloader=spoilt, precision="fp16", run_dir=folder / "half", callbacks=[stop], **common
            ).fit()
    return folder / "plain", folder / "half"


def test_the_page_draws_the_logged_values_and_marks_on_each_axis_with_no_request(browser, runs, tmp_path):
    page = report(tmp_path, *runs)
    browser.open(page)
    titles = browser.run("[...document.querySelectorAll('main h2')].map((each) => each.firstChild.textContent)")
    assert titles == ["Loss", "Learning rate", "Loss scale", "Samples per second"]
    assert browser.texts("#controls .choice label") == ["Batches", "Samples", "Time", "Log scale"]
    for axis in ("seconds", "sample", "batch"):
        browser.click(f"[value={axis}]")
        drawn = traces(browser)
        for run in runs:
            for name in ("train/loss", "eval/loss"):
                lines = [each for each in metrics_lines(run) if name in each]
                assert drawn[f"{run.name} · {name}"] == [
                    pytest.approx([each[axis] for each in lines], abs=1e-3),
                    pytest.approx([each[name] for each in lines]),
                ]
        if axis != "seconds":
            size = 8 if axis == "sample" else 1
            assert (drawn["discarded"][0], drawn["resumed"][0]) == ([3 * size], [5 * size])
    assert browser.run("document.querySelector('.plot').querySelectorAll('.js-line').length") == 5  # With the resume's.
    assert traces(browser, 2)["half · loss_scale"][1] == [each["loss_scale"] for each in metrics_lines(runs[1])]

    browser.click("[name=log]")
    assert browser.run("document.querySelector('.plot').layout.yaxis.type") == "log"
    browser.click("#legend li:last-child .name")
    assert set(traces(browser)) == {"plain · train/loss", "plain · eval/loss", "best of plain · eval/loss"}
    assert browser.texts("#runs .setting") == ["precision", "callbacks", "fp32", "[]", "fp16", '["Watch"]']
    assert browser.requests() == [page.as_uri()] and browser.problems() == []


@pytest.mark.parametrize("width", [360, 1280])
def test_users_text_stays_text_and_the_page_fits_its_window(browser, tmp_path, width):
    name, lines = "<b onclick=a()>$x$ &amp; %{y}", [line(batch, **{f"eval/{ODD}": batch}) for batch in (1, 2, 3)]
    odd = write_run(tmp_path / name, lines, status=ODD, reason=ODD, settings={ODD: ODD, "same": ODD})
    page = report(
        tmp_path,
        odd,
        write_run(tmp_path / "other", lines[:1], settings={"same": ODD}),
        "--best",
        f"eval/{ODD}",
        "--mode",
        "max",
    )
    browser.open(page, width)
    assert browser.texts("main h2")[0] == f"eval/{ODD}" and f"Best eval/{ODD}" in browser.texts("#runs thead th")
    assert browser.texts("#verdict")[0].startswith(f"{name} has the highest eval/{ODD}: 3.0000, at batch 3.")
    assert browser.texts("#runs .name") == [name, "other"]
    assert browser.texts("#runs td.status")[0] == ODD + ODD
    assert browser.texts("#runs .setting")[:2] == [ODD, ODD] and browser.texts("#shared td") == [ODD]
    browser.run("Plotly.Fx.hover(document.querySelector('.plot'), [{curveNumber: 2, pointNumber: 1}])")
    assert browser.texts(".hovertext") == [f"{name} · eval/{ODD}2 at batch 2"]
    assert browser.run("document.querySelectorAll('img, [onclick]').length") == 0
    assert browser.run("document.documentElement.scrollWidth") <= width
    assert browser.requests() == [page.as_uri()] and browser.problems() == []


def test_twenty_runs_are_ranked_by_their_best_value_and_each_has_a_line_of_its_own(browser, tmp_path):
    folders = []
    for number in range(20):
        top = (7 * number % 20) / 20
        lines = [line(batch, **{"eval/loss": 1, "eval/f1": top - (batch not in (2, 3))}) for batch in (1, 2, 3, 4)]
        settings = {"checkpoints": {"best": "eval/f1", "mode": "max"}, "seed": 0, "rate": number}
        settings |= {f"knob{index}": number % index for index in range(2, 7)} | {"config": {"rate": number}}
        folders.append(write_run(tmp_path / f"r{number}", lines, settings=settings))
    browser.open(report(tmp_path, *folders))
    order = sorted(range(20), key=lambda number: -(7 * number % 20))
    assert browser.texts("#runs .name") == [f"r{number}" for number in order]
    assert browser.texts("#verdict") == ["r17 has the highest eval/f1: 0.9500, at batch 2. r14 is 0.05 behind."]
    assert browser.texts("#runs thead th")[2:5] == ["Best eval/f1", "At batch", "config.rate\nrate"]
    assert browser.texts("#runs tbody tr:last-child td")[1:4] == ["0.0000", "2", "0"]
    assert browser.texts("#differing thead th")[-1] == "knob6" and browser.texts("main h2")[0] == "eval/f1"

    lines = "[...document.querySelector('.plot').querySelectorAll('.js-line')]"
    assert len(set(browser.run(f"{lines}.map((each) => each.style.stroke + each.style.strokeDasharray)"))) == 20
    browser.point_at("#legend [data-focus='1']")
    assert browser.run(f"{lines}.map((each) => getComputedStyle(each.closest('.trace')).opacity)").count("1") == 1
    assert browser.problems() == []


def test_each_phases_loss_is_drawn_with_its_evaluation(tmp_path):
    names = ["train/critic/loss", "train/critic/loss/penalty", "train/maker/loss", "eval/critic/loss"]
    page = report(tmp_path, write_run(tmp_path / "run", [line(1, **dict.fromkeys(names, 1))]))
    assert [(chart["title"], [each["name"] for each in chart["series"]]) for chart in data_of(page)["charts"]] == [
        ("Loss of critic", ["train/critic/loss", "eval/critic/loss"]),
        ("Loss of maker", ["train/maker/loss"]),
        ("train/critic/loss/penalty", ["train/critic/loss/penalty"]),
    ]
    assert "Last train/maker/loss" in page.read_text("utf-8")


def test_images_and_tables_are_shown_by_step_and_their_text_stays_text(browser, tmp_path):
    class Samples(Callback):
        def batch_end(self, state, logger):
            logger.log_images("pictures", torch.zeros(1, 5, state.step))
            logger.log_table(ODD, [{ODD: ODD, "step": state.step}])

    run = tmp_path / "run"
    make_trainer(callbacks=[Samples()], run_dir=run).fit()
    min((run / "media" / "pictures").iterdir()).unlink()
    browser.open(page := report(tmp_path, run))
    width = "(shown = document.querySelector('figure img')).decode().then(() => shown.naturalWidth)"
    slide = "for (each of media.querySelectorAll('input')) each.value = {}, each.dispatchEvent(new Event('input'))"
    for step in (4, 2):
        assert (browser.run(width), browser.texts("figure :is(th, td)")) == (step, [ODD, "step", ODD, str(step)])
        browser.run(slide.format(1))
    browser.run(slide.format(0))
    assert browser.texts("figure .note") == ["The file is lost or damaged."]
    assert browser.texts("#media h2") == [f"{ODD}batch 1", "picturesbatch 1"]
    assert browser.run("document.querySelectorAll('img').length") == 0
    assert {url for url in browser.requests() if not url.startswith("data:")} == {page.as_uri()}
    assert browser.problems() == []


def test_many_steps_of_media_are_thinned_but_for_the_best_and_no_other_file_is_read(tmp_path):
    def entry(step, file=None):
        file = file or f"media/t/{step:012}-{0:012}.json"
        return {"name": "t", "kind": "table", "step": step, "count": 1, "file": file}

    lines = [line(step, **{"eval/loss": abs(step - 333), "media_files": [entry(step)]}) for step in range(1, 1001)]
    run = write_run(tmp_path / "run", [*lines, line(1001, media_files=[entry(1001, "../private.json"), 7])])
    (tmp_path / "private.json").write_text('[{"a": 1}]')
    steps = [frame["step"] for frame in data_of(report(tmp_path, run))["media"][0]["series"][0]["frames"]]
    assert len(steps) == 50 and {1, 333, 1000} <= set(steps) and steps[-1] == 1000
    assert max(later - earlier for earlier, later in pairwise(steps)) <= 32


def test_a_run_with_no_lines_or_no_finite_value_still_gives_a_page(browser, tmp_path):
    lost = write_run(tmp_path / "lost", [line(1, **{"train/loss": None, "loss_scale": None})])
    browser.open(report(tmp_path, lost))
    assert traces(browser)["non-finite"][0] == [1] and "non-finite" in browser.texts("#runs td")
    browser.open(report(tmp_path, write_run(tmp_path / "new", [], status="running")))
    assert browser.texts(".note")[0] == "new has logged nothing yet." and browser.problems() == []


def test_a_live_run_loses_only_its_torn_line_and_damage_is_told(tmp_path):
    damage = ["\0\0\0\n", "[1]\n", '{"batch": "x"}\n', line(2, loss=9).replace("20", "NaN")]
    lines = [line(1, loss=3), *damage, line(2, loss=2, note="text", discarded={"steps": 5}), line(3, loss=1)[:-9]]
    run = write_run(tmp_path / "live", lines)
    (run / "run.json").write_text('{"status": "runn')
    page = report(tmp_path, run)
    drawn = {chart["title"]: chart["series"][0]["points"]["value"] for chart in data_of(page)["charts"]}
    assert drawn == {"loss": [3, 2], "Samples per second": [20]}
    assert "live: 4 damaged line(s)" in page.read_text("utf-8")


def test_a_remote_run_gives_the_same_curves_as_a_local_one(tmp_path, runs):
    import fsspec

    remote = f"memory://{tmp_path.name}/half"
    for name in ("run.json", "metrics.jsonl"):
        fsspec.filesystem("memory").pipe_file(f"{remote}/{name}", (runs[1] / name).read_bytes())
    assert data_of(report(tmp_path, remote)) == data_of(report(tmp_path, runs[1]))


def test_a_parameter_group_gets_a_chart_only_if_its_rate_differs(tmp_path):
    run = write_run(tmp_path / "run", [line(1, **{"lr": 0.1, "lr/0": 0.1, "lr/1": 0.1, "lr/2": 0.5})])
    assert [chart["title"] for chart in data_of(report(tmp_path, run))["charts"]] == ["Learning rate", "lr/2"]


def test_runs_of_one_name_are_told_apart_by_their_parents(tmp_path):
    first, second = (write_run(tmp_path / parent / "run", [line(1, loss=1)]) for parent in "ab")
    assert [run["name"] for run in data_of(report(tmp_path, first, second, first))["runs"]] == ["a/run", "b/run"]


def test_a_million_lines_need_little_memory_and_no_torch_and_keep_their_spike(tmp_path):
    text = '{{"batch":{0},"epoch":0,"sample":{0},"token":0,"seconds":0,"train/loss":{1}}}\n'.format
    run = write_run(tmp_path / "long", (text(n, 99 if n == 654_321 else n % 7) for n in range(1, 1_000_001)))
    script = """
import sys
from stretto.cli import main
try:
    main(sys.argv[1:])
finally:
    assert "torch" not in sys.modules
    if sys.platform == "linux":
        peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
        assert int(peak.split()[1]) < 200_000, peak
"""
    subprocess.run([sys.executable, "-c", script, "report", run, "-o", tmp_path / "page.html"], check=True)
    points = data_of(tmp_path / "page.html")["charts"][0]["series"][0]["points"]
    assert len(points["value"]) <= 2002 and points["batch"][-1] == 1_000_000
    assert points["batch"][points["value"].index(99)] == 654_321


def test_an_earlier_report_is_replaced_and_the_users_own_page_is_not(tmp_path, capsys):
    run, page = write_run(tmp_path / "run", [line(1, score=1)]), tmp_path / "page.html"
    assert [stretto("report", run, "-o", page) for _ in range(2)] == [0, 0]
    page.write_text("<title>Mine</title>")
    assert stretto("report", run, "-o", page) == 2
    assert "is not a Stretto report" in capsys.readouterr().err and page.read_text() == "<title>Mine</title>"


def test_mistakes_are_named_and_overwrite_nothing(tmp_path, capsys, monkeypatch):
    run, page = write_run(tmp_path / "runs" / "a", [line(1, score=1)]), tmp_path / "page.html"
    for arguments, message in [
        ((tmp_path / "absent", "-o", page), "absent' does not exist"),
        ((run.parent, "-o", page), f"Name runs in it, such as '{run}'"),
        ((run, "-o", run / "run.json"), "is no HTML file"),
        ((run, "-o", page, "--best", "absent"), "No run has logged 'absent'. Give --best one that they have: score"),
        ((run, "-o", page, "--best", "score"), "Add --mode min or --mode max"),
        ((run, "-o", run), "is no HTML file"),
        ((run, "-o", run / "run.json" / "page.html"), "can't be written"),
    ]:
        assert stretto("report", *arguments) == 2
        assert message in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "plotly", None)
    assert stretto("report", run, "-o", page) == 2
    assert 'pip install "stretto[report]"' in capsys.readouterr().err
    assert not page.exists() and (run / "run.json").read_text() == "{}"
