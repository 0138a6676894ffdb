// A card for each chart, which Plotly draws when it is near the screen and the state has changed it.

const MARGIN = { l: 48, r: 16, t: 12, b: 30 };

function layout({ horizontal, vertical, scale, small }) {
  const common = { gridcolor: css("--grid"), zeroline: false, automargin: true, ticklabelstandoff: 6, fixedrange: true };
  const ticks = vertical.log ? logTicks(vertical.range, scale) : { exponentformat: small ? "e" : "B", minexponent: 3, nticks: 7 };
  const range = horizontal.range.map((x) => x / horizontal.size);
  return {
    margin: { ...MARGIN },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: css("--faint") },
    hoverlabel: { bgcolor: css("--card"), bordercolor: css("--edge"), align: "left", font: { color: css("--ink") } },
    showlegend: false,
    dragmode: false,
    xaxis: { ...common, range, showgrid: false, linecolor: css("--edge"), ticksuffix: horizontal.suffix, tickangle: 0 },
    yaxis: { ...common, ...ticks, range: [...vertical.range], type: vertical.log ? "log" : "linear" },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
}

function draw(chart) {
  const { plot } = chart;
  const series = chart.series.filter(({ run }) => view.shown.includes(run));
  const inputs = JSON.stringify([view.shown, state.axis, state.log, state.xRange, state.yRanges.get(chart.title), css("--card")]);
  if (inputs === chart.drawnFrom) return;
  chart.drawnFrom = inputs;
  chart.horizontal = horizontalAxis();
  chart.vertical = verticalAxis(chart, series, chart.horizontal);
  const size = { width: plot.clientWidth - MARGIN.l - MARGIN.r, height: plot.clientHeight - MARGIN.t - MARGIN.b };
  // The best run lies on top, and every faint curve lies below the solid ones.
  const curves = [...series].reverse().flatMap((one) => curveTraces(chart, one, chart.horizontal));
  curves.sort((a, b) => Boolean(b.faint) - Boolean(a.faint));
  const traces = [...curves, ...markTraces(chart, series, chart.horizontal, size)]
    .filter((trace) => trace.x.length)
    .map((trace, index) => ({ ...trace, uid: `run${trace.run}x${index}` }));
  const isNew = !plot.on;
  Plotly.react(plot, traces, layout(chart), { displayModeBar: false, showTips: false, responsive: true, doubleClick: false });
  if (isNew) {
    plot.on("plotly_hover", (event) => highlight(event.points[0].data.run));
    plot.on("plotly_unhover", () => highlight());
    plot.onpointerleave = () => highlight();
  }
}

function measure(chart) {
  const values = chart.series.flatMap((series) => series.points.value);
  const [low, high] = [lowest(values), highest(values)];
  chart.positive = low >= 0 && high > 0;
  chart.small = Math.max(high, -low) < 1000;
  chart.paired = new Set(chart.series.map((series) => series.name)).size > 1;
  chart.scale &&= low > 0;
}

function setUpChart(chart) {
  measure(chart);
  const card = add(find("#charts"), "section", { className: "card" });
  const heading = add(card, "h2", { textContent: chart.title });
  if (chart.paired) add(heading, "small", { textContent: "— training    ○ evaluation" });
  chart.plot = add(card, "div", { className: "plot" });
  setUpZoom(chart);
  // A run may log hundreds of metrics, so a chart is drawn only once it is near the screen.
  const watch = (entries) => {
    chart.near = entries.at(-1).isIntersecting;
    if (chart.near) draw(chart);
  };
  new IntersectionObserver(watch, { rootMargin: "1000px" }).observe(chart.plot);
}
