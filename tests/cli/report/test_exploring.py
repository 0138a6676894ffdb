"""Uses the page with a mouse, a keyboard and a finger, and checks what it then draws."""

import json
import math
from itertools import combinations, pairwise
from urllib.parse import urlencode

import pytest

from tests.cli.report.pages import ODD, line, report, traces, write_run

AREA = ".plot .nsewdrag"
NAMES = ["long", "short", "wide"]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Three runs, the best first, which were all resumed at batch 20. The loss is `rank / batch`."""
    folder = tmp_path_factory.mktemp("runs")
    configs = [{"lr": 0.01, "width": 128, "note": "a b"}, {"lr": 3e-05, "width": 32}, {"lr": 0.002, "width": 1024}]
    for rank, (name, config, length) in enumerate(zip(NAMES, configs, [100, 50, 60], strict=True), 1):
        lines = [line(batch, **{"eval/loss": rank / batch}) for batch in range(1, length + 1)]
        facts = {"status": "failed" if name == "wide" else "finished", "resumes": [{"batch": 20}]}
        write_run(folder / name, lines, settings={"config": config, "head": {"width": rank}}, **facts)
    return report(folder, *(folder / name for name in NAMES))


def listed(browser):
    return browser.texts("#runs tbody tr:not([hidden]) .name")


def shown(browser):
    """The runs in the first chart. The table and the legend must say the same."""
    drawn = sorted({name.partition(" · ")[0] for name in traces(browser) if " · " in name and "best of" not in name})
    for part in ("#runs", "#legend"):
        assert sorted(browser.texts(f"{part} [data-focus]:not([hidden]) [aria-pressed=true]")) == drawn
    return drawn


def ranges(browser, axis="x"):
    return browser.run(f"[...document.querySelectorAll('.plot')].map((plot) => plot._fullLayout.{axis}axis.range)")


def boxes(browser, selector):
    found = f"[...document.querySelector('.plot').querySelectorAll({json.dumps(selector)})]"
    return browser.run(f"{found}.map((element) => element.getBoundingClientRect().toJSON())")


def bright(browser):
    """The numbers of the runs that have a trace in the first chart that is not faded."""
    script = """[...document.querySelector('.plot').querySelectorAll('.scatterlayer .trace')]
        .filter((trace) => getComputedStyle(trace).opacity > 0.2).map((trace) => trace.__data__[0].trace._input.run)"""
    return set(browser.run(script))


def test_runs_are_sorted_by_the_value_of_a_setting_and_those_without_it_come_last(browser, page):
    browser.open(page)
    for name, order in [
        ("config.lr", ["short", "wide", "long"]),
        ("config.lr", ["long", "wide", "short"]),
        ("config.width", ["short", "long", "wide"]),
        ("config.note", NAMES),
        ("config.note", NAMES),
        ("Batches", ["short", "wide", "long"]),
    ]:
        browser.click(f"[data-sort='{name}']")
        assert listed(browser) == browser.texts("#legend .name") == order
        assert browser.texts("[aria-sort]") == browser.texts("#sort :checked") == [name]
    browser.run("sort.value = '', sort.dispatchEvent(new Event('change'))")
    browser.click("#reverse")
    assert listed(browser) == NAMES[::-1] and browser.problems() == []


def test_a_filter_chooses_the_rows_and_the_curves_and_its_mistakes_are_named(browser, page):
    browser.open(page)
    for text, kept, mistake in [
        ("lr < 1e-2", ["short", "wide"], ""),
        ("LR=0.00003", ["short"], ""),
        ("config.width=32|1024, status!=failed", ["short"], ""),
        ('note=“a b” "Best eval/loss"<=0.01', ["long"], ""),
        ("O", ["long", "short"], ""),
        ("absent", [], ""),
        ("lr>", NAMES, ""),
        ("rate=1 ng", ["long"], 'rate=1 is ignored. No setting or column is called "rate".'),
        ("width=32", NAMES, 'Write one of "config.width", "head.width".'),
        ("lr<low", NAMES, 'lr< needs a number, not "low".'),
    ]:
        browser.type("#filter", text)
        assert listed(browser) == shown(browser) == kept, text
        (message,) = browser.texts("#mistakes")
        assert mistake in message if mistake else not message
        assert browser.texts("#count") == [f"{len(kept)} of 3 shown"]
    assert browser.problems() == []


@pytest.mark.parametrize(("axis", "end"), [("sample", 1020), ("seconds", 51)])
def test_charts_zoom_together_and_a_double_click_returns_to_the_whole_of_the_chosen_axis(browser, page, axis, end):
    browser.open(page)
    browser.click(f"[value={axis}]")
    browser.drag(AREA, (0.25, 0.5), (0.5, 0.5))
    assert ranges(browser) == [pytest.approx([end / 4, end / 2], rel=0.01)] * 2
    browser.press(AREA, times=2)
    assert ranges(browser) == [pytest.approx([0, end])] * 2 and browser.problems() == []


def test_a_zoom_outlasts_other_runs_the_log_scale_and_another_axis_until_it_is_reset(browser, page):
    browser.open(page, fragment="#hide=long")
    whole = ranges(browser, "y")
    browser.drag(AREA, (0.25, 0.5), (0.5, 0.5))
    low, high = ranges(browser, "y")[0]
    assert low < 2 / 30 and 3 / 16 < high < 0.25  # The values on show fill the chart.
    browser.drag(AREA, (0.1, 0.25), (0.9, 0.75))
    across, up = ranges(browser)[0], ranges(browser, "y")[0]
    assert up == pytest.approx([low + (high - low) / 4, high - (high - low) / 4], rel=0.01)
    browser.click("#show-all")
    assert shown(browser) == NAMES and (ranges(browser)[0], ranges(browser, "y")[0]) == (across, up)
    browser.click("[name=log]")
    assert ranges(browser)[0] == across and ranges(browser, "y")[0] == pytest.approx([*map(math.log10, up)])
    browser.click("[value=sample]")
    assert ranges(browser)[0] == pytest.approx([10 * batch for batch in across])
    for control in ("[name=log]", "#legend .name", "#reset-zoom"):
        browser.click(control)
    assert ranges(browser)[0] == [0, 612] and ranges(browser, "y") == whole
    assert browser.run("document.querySelector('#reset-zoom').disabled") and browser.problems() == []


def test_the_gestures_that_the_page_explains_hide_a_run_and_show_it_alone(browser, page):
    browser.open(page)
    explained = browser.run("gestures.innerText")
    assert "double-click to show it alone" in explained and "Drag over a chart" in explained
    for target in ("#runs [data-focus='1'] td", "#runs [data-focus='1'] .name", "#legend [data-focus='1']"):
        for expected in (["short"], NAMES):
            browser.press(target, times=2)
            assert shown(browser) == expected
    browser.press("#runs .name")
    browser.type("#filter", "wide")
    browser.press("#show-all")
    assert shown(browser) == NAMES and browser.run("filter.value + location.hash") == ""


def test_back_and_a_link_give_the_same_view(browser, page):
    def view():
        controls = "[filter.value, ...[...document.querySelectorAll('input:checked')].map((input) => input.value)]"
        return shown(browser), listed(browser), ranges(browser), ranges(browser, "y"), browser.run(controls)

    browser.open(page)
    browser.press("#legend [data-focus='1']", times=2)
    browser.type("#filter", "lr<0.01")
    for control in ("[data-sort='config.lr']", "#reverse", "[value=seconds]", "[name=log]"):
        browser.click(control)
    browser.drag(AREA, (0.2, 0.2), (0.6, 0.8))
    before, fragment = view(), browser.run("location.hash")
    assert before[:2] == (["short"], ["wide", "short"])
    browser.visit("about:blank")
    browser.back()
    assert view() == before
    browser.open(page, fragment=fragment)
    assert view() == before
    browser.run("new Promise((done) => { addEventListener('hashchange', () => done()); location.hash = 'hide=wide' })")
    assert shown(browser) == ["long", "short"] and ranges(browser)[0] == [0, 102]


def test_the_urls_text_stays_text_and_what_the_page_lacks_is_left_out(browser, page, tmp_path):
    wrong = dict.fromkeys(["only", "hide", "sort", "axis", "x", "log"], ODD) | {"y.Loss": "9_1"}
    browser.open(page, fragment="#" + urlencode(wrong | {"filter": '"<img src=x>"=1'}) + "&%E0%")
    assert shown(browser) == listed(browser) == NAMES and ranges(browser)[0] == [0, 102]
    assert 'called "<img src=x>"' in browser.texts("#mistakes")[0] and browser.run("document.images.length") == 0

    name = "a&b=c #1+é%20<i>"
    odd = report(tmp_path, *(write_run(tmp_path / run, [line(1, loss=1)]) for run in (name, "other")))
    browser.open(odd)
    browser.click("#legend .name")
    browser.open(odd, fragment=browser.run("location.hash"))
    assert shown(browser) == ["other"]


def test_a_highlight_fades_all_of_the_other_runs_and_ends_when_its_run_is_hidden(browser, page):
    browser.open(page)
    assert bright(browser) == {0, 1, 2} and browser.run("document.querySelectorAll('.shapelayer path').length") == 0
    assert traces(browser)["resume line"][0] == [20, 20, None]
    browser.point_at("#legend [data-focus='1']")
    assert bright(browser) == {1}
    browser.press("#legend [data-focus='1']")
    assert bright(browser) == {0, 2}
    browser.point_at(".plot .trace[class*=run0x] .point")
    browser.wait_until("document.querySelector('.hovertext')")
    assert bright(browser) == {0}


def test_marks_at_one_step_do_not_cover_each_other(browser, tmp_path):
    lines = [line(batch, **{"train/loss": None if batch == 2 else 1}) for batch in (1, 2, 3)]
    browser.open(report(tmp_path, *(write_run(tmp_path / name, lines, resumes=[{"batch": 2}]) for name in NAMES)))
    marks = boxes(browser, ".xy2 .point")
    assert len(marks) == 6
    assert all(one["bottom"] <= other["top"] or other["bottom"] <= one["top"] for one, other in combinations(marks, 2))


def test_a_spike_is_drawn_among_many_runs_and_the_key_explains_the_mean(browser, tmp_path):
    for run in range(7):
        losses = {batch: 50 if (run, batch) == (3, 200) else 1 for batch in range(1, 401)}
        write_run(tmp_path / f"r{run}", [line(batch, **{"train/loss": loss}) for batch, loss in losses.items()])
    browser.open(report(tmp_path, *tmp_path.iterdir()))
    tallest = max(box["height"] for box in boxes(browser, ".js-line"))
    assert ranges(browser, "y")[0][1] > 50 and tallest > 0.8 * boxes(browser, ".nsewdrag")[0]["height"]
    assert "local mean" in browser.run("key.innerText")


def test_log_scale_labels_are_apart_and_true_for_any_span_of_values(browser, tmp_path):
    spans = [(2.29, 2.31), (1, 5), (0.3, 2.4), (0.05, 2.5), (0.01, 9), (1e-9, 3e-3), (1e-30, 1e30), (7, 7)]
    lines = [line(end + 1, **{f"m{span}": span[end] for span in spans}) for end in (0, 1)]
    browser.open(report(tmp_path, write_run(tmp_path / "run", lines)), fragment="#log=1")
    script = """[...document.querySelectorAll('.plot')].map((plot) => [...plot.querySelectorAll('.ytick text')].map(
        (label) => ({...label.getBoundingClientRect().toJSON(), text: label.textContent, log: label.__data__.x})))"""
    charts = browser.run(script)
    assert len(charts) > len(spans)
    for labels in charts:
        assert len(labels) >= 2 and all(upper["bottom"] < lower["top"] for lower, upper in pairwise(labels)), labels
        assert [math.log10(float(label["text"].replace(",", ""))) for label in labels] == pytest.approx(
            [label["log"] for label in labels]
        )


def test_on_a_phone_a_sideways_swipe_zooms_and_an_upward_one_scrolls(browser, page):
    browser.open(page, 390, 500, touch=True)
    assert "Swipe sideways" in browser.run("gestures.innerText")
    browser.place(".plot")
    browser.swipe(AREA, (0.25, 0.5), (0.75, 0.5))
    browser.wait_until("location.hash")
    zoomed, before = ranges(browser), browser.run("scrollY")
    assert zoomed[0] == pytest.approx([25.5, 76.5], rel=0.02)
    browser.swipe(AREA, (0.5, 0.9), (0.5, 0.1))
    browser.wait_until(f"scrollY > {before} + 50")
    assert ranges(browser) == zoomed and browser.problems() == []
