// The range and the ticks of each axis. Both follow from the state, so Plotly has no zoom of its own to remember.

const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const integers = (first, last, step = 1) =>
  Array.from({ length: Math.floor((last - first) / step) + 1 }, (_, index) => first + index * step);

// Gives undefined outside the line's ends.
function interpolate(xs, ys, x) {
  const next = xs.findIndex((other) => other > x);
  if (next > 0) return ys[next - 1] + ((x - xs[next - 1]) / (xs[next] - xs[next - 1])) * (ys[next] - ys[next - 1]);
}

// `range` is in the log's units, and `size` of those make one unit on the screen.
function horizontalAxis() {
  const key = state.axis;
  const end = highest(view.shown.flatMap((run) => [...data.runs[run].end[key], ...data.runs[run].resumes[key]]));
  const longest = key === "seconds" ? highest(data.runs.map((run) => run.end.seconds[0])) : 0;
  const [size, suffix] = longest > 7200 ? [3600, " h"] : longest > 300 ? [60, " min"] : [1, key === "seconds" ? " s" : ""];
  return {
    key,
    size,
    suffix,
    range: state.xRange ?? [0, end > 0 ? 1.02 * end : 1],
    label: suffix ? `%{x:.4~g}${suffix}` : `${key} %{x:,.0f}`,
    of: (points) => points[key].map((x) => x / size),
  };
}

// The zoomed part of the longest run on show, as a range of another axis.
function convertRange(key) {
  const curves = data.charts.flatMap((chart) => chart.series).filter((series) => view.shown.includes(series.run));
  const length = ({ points }) => points[state.axis].at(-1) ?? 0;
  const [longest] = curves.sort((a, b) => length(b) - length(a) || b.points.value.length - a.points.value.length);
  if (!state.xRange || !longest) return null;
  const [from, to] = [state.axis, key].map((axis) => [0, ...longest.points[axis]]);
  const convert = (x) => interpolate(from, to, x) ?? (x * to.at(-1)) / from.at(-1);
  return parseRange(state.xRange.map((x) => Number(convert(x).toPrecision(10))).join("_"));
}

// The scaled values within the horizontal range, and those at which the line crosses the range's ends.
function valuesInRange({ points }, { key, range }, scaled) {
  const [xs, ys] = [points[key], points.value.map(scaled)];
  return [...ys.filter((_, index) => range[0] <= xs[index] && xs[index] <= range[1]), ...range.map((x) => interpolate(xs, ys, x))];
}

// `range` is in Plotly's units, which are logarithms on a log scale.
function verticalAxis(chart, series, horizontal) {
  const log = chart.scale || (state.log && chart.positive);
  const scaled = (value) => (log ? Math.log10(value) : value);
  const values = series.flatMap((one) => valuesInRange(one, horizontal, scaled)).filter(Number.isFinite);
  if (chart.fromZero && !log) values.push(0);
  const [low, high] = values.length ? [lowest(values), highest(values)] : [0, 1];
  const margin = 0.06 * (high - low) || (log ? 0.3 : 0.1 * Math.abs(high) || 1);
  const fitted = [chart.fromZero && !log && low === 0 ? 0 : low - margin, high + margin];
  // A zoom that reaches zero or below has no such end on a log scale.
  const zoom = state.yRanges.get(chart.title)?.map(scaled).map((end, index) => (Number.isFinite(end) ? end : fitted[index]));
  return { log, range: zoom && zoom[0] < zoom[1] ? zoom : fitted };
}

function tickText(value) {
  if (value < 1e-3 || value >= 1e15) return value.toExponential().replace("+", "");
  return value.toLocaleString("en", { notation: value < 1e4 ? "standard" : "compact", maximumSignificantDigits: 12 });
}

// Plotly labels every digit of a decade, and those labels overprint. These are at most seven, and well apart.
function logTicks([low, high], powersOfTwo) {
  const spread = (first, last) => integers(Math.ceil(first), Math.floor(last), Math.ceil((last - first) / 6));
  const powers = powersOfTwo ? spread(low / Math.log10(2), high / Math.log10(2)) : [];
  if (powers.length) return { tickvals: powers.map((power) => 2 ** power), ticktext: powers.map((power) => `2<sup>${power}</sup>`) };
  const rounds = (first, last) => integers(Math.floor(first), Math.ceil(last)).flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
  let values;
  if (high - low > 2.2) {
    values = spread(low, high).map((power) => 10 ** power);
  } else if (high - low > 0.8) {
    values = rounds(low, high);
  } else {
    const least = (10 ** high - 10 ** low) / 5;
    const step = rounds(Math.log10(least), Math.log10(least)).find((round) => round >= least);
    values = integers(Math.ceil(10 ** low / step), Math.floor(10 ** high / step)).map((count) => count * step);
  }
  const tickvals = values.map((value) => Number(value.toPrecision(12))).filter((value) => 10 ** low <= value && value <= 10 ** high);
  return { tickvals, ticktext: tickvals.map(tickText) };
}
