// Draws the whole page from the state, and connects the controls to it.

let view; // What follows from the state: all runs in `order`, those `listed` by the filter, and those `shown` in charts.

function render() {
  const order = sortRuns(state.sort, state.reversed);
  const { listed, mistakes } = filterRuns(allRuns, state.filter);
  view = { order, listed, mistakes, shown: listed.filter((run) => !state.hidden.includes(run)) };
  renderControls();
  renderRuns();
  data.charts.filter((chart) => chart.near).forEach(draw);
  data.media.forEach(renderMedia);
}

function renderControls() {
  if (find("#filter").value !== state.filter) find("#filter").value = state.filter; // Or it would interrupt typing.
  find("#mistakes").textContent = view.mistakes.join(" ");
  find("#sort").value = state.sort;
  find("#reverse").ariaPressed = state.reversed;
  find("#count").textContent = `${view.shown.length} of ${allRuns.length} shown`;
  for (const input of findAll("[name=axis]")) input.checked = input.value === state.axis;
  find("[name=log]").checked = state.log;
  find("#show-all").disabled = !state.hidden.length && !state.filter;
  find("#reset-zoom").disabled = !state.xRange && !state.yRanges.size;
}

function setUpControls() {
  const sortable = new Set([...findAll("[data-sort]").map((button) => button.dataset.sort), ...varying]);
  for (const name of sortable) find("#sort").add(new Option(name, name));
  find("#filter").oninput = ({ target }) => update({ filter: target.value });
  find("#sort").onchange = ({ target }) => update({ sort: target.value, reversed: false });
  find("#reverse").onclick = () => update({ reversed: !state.reversed });
  for (const input of findAll("[name=axis]")) {
    input.onchange = () => update({ axis: input.value, xRange: convertRange(input.value) });
  }
  find("[name=log]").onchange = ({ target }) => update({ log: target.checked });
  find("#show-all").onclick = () => update({ hidden: [], filter: "" });
  find("#reset-zoom").onclick = resetZoom;

  const owners = [...data.runs, ...data.charts.flatMap((chart) => chart.series)];
  for (const item of findAll("[data-key]")) item.hidden = !owners.some((owner) => owner[item.dataset.key]?.value.length);
  find("#controls").hidden = find("#guide").hidden = !data.charts.length;
  for (const element of findAll(".several")) element.hidden = allRuns.length < 2;
}

function load() {
  state = readState();
  render();
}

setUpControls();
setUpRuns();
data.charts.forEach(setUpChart);
data.media.forEach(setUpMedia);
load();
addEventListener("hashchange", load);
addEventListener("pageshow", load);
addEventListener("beforeprint", () => data.charts.forEach(draw));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
