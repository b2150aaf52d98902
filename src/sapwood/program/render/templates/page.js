"use strict";
const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const canvas = byId("canvas"), svg = canvas.querySelector("svg"), details = byId("details"), search = byId("search");
const nodes = JSON.parse(byId("nodes").textContent).map((node, index) => ({ ...node, shape: byId(`n${index}`) }));
const whole = { width: svg.viewBox.baseVal.width, height: svg.viewBox.baseVal.height };
const READABLE = 1.2, SMALLEST_READABLE = 0.9, MARGIN = 140;

// The view: the point of the drawing at the middle of the canvas, and pixels to one unit of the drawing.
const view = { x: 0, y: 0, scale: 1 };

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

function goTo(node) {
  const { x, y } = middleOf(node.shape), scale = Math.max(view.scale, READABLE);
  select(node);
  const covered = details.offsetWidth < canvas.clientWidth * 0.6 ? details.offsetWidth : 0;
  look(x + covered / 2 / scale, y, scale);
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
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function select(node) {
  svg.querySelectorAll(".selected").forEach((shape) => shape.classList.remove("selected"));
  details.hidden = !node;
  if (!node) return;
  const id = node.shape.id;
  svg.querySelectorAll(`#${id}, .edge[id^="${id}-"], .edge[id$="-${id}"]`).forEach((shape) => shape.classList.add("selected"));
  details.replaceChildren(
    Object.assign(element("button", "\u00d7"), { ariaLabel: "Close", onclick: () => select(null) }),
    Object.assign(element("span", node.kind), { className: `key ${node.kind}` }),
    element("h1", node.title),
    element("dl", ...node.facts.flatMap(([name, fact]) => [element("dt", name), element("dd", fact)])),
    ...node.tables.flatMap(([name, rows]) => [
      element("h2", name),
      ...rows.map(([code, remark]) => element("p", element("code", code), element("small", remark))),
    ]),
  );
  details.scrollTop = 0;
}

let matches = [], current = 0;

function showMatch(index) {
  current = (index + matches.length) % matches.length;
  byId("matches").value = matches.length ? `${current + 1} of ${matches.length}` : search.value.trim() && "no match";
  if (matches.length) goTo(matches[current]);
  else select(null);
}

search.addEventListener("input", () => {
  const wanted = search.value.trim().toLowerCase();
  const named = (node) => node.title.toLowerCase().includes(wanted);
  matches = nodes.filter((node) => wanted && node.words.includes(wanted)).sort((a, b) => named(b) - named(a));
  svg.querySelectorAll(".match").forEach((shape) => shape.classList.remove("match"));
  matches.forEach((node) => node.shape.classList.add("match"));
  svg.classList.toggle("searching", wanted !== "");
  showMatch(0);
});
search.addEventListener("keydown", (event) => {
  if (event.key === "Enter") showMatch(current + (event.shiftKey ? -1 : 1));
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
  select(node);
  const hidden = node ? node.shape.getBoundingClientRect().right + 24 - details.getBoundingClientRect().left : 0;
  if (hidden > 0) look(view.x + hidden / view.scale, view.y);
});
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const pixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 4 : 1);
  zoom(Math.exp(-pixels / 500), pointAt(event.clientX, event.clientY));
}, { passive: false });

const pan = (right, down) => () => look(view.x + (right * 120) / view.scale, view.y + (down * 120) / view.scale);
const keys = {
  "+": () => zoom(1.4), "=": () => zoom(1.4), "-": () => zoom(1 / 1.4), "0": fit, "/": () => search.focus(),
  ArrowLeft: pan(-1, 0), ArrowRight: pan(1, 0), ArrowUp: pan(0, -1), ArrowDown: pan(0, 1), Escape: () => select(null),
};
addEventListener("keydown", (event) => {
  if (event.target === search || event.ctrlKey || event.metaKey || event.altKey || !keys[event.key]) return;
  event.preventDefault();
  keys[event.key]();
});
byId("zoom-in").onclick = keys["+"];
byId("zoom-out").onclick = keys["-"];
byId("fit").onclick = fit;
byId("theme").onclick = () => {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
};
document.querySelectorAll("[data-node]").forEach((link) => (link.onclick = () => goTo(nodes[link.dataset.node])));

openView();
new ResizeObserver(() => look(view.x, view.y)).observe(canvas);
