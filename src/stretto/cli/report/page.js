"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const controls = document.getElementById("controls");
const switches = data.runs.map((_, run) => document.getElementById(`run-${run}`));
const DASHES = [[], [7, 4], [2, 3], [11, 3, 2, 3]];
const SYMBOLS = ["circle", "square", "diamond", "triangle-up"];
const FEW = 5; // With more runs than this on show, raw values and markers would bury the lines.

const add = (parent, tag, properties) => parent.appendChild(Object.assign(document.createElement(tag), properties));

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

// The eye can tell about ten colours apart, so each further ten runs get another dash.
function look(run) {
  const palette = css("--series").split(/\s+/);
  const round = Math.floor(run / palette.length) % DASHES.length;
  return { color: palette[run % palette.length], dashes: DASHES[round], symbol: SYMBOLS[round] };
}

const colour = (run) => look(run).color;

function paint(swatch) {
  const { color, dashes } = look(Number(swatch.dataset.run));
  let at = 0;
  const stops = dashes.map((length, index) => `${index % 2 ? "transparent" : color} ${at}px ${(at += length)}px`);
  swatch.style.background = stops.length ? `repeating-linear-gradient(90deg, ${stops})` : color;
}

function addSwatch(parent, run) {
  const swatch = add(parent, "i", { className: "swatch" });
  swatch.dataset.run = run;
  paint(swatch);
}

// Plotly makes a class of each trace's uid, so a style rule can fade the other runs with no redrawing.
function focusOn(run) {
  const rules = `.scatterlayer .trace:not([class*="run${run}x"]) { opacity: .1 !important; }
    #legend label:not([data-focus="${run}"]) { opacity: .35; }`;
  document.getElementById("focus").textContent = run === undefined || !switches[run].checked ? "" : rules;
}

// Plotly reads tags and entities in the names that it shows.
const literal = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function horizontalAxis() {
  const key = new FormData(controls).get("axis");
  if (key !== "seconds") return { key, suffix: "", label: `${key} %{x:,.0f}`, of: (columns) => columns[key] };
  const longest = Math.max(...data.runs.map((run) => run.end.seconds[0]));
  const [size, suffix] = longest > 7200 ? [3600, " h"] : longest > 300 ? [60, " min"] : [1, " s"];
  return { key, suffix, label: `%{x:.4~g}${suffix}`, of: (columns) => columns.seconds.map((time) => time / size) };
}

function curves(chart, series, axis) {
  const { color, dashes, symbol } = look(series.run);
  const dash = dashes.map((length) => `${length}px`).join() || "solid";
  const few = switches.filter((each) => each.checked).length <= FEW;
  const trace = (columns, what, style) => ({
    x: axis.of(columns),
    y: columns.value,
    run: series.run,
    name: literal(`${data.runs[series.run].name} · ${series.name}`),
    hovertemplate: `%{fullData.name}<br><b>%{y:.5~g}</b> ${what} ${axis.label}<extra></extra>`,
    mode: "lines",
    line: { color, dash, width: 1.8, shape: chart.scale ? "hv" : "linear" },
    ...style,
  });
  const count = series.points.value.length;
  const star = { symbol: "star", size: 11, color, line: { color: css("--card"), width: 0.7 } };
  const best = trace(series.best, "is the best, at", { mode: "markers", marker: star, cliponaxis: false });
  best.meta = `best of ${best.name}`;
  if (series.evaluation || count === 1) {
    const mode = count <= (few ? 60 : 1) ? "lines+markers" : "lines";
    const line = { color, width: 1.8, dash: chart.paired ? "5px,4px" : dash };
    const marker = { symbol, color: css("--card"), size: 7, line: { color, width: 2 } };
    return [trace(series.points, "at", { mode, line, marker, cliponaxis: false }), best];
  }
  if (!series.trend.value.length) return [trace(series.points, "at"), best];
  const raw = few ? [trace(series.points, "at", { opacity: 0.28, line: { color, width: 1 } })] : [];
  return [...raw, trace(series.trend, "mean near"), best];
}

// Marks lie on an axis of their own, from 0 to 1, so they stay at the chart's edges whatever its values are.
function marks(run, columns, what, axis, height, marker) {
  return {
    x: axis.of(columns),
    y: columns.value.map(() => height),
    yaxis: "y2",
    run,
    text: columns.value.map((count) => (count > 1 ? `${what} × ${count}, from` : `${what} at`)),
    name: literal(data.runs[run].name),
    meta: what,
    hovertemplate: `%{fullData.name}<br>%{text} ${axis.label}<extra></extra>`,
    mode: "markers",
    marker: { color: colour(run), size: 6, line: { color: colour(run), width: 1.3 }, ...marker },
  };
}

function layout(chart, axis, runs) {
  const logarithmic = chart.scale || (controls.elements.log.checked && chart.positive);
  const ticks = { gridcolor: css("--grid"), zeroline: false, automargin: true, ticklabelstandoff: 6 };
  const resumeLines = (run) =>
    axis.of(data.runs[run].resumes).map((x) => ({
      type: "line", layer: "below", x0: x, x1: x, yref: "paper", y0: 0, y1: 1,
      opacity: 0.6, line: { color: colour(run), width: 1.2, dash: "2px,3px" },
    }));
  const vertical = chart.scale
    ? { tickvals: chart.powers.map((power) => 2 ** power), ticktext: chart.powers.map((power) => `2<sup>${power}</sup>`) }
    : { exponentformat: chart.small ? "e" : "B", minexponent: 3, minorloglabels: "complete", nticks: 7 };
  const visible = data.runs.filter((_, index) => switches[index].checked);
  const end = Math.max(0, ...visible.flatMap((run) => [...axis.of(run.end), ...axis.of(run.resumes)]));
  const span = { range: [0, 1.02 * end || 1], ticksuffix: axis.suffix, tickangle: 0 };
  return {
    margin: { l: 48, r: 16, t: 12, b: 30 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: css("--faint") },
    hoverlabel: { bgcolor: css("--card"), bordercolor: css("--edge"), align: "left", font: { color: css("--ink") } },
    showlegend: false,
    uirevision: `${axis.key} ${logarithmic}`,
    xaxis: { ...ticks, showgrid: false, linecolor: css("--edge"), ...span },
    yaxis: { ...ticks, ...vertical, type: logarithmic ? "log" : "linear", rangemode: chart.fromZero ? "tozero" : "normal" },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    shapes: runs.flatMap(resumeLines),
  };
}

