"use strict";
const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const canvas = byId("canvas"), svg = canvas.querySelector("svg"), details = byId("details"), search = byId("search");
const { nodes, statements, files } = JSON.parse(byId("data").textContent);
nodes.forEach((node, index) => {
  node.shape = byId(`n${index}`);
  node.tables = node.tables.map(([name, rows]) => [name, rows.map((row) => (typeof row === "string" ? statements[row] : row))]);
});
const whole = { width: svg.viewBox.baseVal.width, height: svg.viewBox.baseVal.height };
const READABLE = 1.2, SMALLEST_READABLE = 0.9, MARGIN = 140, PADDING = 12, ROWS = 200;

// The view: the point of the drawing at the middle of the canvas, and pixels to one unit of the drawing.
const view = { x: 0, y: 0, scale: 1 };
let frame = canvas.getBoundingClientRect(), selected = null;

function look(x, y, scale = view.scale) {
  Object.assign(view, { x, y, scale });
  const width = canvas.clientWidth / scale, height = canvas.clientHeight / scale;
  svg.setAttribute("viewBox", `${x - width / 2} ${y - height / 2} ${width} ${height}`);
}

function pointAt(clientX, clientY) {
  return new DOMPoint(clientX, clientY).matrixTransform(svg.getScreenCTM().inverse());
}

const fitting = () => Math.min(canvas.clientWidth / whole.width, canvas.clientHeight / whole.height, READABLE);
const fit = () => look(whole.width / 2, whole.height / 2, fitting());

function zoom(factor, around = view) {
  const scale = clamp(view.scale * factor, fitting() / 2, 8), kept = view.scale / scale;
  look(around.x + (view.x - around.x) * kept, around.y + (view.y - around.y) * kept, scale);
}

function middleOf(shape) {
  const box = shape.getBoundingClientRect();
  return pointAt(box.x + box.width / 2, box.y + box.height / 2);
}

// When the canvas has changed, keep its upper left corner on the same spot, if the selected node then stays in sight.
function reframe() {
  const before = frame;
  frame = canvas.getBoundingClientRect();
  look(view.x + (frame.width - before.width) / 2 / view.scale, view.y + (frame.height - before.height) / 2 / view.scale);
  if (!selected) return;
  const size = selected.shape.getBoundingClientRect();
  const room = Math.min((frame.width - 2 * PADDING) / size.width, (frame.height - 2 * PADDING) / size.height);
  if (room > 0 && room < 1) look(view.x, view.y, view.scale * room);
  const box = selected.shape.getBoundingClientRect();
  const outside = (low, high) => Math.min(box[low] - frame[low] - PADDING, 0) + Math.max(box[high] - frame[high] + PADDING, 0);
  look(view.x + outside("left", "right") / view.scale, view.y + outside("top", "bottom") / view.scale);
}

function goTo(node, isMarked) {
  select(node, isMarked);
  const { x, y } = middleOf(node.shape);
  look(x, y, Math.max(view.scale, READABLE));
  reframe();
}

// Open on the marked way, or else on the whole. Where that is too large to read, keep its first node in sight.
function openView() {
  fit();
  const first = svg.querySelector(".node.start") ?? svg.querySelector(".node.highlight") ?? nodes[0]?.shape;
  if (!first) return;
  const way = [...svg.querySelectorAll(".node:is(.start, .route)")].map(middleOf), anchor = middleOf(first);
  const axes = [["x", whole.width, canvas.clientWidth], ["y", whole.height, canvas.clientHeight]].map(([axis, size, pixels]) => {
    const at = way.map((point) => point[axis]);
    const [low, high] = way.length ? [Math.min(...at) - MARGIN, Math.max(...at) + MARGIN] : [0, size];
    return { low, high, size, pixels, anchor: anchor[axis] };
  });
  const scale = clamp(Math.min(...axes.map(({ low, high, pixels }) => pixels / (high - low))), SMALLEST_READABLE, READABLE);
  const [x, y] = axes.map(({ low, high, size, pixels, anchor }) => {
    const half = pixels / scale / 2;
    const near = clamp(clamp(anchor, low + half, high - half), anchor - half * 0.6, anchor + half * 0.6);
    const middle = high - low <= 2 * half + 1 ? (low + high) / 2 : near;
    return size <= 2 * half ? size / 2 : clamp(middle, half, size - half);
  });
  look(x, y, scale);
}

// Names go in only as text nodes, never as HTML.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A long table is shown in parts, beginning near its first marked row. A button stands for each part that is left out.
function table(rows, isMarked) {
  const line = (row) => element(
    "p", { className: `${row.route ? "route" : ""} ${isMarked(row) ? "marked" : ""}` },
    element("code", {}, row.code), element("small", { className: "types" }, row.types ?? ""), element("small", {}, row.remark),
  );
  const part = (from, to) => [...rows.slice(from, Math.min(from + ROWS, to)).map(line), ...gap(from + ROWS, to)];
  const gap = (from, to) => from >= to ? [] : [
    element("button", { onclick: ({ target }) => target.replaceWith(...part(from, to)) }, `${to - from} more`),
  ];
  const first = rows.findIndex(isMarked), start = first < ROWS / 2 ? 0 : first - ROWS / 10;
  return [...gap(0, start), ...part(start, rows.length)];
}

function select(node, isMarked = () => false) {
  selected = node;
  svg.querySelectorAll(".selected").forEach((shape) => shape.classList.remove("selected"));
  document.querySelector("[aria-current]")?.removeAttribute("aria-current");
  details.hidden = !node;
  if (node) {
    const id = node.shape.id;
    svg.querySelectorAll(`#${id}, .edge[id^="${id}-"], .edge[id$="-${id}"]`).forEach((shape) => shape.classList.add("selected"));
    describe(node, isMarked);
  }
  reframe();
}

