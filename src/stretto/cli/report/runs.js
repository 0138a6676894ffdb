// The runs in the tables and the legend: their colours, their order, and which are hidden or highlighted.

const DASHES = [[], [7, 4], [2, 3], [11, 3, 2, 3]];
const SYMBOLS = ["circle", "square", "diamond", "triangle-up"];

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

// The eye can tell about ten colours apart, so each further ten runs get another dash.
function look(run) {
  const palette = css("--series").split(/\s+/);
  const round = Math.floor(run / palette.length) % DASHES.length;
  return { color: palette[run % palette.length], dashes: DASHES[round], symbol: SYMBOLS[round] };
}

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

let pointedAt; // The run under the mouse, if there is one.

// Plotly makes a class of each trace's uid, so a style rule can fade the other runs with no redrawing.
function highlight(run) {
  pointedAt = run;
  const rules = `.scatterlayer .trace:not([class*="run${run}x"]) { opacity: .06 !important; }
    #legend > [data-focus="${run}"] { text-decoration: underline; }`;
  find("#focus").textContent = view.shown.includes(run) ? rules : "";
}

function toggleRun(run) {
  update({ hidden: allRuns.filter((other) => state.hidden.includes(other) !== (other === run)) });
}

function isolateRun(run) {
  const alone = view.shown.length === 1 && view.shown[0] === run;
  update({ hidden: alone ? [] : allRuns.filter((other) => other !== run) });
}

function renderRuns() {
  for (const list of findAll("#runs tbody, #differing tbody, #legend")) {
    const items = new Map([...list.children].map((item) => [Number(item.dataset.focus), item]));
    for (const [run, item] of items) {
      item.hidden = !view.listed.includes(run);
      item.querySelector(".name").ariaPressed = !state.hidden.includes(run);
    }
    // An element that is moved loses the keyboard's focus, and the second half of a double-click.
    if ([...items.keys()].some((run, index) => run !== view.order[index])) list.append(...view.order.map((run) => items.get(run)));
  }
  for (const button of findAll("[data-sort]")) {
    const sorted = button.dataset.sort === state.sort;
    button.parentNode.ariaSort = sorted ? (state.reversed ? "descending" : "ascending") : null;
  }
  findAll(".swatch").forEach(paint);
  highlight(pointedAt);
}

function setUpRuns() {
  for (const run of allRuns.length > 1 ? allRuns : []) {
    const item = add(find("#legend"), "li");
    item.dataset.focus = run;
    const button = add(item, "button", { className: "name" });
    addSwatch(button, run);
    button.append(data.runs[run].name);
  }
  for (const item of findAll("[data-focus]")) {
    const run = Number(item.dataset.focus);
    item.querySelector(".name").onclick = () => toggleRun(run);
    item.ondblclick = () => isolateRun(run);
    item.onmousedown = (event) => event.detail < 2; // Or a double-click would also select a word.
    item.onpointerenter = () => highlight(run);
    item.onpointerleave = () => highlight();
  }
  for (const button of findAll("[data-sort]")) {
    const { sort } = button.dataset;
    button.onclick = () => update({ sort, reversed: sort === state.sort && !state.reversed });
  }
}
