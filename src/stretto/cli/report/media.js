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
  const frame = series.frames.findLast((each) => each.step <= step);
  figure.hidden = !switches[series.run].checked;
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

function addMediaCard(media) {
  const steps = [...new Set(media.series.flatMap((series) => series.frames.map((frame) => frame.step)))].sort((a, b) => a - b);
  const card = add(document.getElementById("media"), "section", { className: `card ${media.kind}` });
  const heading = add(card, "h2", { textContent: media.name });
  const thinned = media.series.some((series) => series.frames.length < series.steps);
  if (thinned) add(heading, "small", { textContent: "Some steps are left out. All are in the run's media folder." });
  const last = steps.length - 1;
  const slider = add(heading, "input", { type: "range", max: last, value: last, hidden: !last, ariaLabel: "Batch" });
  const label = add(heading, "output");
  const figures = add(card, "div", { className: "figures" });
  const own = media.series.map(() => add(figures, "figure"));
  const show = () => {
    label.textContent = `batch ${steps[slider.value].toLocaleString("en")}`;
    media.series.forEach((series, index) => showFrame(own[index], series, steps[slider.value]));
  };
  slider.addEventListener("input", show);
  document.addEventListener("change", show);
  show();
}

data.media.forEach(addMediaCard);
