"use strict";
// Text from the data reaches the page only through textContent.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const ROW = 16, GAP = 14, LONGEST = 46;
const camera = { x: 0, y: 0, scale: 1 };
let items = [], size = { w: 1, h: 1 }, matches = [], cursor = -1;

function make(tag, parent, attributes = {}, text = "") {
  const drawn = tag === "svg" || parent instanceof SVGElement;
  const element = drawn
    ? document.createElementNS($("canvas").namespaceURI, tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

const short = (text) => (text.length > LONGEST ? `${text.slice(0, LONGEST - 1)}…` : text);
const mean = (values) => values.reduce((a, b) => a + b, 0) / values.length;
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const least = (values) => -most(values.map((x) => -x));

// Layout: rows by depth; within a row, each node moves towards its neighbours.

function rowsOf(nodes) {
  for (const node of nodes) {
    node.readers = [];
    node.row = Math.max(0, most(node.reads.map((i) => nodes[i].row + 1)));
    for (const i of node.reads) nodes[i].readers.push(node);
  }
  const rows = [];
  for (const node of [...nodes].reverse()) {
    if (node.readers.length >= Math.max(1, node.reads.length)) {
      node.row = least(node.readers.map((reader) => reader.row - 1));
    }
    (rows[node.row] ??= []).unshift(node);
  }
  return rows.filter(Boolean);
}

function settle(row, nodes) {
  for (const node of row) {
    const others = [...node.reads.map((i) => nodes[i]), ...node.readers];
    const near = others.filter((other) => Math.abs(other.row - node.row) < 4);
    node.wish = near.length ? mean(near.map((other) => other.x)) : node.x;
  }
  row.sort((a, b) => a.wish - b.wish);
  let edge = -Infinity;
  for (const node of row) {
    node.x = Math.max(node.wish, edge + node.w / 2);
    edge = node.x + node.w / 2 + GAP;
  }
  const drift = mean(row.map((node) => node.x - node.wish * 0.97));
  for (const node of row) node.x -= drift;
}

function layOut(nodes) {
  for (const node of nodes) {
    const lines = [node.label, ...(node.members ?? []).map(([label]) => label)];
    Object.assign(node, { x: 0, h: 6 + ROW * lines.length });
    node.w = 16 + 6.7 * most(lines.map((line) => short(line).length));
  }
  const rows = rowsOf(nodes);
  for (let turn = 0; turn < 12; turn++) {
    for (const row of turn % 2 ? [...rows].reverse() : rows) settle(row, nodes);
  }
  const left = least(nodes.map((node) => node.x - node.w / 2));
  let top = 0;
  for (const row of rows) {
    for (const node of row) Object.assign(node, { x: node.x - left, y: top });
    top += most(row.map((node) => node.h)) + 20;
  }
  return { w: Math.max(1, most(nodes.map((node) => node.x + node.w / 2))), h: Math.max(1, top) };
}

// The graph

function look(scale, x, y) {
  const box = $("canvas").getBoundingClientRect();
  Object.assign(camera, { scale, x: box.width / 2 - x * scale, y: box.height / 2 - y * scale });
  zoom(1);
}

function zoom(factor, x = $("canvas").clientWidth / 2, y = $("canvas").clientHeight / 2) {
  factor = Math.min(4, Math.max(0.002, camera.scale * factor)) / camera.scale;
  camera.x = x + (camera.x - x) * factor;
  camera.y = y + (camera.y - y) * factor;
  camera.scale *= factor;
  $("scene").setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${camera.scale})`);
}

function fit(smallest = 0) {
  const { width, height } = $("canvas").getBoundingClientRect();
  if (!height) return requestAnimationFrame(() => fit(smallest)); // A notebook has yet to lay the frame out.
  const scale = Math.min(1.2, (width - 30) / size.w, (height - 30) / size.h);
  if (scale >= smallest || !items.length) return look(scale, size.w / 2, size.h / 2);
  const seen = items.filter((node) => node.y < height / smallest);
  look(smallest, mean(seen.map((node) => node.x)), height / 2 / smallest - 20);
}

function drawNode(node, added) {
  const { x, y, w, h } = node;
  const classes = `node ${node.kind}${added ? " added" : ""}`;
  const group = make("g", $("scene"), { class: classes, transform: `translate(${x - w / 2} ${y})` });
  make("rect", group, { width: w, height: h, rx: 5 });
  make("text", group, { x: 8, y: 15 }, short(node.label));
  (node.members ?? []).forEach(([label, kind], i) => {
    const member = make("g", group, { class: `member ${kind}` });
    make("rect", member, { x: 4, y: 4 + ROW * (i + 1), width: w - 8, height: ROW - 1 });
    make("text", member, { x: 8, y: 15 + ROW * (i + 1) }, short(label));
  });
  group.onclick = () => choose(node);
  node.element = group;
}

function showGraph(number) {
  const source = (n) => data.views[n].items ?? source(n - 1);
  const compared = number > 0 && data.views[number].name !== "kernels";
  const earlier = new Set(compared ? source(number - 1).map((node) => node.label) : []);
  items = source(number);
  size = layOut(items);
  $("scene").replaceChildren();
  for (const node of items) node.edges = [];
  for (const node of items) {
    for (const from of node.reads.map((i) => items[i])) {
      const start = from.y + from.h, middle = (start + node.y) / 2;
      const d = `M${from.x} ${start}C${from.x} ${middle} ${node.x} ${middle} ${node.x} ${node.y}`;
      const edge = make("path", $("scene"), { d });
      node.edges.push(edge);
      from.edges.push(edge);
    }
  }
  for (const node of items) drawNode(node, compared && !earlier.has(node.label));
  fit(0.8);
  const what = data.views[number].name === "kernels" ? "kernels" : "nodes";
  describe(`${data.views[number].name}: ${items.length} ${what}`, [
    "Drag to move, scroll to zoom, and click one for its details.",
  ]);
}

function describe(heading, lines) {
  $("details").replaceChildren();
  make("h2", $("details"), {}, heading);
  for (const line of lines) make("p", $("details"), {}, line);
}

function choose(node) {
  for (const old of document.querySelectorAll(".chosen, .near")) old.classList.remove("chosen", "near");
  node.element.classList.add("chosen");
  for (const edge of node.edges) edge.classList.add("near");
  describe(node.label, node.text);
  if (node.source) make("pre", $("details"), {}, node.source);
  const site = data.sites.find(({ name }) => node.label.startsWith(`Quantize{${name},`));
  if (site) showStatistics(site);
}

// The sites

const number = (x) => (typeof x === "number" ? String(Number(x.toPrecision(4))) : (x ?? ""));
const percent = (x) => (x === undefined ? "" : `${number(100 * x)}%`);
const SERIES = {
  nonfinite: ["not finite", percent], limit: ["largest value", number], peak: ["peak", number], overflow: ["overflow", percent],
  underflow: ["underflow", percent], snr: ["SNR, dB", number],
};

function histogram(parent, site, width, height, labelled) {
  const svg = make("svg", parent, { class: "plot", width, height: height + 14 * labelled });
  if (!site.exponents.length) return;
  const low = site.exponents[0][0], high = site.exponents.at(-1)[0];
  const bar = width / (high - low + 1), top = most(site.exponents.map(([, count]) => count));
  for (const [exponent, count] of site.exponents) {
    const h = Math.max(1, (height * count) / top), beyond = 2 ** exponent > site.series.limit.at(-1)[1];
    const place = { x: (exponent - low) * bar, y: height - h, width: bar * 0.85, height: h };
    make("title", make("rect", svg, { ...place, class: beyond ? "beyond" : "" }), {}, `2^${exponent}: ${count}`);
  }
  if (!labelled) return;
  make("text", svg, { y: height + 12 }, `2^${low}`);
  make("text", svg, { x: width, y: height + 12, "text-anchor": "end" }, `2^${high}`);
}

function curve(site, field, [label, shown]) {
  const points = site.series[field], finite = points.filter(([, y]) => typeof y === "number");
  const first = shown === percent ? points.find(([, y]) => y) : undefined;
  if (field === "nonfinite" && !first) return;
  const [step, last] = points.at(-1), since = first ? `; first sampled at step ${first[0]}` : "";
  const isEmpty = site.series.nonfinite.at(-1)[1] === 1 && ["peak", "snr"].includes(field);
  make("h3", $("details"), {}, `${label} at step ${step}: ${isEmpty ? "nothing is finite" : shown(last)}${since}`);
  if (finite.length < 2) return;
  const [xs, ys] = [0, 1].map((axis) => finite.map((point) => point[axis]));
  const scale = (all) => {
    const low = least(all), span = most(all) - low || 1;
    return (value) => (value - low) / span;
  };
  const [across, up] = [scale(xs), scale(ys)];
  const placeOf = ([x, y]) => [60 + 274 * across(x), 40 - 36 * up(y)];
  const svg = make("svg", $("details"), { class: `plot ${field}`, width: 340, height: 56 });
  make("path", svg, { d: "M57 2V43H336" });
  make("polyline", svg, { points: finite.map(placeOf).join(" ") });
  for (const point of finite) {
    const [cx, cy] = placeOf(point);
    const dot = make("circle", svg, { cx, cy, r: 3, class: point === first ? "first" : "" });
    make("title", dot, {}, `step ${point[0]}: ${shown(point[1])}`);
  }
  make("text", svg, { y: 10 }, shown(most(ys)));
  make("text", svg, { y: 42 }, shown(least(ys)));
  make("text", svg, { x: 336, y: 54, "text-anchor": "end" }, `steps ${xs[0]} to ${xs.at(-1)}`);
}

function showStatistics(site) {
  if (!site.series.peak.length) return make("p", $("details"), {}, "No step has been sampled.");
  make("h3", $("details"), {}, "Magnitudes before rounding");
  histogram($("details"), site, 340, 70, true);
  for (const [field, style] of Object.entries(SERIES)) curve(site, field, style);
}

function sortBy(heading, body) {
  const falling = heading.getAttribute("aria-sort") !== "descending";
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", falling ? "descending" : "ascending");
  const textOf = (row) => row.cells[heading.cellIndex].textContent;
  const valueOf = (row) => parseFloat(textOf(row).replace("<", "").replace("inf", "Infinity") || "-Infinity");
  const order = (a, b) => valueOf(a) - valueOf(b) || textOf(a).localeCompare(textOf(b), "en", { numeric: true });
  body.append(...[...body.rows].sort((a, b) => (falling ? order(b, a) : order(a, b))));
}

function showSites() {
  $("sites").replaceChildren();
  const table = make("table", $("sites")), head = make("tr", make("thead", table)), body = make("tbody", table);
  for (const text of data.heads) {
    const heading = make("th", head);
    make("button", heading, {}, text).onclick = () => sortBy(heading, body);
  }
  make("th", head, {}, "magnitudes");
  const isBroken = (site) => "not finite" in site.cells;
  const sites = [...data.sites.filter(isBroken), ...data.sites.filter((site) => !isBroken(site))];
  items = sites.map((site) => {
    const row = make("tr", body, { class: isBroken(site) ? "broken" : "", tabindex: 0 });
    for (const name of data.heads) make("td", row, {}, site.cells[name] ?? "");
    histogram(make("td", row), site, 110, 16, false);
    row.onclick = () => {
      const { role, format, bits, notes } = site.cells;
      describe(site.name, [`${role} in ${format}, now at ${bits} bits`, notes]);
      showStatistics(site);
    };
    row.onkeydown = (event) => void (event.key === "Enter" && row.click());
    return { label: site.name, element: row };
  });
  describe(`${items.length} sites`, [data.steps, "Click one for its statistics over time, or a heading to sort."]);
}

// Controls

function search() {
  const text = $("search").value.toLowerCase();
  const has = (label) => label.toLowerCase().includes(text);
  matches = items.filter((node) => text && (has(node.label) || node.members?.some(([m]) => has(m))));
  const found = new Set(matches);
  for (const node of items) {
    if (node.edges) node.element.classList.toggle("match", found.has(node));
    else node.element.hidden = Boolean(text) && !found.has(node);
  }
  cursor = -1;
  $("found").textContent = text ? `${matches.length} found` : "";
}

function nextMatch() {
  const node = matches[(cursor = (cursor + 1) % matches.length)];
  $("found").textContent = `${cursor + 1} of ${matches.length}`;
  if (!node.edges) return node.element.click();
  look(Math.max(1, camera.scale), node.x, node.y + node.h / 2);
  choose(node);
}

function addTab(name, show, same = false) {
  const title = same ? "This pass changed nothing" : "";
  const button = make("button", $("tabs"), { class: same ? "same" : "", title }, name);
  button.onclick = () => {
    for (const other of $("tabs").children) other.classList.toggle("current", other === button);
    $("sites").hidden = show !== showSites;
    $("canvas").toggleAttribute("hidden", show === showSites);
    show();
    search();
  };
  return button;
}

$("search").oninput = search;
$("search").onkeydown = (event) => void (event.key === "Enter" && matches.length && nextMatch());
$("in").onclick = () => zoom(1.4);
$("out").onclick = () => zoom(1 / 1.4);
$("fit").onclick = () => fit();
$("canvas").onwheel = (event) => {
  event.preventDefault();
  const box = $("canvas").getBoundingClientRect();
  zoom(Math.exp(-event.deltaY / 400), event.clientX - box.left, event.clientY - box.top);
};
$("canvas").onpointermove = (event) => {
  if (!event.buttons) return;
  camera.x += event.movementX;
  camera.y += event.movementY;
  zoom(1);
};

document.title = $("title").textContent = data.title;
for (const notice of data.notices) make("p", $("notices"), {}, notice);
const tabs = data.views.map((view, n) => addTab(view.name, () => showGraph(n), !view.items));
if (data.sites.length) addTab("sites", showSites);
tabs[data.opening].click();
