// The page's one state, and its form in the URL. Every gesture calls `update`, and `render` draws from the state alone.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const allRuns = data.runs.map((_, run) => run);
const columns = new Map(data.columns); // By the name of a result or a setting, its value in each run.

const find = (selector) => document.querySelector(selector);
const findAll = (selector) => [...document.querySelectorAll(selector)];
const add = (parent, tag, properties) => parent.appendChild(Object.assign(document.createElement(tag), properties));

let state;

function parseRange(text) {
  const range = (text ?? "").split("_").map(Number);
  return range.length === 2 && range.every(Number.isFinite) && range[0] < range[1] ? range : null;
}

// The URL may have been made for an earlier report, so whatever this page doesn't have is left out.
function readState() {
  const query = new URLSearchParams(location.hash.slice(1));
  const named = (key) => allRuns.filter((run) => query.getAll(key).includes(data.runs[run].name));
  const only = named("only");
  const axis = query.get("axis") ?? "batch";
  const hasAxis = findAll("[name=axis]").some((input) => input.value === axis);
  const yRanges = data.charts.map(({ title }) => [title, parseRange(query.get(`y.${title}`))]);
  return {
    hidden: only.length ? allRuns.filter((run) => !only.includes(run)) : named("hide"),
    filter: query.get("filter") ?? "",
    sort: columns.has(query.get("sort")) ? query.get("sort") : "", // Empty for the order of merit.
    reversed: query.get("reversed") === "1",
    axis: hasAxis ? axis : "batch",
    log: query.get("log") === "1",
    xRange: hasAxis ? parseRange(query.get("x")) : null, // Of all charts. Times are in seconds.
    yRanges: new Map(yRanges.filter(([, range]) => range)), // By the chart's title, as values and not their logarithms.
  };
}

function writeState() {
  const selected = allRuns.filter((run) => !state.hidden.includes(run));
  const [key, runs] = selected.length && selected.length < state.hidden.length ? ["only", selected] : ["hide", state.hidden];
  const entries = [
    ...runs.map((run) => [key, data.runs[run].name]),
    ["filter", state.filter],
    ["sort", state.sort],
    ["reversed", Number(state.reversed)],
    ["axis", state.axis !== "batch" && state.axis],
    ["log", Number(state.log)],
    ["x", state.xRange?.join("_")],
    ...[...state.yRanges].map(([title, range]) => [`y.${title}`, range.join("_")]),
  ];
  const url = new URL(location);
  url.hash = new URLSearchParams(entries.filter(([, value]) => value));
  history.replaceState(null, "", url);
}

function update(changes) {
  state = { ...state, ...changes };
  render();
  writeState();
}
