// Turns the logged values and events into Plotly's traces. Each trace names its `run`, so that it fades with that run.

const FEW = 5; // With more runs than this on show, markers would bury the lines.
const MARK_PIXELS = 11;
const MARKS = {
  resumes: { what: "resumed", symbol: "triangle-down" },
  discards: { what: "discarded", symbol: "x-thin" },
  skips: { what: "skipped", symbol: "line-ns" },
  rollbacks: { what: "rolled back", symbol: "triangle-left" },
  milestones: { what: "milestone", symbol: "diamond-open" },
  gaps: { what: "non-finite", symbol: "triangle-up-open" },
};

// Plotly reads tags and entities in the names that it shows.
const literal = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function curveTraces(chart, series, axis) {
  const { color, dashes, symbol } = look(series.run);
  const dash = dashes.map((length) => `${length}px`).join() || "solid";
  const few = view.shown.length <= FEW;
  const trace = (points, what, style) => ({
    x: axis.of(points),
    y: points.value,
    run: series.run,
    name: literal(`${data.runs[series.run].name} · ${series.name}`),
    hovertemplate: `%{fullData.name}<br><b>%{y:.5~g}</b> ${what} ${axis.label}<extra></extra>`,
    mode: "lines",
    line: { color, dash, width: few ? 1.8 : 1.4, shape: chart.scale ? "hv" : "linear" },
    ...style,
  });
  const count = series.points.value.length;
  const star = { symbol: "star", size: 11, color, line: { color: css("--card"), width: 0.7 } };
  const best = trace(series.best, "is the best, at", { mode: "markers", marker: star, cliponaxis: false });
  best.meta = `best of ${best.name}`;
  if (series.evaluation || count === 1) {
    const mode = count <= (few ? 60 : 1) ? "lines+markers" : "lines";
    const line = { color, width: few ? 1.8 : 1.4, dash: chart.paired ? "5px,4px" : dash };
    const marker = { symbol, color: css("--card"), size: 7, line: { color, width: 2 } };
    return [trace(series.points, "at", { mode, line, marker, cliponaxis: false }), best];
  }
  if (!series.trend.value.length) return [trace(series.points, "at"), best];
  const logged = trace(series.points, "at", { opacity: 0.28, line: { color, width: 1 }, faint: true });
  return [logged, trace(series.trend, "mean near"), best];
}

// Gives each mark the first row in which no mark of another run or kind is within `gap` of it. Returns the rows used.
function stackMarks(groups, gap) {
  const marks = groups.flatMap((group) => group.x.map((x, index) => ({ group, x, index }))).sort((a, b) => a.x - b.x);
  const lastInRow = [];
  for (const mark of marks) {
    const own = lastInRow.findIndex((last) => last.group === mark.group && mark.x - last.x < gap);
    const free = lastInRow.findIndex((last) => mark.x - last.x >= gap);
    const row = [own, free, lastInRow.length].find((index) => index >= 0);
    lastInRow[row] = mark;
    mark.group.rows[mark.index] = row;
  }
  return lastInRow.length;
}

// Marks lie on an axis of their own, from 0 to 1, so they stay at the chart's top whatever its values are.
function markTraces(chart, series, axis, { width, height }) {
  const runs = [...new Set(series.map(({ run }) => run))];
  const kinds = chart === data.charts[0] || chart.scale ? ["resumes", "discards", "skips", "rollbacks", "milestones"] : ["resumes"];
  const groups = [
    ...series.map(({ run, gaps }) => ({ run, kind: "gaps", events: gaps })),
    ...kinds.flatMap((kind) => runs.map((run) => ({ run, kind, events: data.runs[run][kind] }))),
  ].map((group) => ({ ...group, x: axis.of(group.events), rows: [] }));
  const rows = stackMarks(groups, (MARK_PIXELS * (axis.range[1] - axis.range[0])) / axis.size / width);
  const rowHeight = Math.min(MARK_PIXELS / height, 0.9 / rows);
  return groups.flatMap(({ run, kind, events, x, rows }) => {
    const { color } = look(run);
    const { what, symbol } = MARKS[kind];
    const y = rows.map((row) => 1 - 5 / height - row * rowHeight);
    const marks = {
      x, y, run, yaxis: "y2", mode: "markers", meta: what,
      name: literal(data.runs[run].name),
      text: events.value.map((count) => (count > 1 ? `${what} × ${count}, from` : `${what} at`)),
      hovertemplate: `%{fullData.name}<br>%{text} ${axis.label}<extra></extra>`,
      marker: { symbol, color, size: 7, line: { color, width: 1.3 } },
    };
    if (kind !== "resumes") return [marks];
    const lines = {
      x: x.flatMap((at) => [at, at, null]), y: y.flatMap((top) => [top, 0, null]), run, yaxis: "y2", mode: "lines",
      meta: "resume line", hoverinfo: "skip", opacity: 0.6, line: { color, width: 1.2, dash: "2px,3px" },
    };
    return [lines, marks];
  });
}