function describe(node, isMarked) {
  const heading = element(
    "div", { className: "heading" },
    element("button", { ariaLabel: "Close", onclick: () => select(null) }, "\u00d7"),
    element("span", { className: `key ${node.kind}` }, node.kind),
    element("h1", {}, node.title),
  );
  details.replaceChildren(
    heading,
    element("dl", {}, ...node.facts.flatMap(([name, fact]) => [element("dt", {}, name), element("dd", {}, fact)])),
    ...node.tables.flatMap(([name, rows]) => [element("h2", {}, name), ...table(rows, isMarked)]),
  );
  const row = details.querySelector(".marked"), free = details.clientHeight - heading.offsetHeight;
  const below = row && row.offsetTop + row.offsetHeight > details.clientHeight;
  details.scrollTop = below ? row.offsetTop - heading.offsetHeight - Math.max(free - row.offsetHeight, 0) / 3 : 0;
}

// `file.py` finds each statement of that file, with or without its folders, and `file.py:12` those of one line.
function atPlace(wanted) {
  const [, name, line] = wanted.replaceAll("\\", "/").match(/^(.*?)(?::(\d*))?$/s);
  const named = files.map((file) => name !== "" && `/${file.toLowerCase()}`.endsWith(`/${name.replace(/^\.?\//, "")}`));
  return (row) => named[row.file] && (!line || row.line === Number(line));
}

let matches = [], current = 0, isMatch;

function showMatch(index) {
  current = (index + matches.length) % matches.length;
  byId("matches").value = matches.length ? `${current + 1} of ${matches.length}` : search.value.trim() && "no match";
  if (matches.length) goTo(matches[current], isMatch);
  else select(null);
}

function find(text) {
  const wanted = text.trim().toLowerCase(), isThere = atPlace(wanted);
  const has = (words = "") => words.toLowerCase().includes(wanted);
  const found = (node) => has(node.words) || node.tables[0][1].some(isThere); // the first table is its own
  isMatch = (row) => isThere(row) || has(row.code) || has(row.words);
  matches = wanted ? nodes.filter(found).sort((a, b) => has(b.title) - has(a.title)) : [];
  svg.querySelectorAll(".match").forEach((shape) => shape.classList.remove("match"));
  matches.forEach((node) => node.shape.classList.add("match"));
  svg.classList.toggle("searching", wanted !== "");
  showMatch(0);
}

function beginSearch() {
  search.focus();
  search.select();
}

const endSearch = () => find((search.value = ""));

search.addEventListener("input", () => find(search.value));
search.addEventListener("keydown", (event) => {
  if (event.key === "Enter") showMatch(current + (event.shiftKey ? -1 : 1));
  if (event.key !== "Escape") return;
  event.preventDefault(); // the browser would empty the box
  search.blur();
});

// One pointer pans, two pinch, and a press that hardly moves is a click.
const pointers = new Map();
let travelled = 0;

canvas.addEventListener("pointerdown", (event) => {
  if (event.button !== 0) return;
  pointers.set(event.pointerId, event);
  travelled = 0;
});
addEventListener("pointermove", (event) => {
  const before = pointers.get(event.pointerId);
  if (!before) return;
  const other = [...pointers.values()].find((pointer) => pointer !== before);
  const apart = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
  pointers.set(event.pointerId, event);
  travelled += apart(event, before);
  if (other) zoom(apart(event, other) / (apart(before, other) || 1), pointAt(other.clientX, other.clientY));
  else look(view.x - (event.clientX - before.clientX) / view.scale, view.y - (event.clientY - before.clientY) / view.scale);
});
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, (event) => pointers.delete(event.pointerId));
canvas.addEventListener("click", (event) => {
  if (travelled >= 5) return;
  const node = nodes.find((each) => each.shape.contains(event.target));
  select(node, matches.includes(node) ? isMatch : undefined);
});
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const pixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 4 : 1);
  zoom(Math.exp(-pixels / 500), pointAt(event.clientX, event.clientY));
}, { passive: false });

const pan = (right, down) => () => look(view.x + (right * 120) / view.scale, view.y + (down * 120) / view.scale);
const keys = {
  "+": () => zoom(1.4), "=": () => zoom(1.4), "-": () => zoom(1 / 1.4), "0": fit, "/": beginSearch,
  ArrowLeft: pan(-1, 0), ArrowRight: pan(1, 0), ArrowUp: pan(0, -1), ArrowDown: pan(0, 1), Escape: endSearch,
};
addEventListener("keydown", (event) => {
  if (event.target === search || event.ctrlKey || event.metaKey || event.altKey || !keys[event.key]) return;
  if (event.key.startsWith("Arrow") && event.target.closest("section, aside")) return; // they scroll a panel
  event.preventDefault();
  keys[event.key]();
});
byId("zoom-in").onclick = keys["+"];
byId("zoom-out").onclick = keys["-"];
byId("fit").onclick = fit;
byId("theme").onclick = () => {
  const root = document.documentElement;
  root.dataset.theme = getComputedStyle(root).colorScheme === "dark" ? "light" : "dark";
};

// A link leads to a node, and marks the statements that it names there.
for (const link of document.querySelectorAll("[data-node]")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    const named = link.dataset.operators.split(" ").map((key) => statements[key]);
    if (search.value) endSearch();
    goTo(nodes[link.dataset.node], (row) => named.includes(row));
    link.ariaCurrent = "true";
    link.scrollIntoView({ block: "nearest" });
    // After a click the arrow keys are to pan. Whoever came by the keyboard keeps their place among the links.
    if (event.detail > 0) canvas.focus({ preventScroll: true });
  });
}

openView();
new ResizeObserver(reframe).observe(canvas);