function draw(chart) {
  const axis = horizontalAxis();
  const shown = chart.series.filter((series) => switches[series.run].checked);
  const runs = [...new Set(shown.map((series) => series.run))];
  const showsDiscards = chart === data.charts[0] || chart.scale;
  const traces = [
    ...[...shown].reverse().flatMap((series) => curves(chart, series, axis)), // The best run lies on top.
    ...shown.map(({ run, gaps }) => marks(run, gaps, "non-finite", axis, 0.97, { symbol: "triangle-up-open", size: 8 })),
    ...runs.map((run) => marks(run, data.runs[run].resumes, "resumed", axis, 0.97, { opacity: 0 })),
    ...(showsDiscards ? runs : []).flatMap((run) => [
      marks(run, data.runs[run].discards, "discarded", axis, 0.025, { symbol: "x-thin" }),
      marks(run, data.runs[run].skips, "skipped", axis, 0.025, { symbol: "line-ns", size: 8 }),
      marks(run, data.runs[run].rollbacks, "rolled back", axis, 0.9, { symbol: "triangle-left", size: 9 }),
      marks(run, data.runs[run].milestones, "milestone", axis, 0.97, { symbol: "diamond-open", size: 8 }),
    ]),
  ];
  const options = { displayModeBar: false, showTips: false, responsive: true, doubleClick: "reset" };
  chart.stale = false;
  const drawn = traces.filter((trace) => trace.x.length).map((trace, index) => ({ ...trace, uid: `run${trace.run}x${index}` }));
  const isNew = !chart.plot.on;
  Plotly.react(chart.plot, drawn, layout(chart, axis, runs), options);
  if (isNew) {
    chart.plot.on("plotly_hover", (event) => focusOn(event.points[0].data.run));
    chart.plot.on("plotly_unhover", () => focusOn());
  }
}

function measure(chart) {
  const values = chart.series.flatMap((series) => series.points.value);
  const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0] ?? 1));
  chart.positive = low >= 0 && high > 0;
  chart.small = Math.max(high, -low) < 1000;
  chart.paired = new Set(chart.series.map((series) => series.name)).size > 1;
  chart.scale &&= low > 0;
  if (chart.scale) {
    const [first, last] = [Math.floor(Math.log2(low)), Math.ceil(Math.log2(high))];
    const step = Math.ceil((last - first + 1) / 6);
    chart.powers = Array.from({ length: 6 }, (_, index) => first + index * step);
  }
}

function addCard(chart) {
  const card = add(document.getElementById("charts"), "section", { className: "card" });
  const heading = add(card, "h2", { textContent: chart.title });
  if (chart.paired) add(heading, "small", { textContent: "— training    ○ evaluation" });
  chart.plot = add(card, "div", { className: "plot" });
  // A run may log hundreds of metrics, so a chart is drawn only once it is near the screen.
  const watch = (entries) => {
    chart.near = entries.at(-1).isIntersecting;
    if (chart.near && chart.stale) draw(chart);
  };
  new IntersectionObserver(watch, { rootMargin: "1500px" }).observe(chart.plot);
}

function redraw() {
  document.querySelectorAll(".swatch").forEach(paint);
  for (const label of document.querySelectorAll("#legend label")) label.classList.toggle("off", !label.control.checked);
  for (const chart of data.charts) {
    chart.stale = true;
    if (chart.near) draw(chart);
  }
}

function addToLegend({ name }, run) {
  const label = add(document.getElementById("legend"), "label", { htmlFor: `run-${run}` });
  label.dataset.focus = run;
  addSwatch(label, run);
  label.append(name);
  // The label's own action would scroll back up to the switch.
  label.onclick = (event) => (event.preventDefault(), switches[run].click());
  label.ondblclick = () => {
    const alone = switches.every((each, index) => each.checked === (index === run));
    switches.forEach((each, index) => (each.checked = alone || index === run));
    document.dispatchEvent(new Event("change"));
  };
}

function showKey(name, owners) {
  document.getElementById(`key-${name}`).hidden = !owners.some((owner) => owner[name].value.length);
}

if (data.runs.length > 1) data.runs.forEach(addToLegend);
data.charts.forEach(measure);
data.charts.forEach(addCard);
for (const name of ["resumes", "discards", "skips", "rollbacks", "milestones"]) showKey(name, data.runs);
showKey("gaps", data.charts.flatMap((chart) => chart.series));
controls.hidden = !data.charts.length;
document.addEventListener("change", (event) => event.target.type === "range" || redraw());
for (const element of document.querySelectorAll("[data-focus]")) {
  element.onmouseenter = () => focusOn(element.dataset.focus);
  element.onmouseleave = () => focusOn();
}
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
addEventListener("beforeprint", () => data.charts.filter((chart) => chart.stale).forEach(draw));
redraw();
