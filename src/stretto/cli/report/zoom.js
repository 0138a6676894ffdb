// Dragging over a chart zooms. Plotly's own dragging is off, because it takes the swipes that should scroll the page.

const LEAST_DRAG = 20; // Pixels. A direction in which the pointer has moved less is not zoomed.

const resetZoom = () => update({ xRange: null, yRanges: new Map() });

// The part of the chart between two pointer events, as shares of its width and of its height from the bottom.
function draggedBox(area, start, end) {
  const shares = (from, to, origin, size) => {
    const ends = [from, to].map((at) => Math.min(Math.max((at - origin) / size, 0), 1)).sort((a, b) => a - b);
    return (ends[1] - ends[0]) * Math.abs(size) >= LEAST_DRAG ? ends : null;
  };
  return {
    x: shares(start.clientX, end.clientX, area.left, area.width),
    y: start.pointerType === "touch" ? null : shares(start.clientY, end.clientY, area.bottom, -area.height),
  };
}

function showBox(chart, area, { x, y }) {
  const [[left, right], [bottom, top]] = [x ?? [0, 1], y ?? [0, 1]];
  chart.box.hidden = !x && !y;
  Object.assign(chart.box.style, {
    left: `${area.left + left * area.width}px`,
    top: `${area.bottom - top * area.height}px`,
    width: `${(right - left) * area.width}px`,
    height: `${(top - bottom) * area.height}px`,
  });
}

function zoomTo(chart, { x, y }) {
  const part = ({ range: [low, high], log }, shares) => {
    const ends = shares.map((share) => low + share * (high - low)).map((end) => (log ? 10 ** end : end));
    // Keeps the URL short: the digits that are left out are less than a pixel.
    const digits = 4 + Math.ceil(Math.log10(highest(ends.map(Math.abs)) / (ends[1] - ends[0])));
    return digits <= 12 ? ends.map((end) => Number(end.toPrecision(digits))) : null;
  };
  const [xRange, yRange] = [x && part(chart.horizontal, x), y && part(chart.vertical, y)];
  update({ xRange: xRange ?? state.xRange, yRanges: yRange ? new Map(state.yRanges).set(chart.title, yRange) : state.yRanges });
}

function setUpZoom(chart) {
  const { plot } = chart;
  let start, area;
  chart.box = add(plot.parentNode, "div", { className: "zoom-box", hidden: true });
  plot.ondblclick = resetZoom;
  plot.onpointerdown = (event) => {
    if (event.button || !event.isPrimary || !event.target.matches(".nsewdrag")) return;
    [start, area] = [event, event.target.getBoundingClientRect()];
    if (event.pointerType === "touch") return;
    event.preventDefault(); // On a mousedown, Plotly would cover the page and so swallow the double-click.
    plot.setPointerCapture(event.pointerId);
  };
  plot.onmousedown = () => false; // No text is selected by a drag.
  plot.onpointermove = (event) => start && showBox(chart, area, draggedBox(area, start, event));
  plot.onpointerup = plot.onpointercancel = (event) => {
    if (start && event.type === "pointerup") zoomTo(chart, draggedBox(area, start, event));
    [start, chart.box.hidden] = [undefined, true];
  };
}
