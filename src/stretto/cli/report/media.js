// Images and tables: a card for each name, with a slider over the steps. A user's text is only ever textContent.

function showContents(figure, frame) {
  if (frame.png) {
    const image = add(figure, "img", { src: `data:image/png;base64,${frame.png}`, alt: `${frame.count} image(s)` });
    image.onload = () => image.classList.toggle("small", image.naturalWidth < image.clientWidth);
    image.onclick = () => figure.classList.toggle("enlarged");
  } else if (frame.rows) {
    const table = add(add(figure, "div", { className: "scroll" }), "table");
    const head = table.createTHead().insertRow();
    for (const textContent of frame.columns) add(head, "th", { textContent });
    const body = table.createTBody();
    for (const cells of frame.rows) {
      const row = body.insertRow();
      for (const textContent of cells) add(row, "td", { textContent });
    }
  } else {
    add(figure, "p", { className: "note", textContent: "The file is lost or damaged." });
  }
}

// Runs log at steps of their own, so each shows its latest at or before the slider's.
function showFrame(figure, series, step) {
  const frame = series.frames.findLast((frame) => frame.step <= step);
  figure.hidden = !view.shown.includes(series.run);
  if (figure.frame === frame && figure.firstChild) return;
  figure.frame = frame;
  figure.replaceChildren();
  const caption = add(figure, "figcaption");
  addSwatch(caption, series.run);
  add(caption, "b", { textContent: data.runs[series.run].name });
  const cut = frame?.rows && frame.rows.length < frame.count ? `, the first ${frame.rows.length} of ${frame.count} rows` : "";
  const when = frame ? `batch ${frame.step.toLocaleString("en")}${frame.best ? " ★ best" : ""}${cut}` : "nothing yet";
  add(caption, "small", { textContent: when });
  if (frame) showContents(figure, frame);
}

function renderMedia({ series, steps, slider, label, figures }) {
  label.textContent = `batch ${steps[slider.value].toLocaleString("en")}`;
  series.forEach((one, index) => showFrame(figures[index], one, steps[slider.value]));
}

function setUpMedia(media) {
  const steps = [...new Set(media.series.flatMap((series) => series.frames.map((frame) => frame.step)))].sort((a, b) => a - b);
  const card = add(find("#media"), "section", { className: `card ${media.kind}` });
  const heading = add(card, "h2", { textContent: media.name });
  const thinned = media.series.some((series) => series.frames.length < series.steps);
  if (thinned) add(heading, "small", { textContent: "Some steps are left out. All are in the run's media folder." });
  const last = steps.length - 1;
  const slider = add(heading, "input", { type: "range", max: last, value: last, hidden: !last, ariaLabel: "Batch", autocomplete: "off" });
  const label = add(heading, "output");
  const grid = add(card, "div", { className: "figures" });
  Object.assign(media, { steps, slider, label, figures: media.series.map(() => add(grid, "figure")) });
  slider.oninput = () => renderMedia(media);
}
