// What all views are built from. Text from the data reaches the page only as text nodes.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const SVG_TAGS = ["svg", "path", "circle", "rect", "polyline", "text", "title"];

/** Make an element. A child is an element, some text, or a list of those. */
function make(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) element.append(child);
  }
  return element;
}

const unpackings = new Map();

/** The data of one packed element, which is unpacked once. */
function unpacked(id) {
  if (!unpackings.has(id)) {
    const bytes = Uint8Array.from(atob($(id).textContent), (letter) => letter.charCodeAt(0));
    const text = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    unpackings.set(id, new Response(text).json());
  }
  return unpackings.get(id);
}

// Numbers and words

const sum = (values) => values.reduce((a, b) => a + b, 0);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const whole = (n) => n.toLocaleString("en");
const counted = (n, noun) => `${whole(n)} ${noun}${n === 1 ? "" : "s"}`;
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const classOf = (state) => state?.replace(" ", "-") ?? "";
const percent = (share) => `${figure(100 * share)}%`;

function figure(x) {
  if (typeof x !== "number") return x;
  const isPlain = x === 0 || (Math.abs(x) >= 1e-3 && Math.abs(x) < 1e6);
  return isPlain ? String(Number(x.toPrecision(3))) : x.toExponential(1);
}

function duration(seconds) {
  if (seconds >= 1) return `${figure(seconds)} s`;
  return seconds >= 1e-3 ? `${figure(seconds * 1e3)} ms` : `${figure(seconds * 1e6)} µs`;
}

// Small parts

const faint = (...children) => make("span", { class: "faint" }, children);
const named = (...children) => make("span", { class: "name" }, children);
const swatch = (state) => make("span", { class: `swatch ${classOf(state)}` }, state);
const badge = (state, text = state) => make("span", { class: `badge ${classOf(state)}` }, text);
const cell = (classes, ...children) => make("td", { class: classes }, children);
const list = (items) =>
  make(
    "ul",
    {},
    items.map((item) => make("li", {}, item)),
  );
const joined = (items, between = ", ") => items.map((item, i) => [i ? between : "", item]);

/** A link to another state of the page, as `go` takes it. */
function link(state, ...children) {
  const onclick = (event) => {
    event.preventDefault();
    event.stopPropagation();
    go(state);
  };
  return make("a", { href: `#${new URLSearchParams(state)}`, onclick }, children);
}

/** A row that a click or the keyboard can choose. */
const row = (classes, onclick, ...cells) =>
  make("tr", { class: classes, tabindex: -1, onclick }, cells);

/** A table. A head is its text, or that and its classes. Tab stops at the first row only. */
function table(classes, heads, rows) {
  const headings = heads.map((head) => {
    const [text, style = ""] = [head].flat();
    return make("th", { class: style, scope: "col" }, text);
  });
  if (rows[0]?.onclick) rows[0].tabIndex = 0;
  const top = heads.length > 0 && make("thead", {}, make("tr", {}, headings));
  return make("table", { class: classes }, top, make("tbody", {}, rows));
}

/** What a cell is sorted by: its own key, or the number that it begins with. */
function keyOf(td) {
  const text = td.dataset.key ?? td.textContent.replace("<", "").replace("inf", "Infinity");
  return text === "" ? -Infinity : parseFloat(text);
}

/** Make each heading of a table sort it, the largest first and then the other way. */
function sortable(element) {
  const headings = [...element.tHead.rows[0].cells];
  const body = element.tBodies[0];
  const collator = new Intl.Collator("en", { numeric: true });
  headings.forEach((heading, column) => {
    const order = ({ cells: { [column]: a } }, { cells: { [column]: b } }) =>
      keyOf(a) - keyOf(b) || collator.compare(a.textContent, b.textContent);
    const onclick = () => {
      const isFalling = heading.ariaSort !== "descending";
      for (const other of headings) other.ariaSort = null;
      heading.ariaSort = isFalling ? "descending" : "ascending";
      const rows = [...body.rows].sort(isFalling ? (a, b) => order(b, a) : order);
      body.replaceChildren();
      rows.forEach((tr, i) => (body.appendChild(tr).tabIndex = i ? -1 : 0));
    };
    heading.replaceChildren(make("button", { onclick }, heading.textContent));
  });
  return element;
}

/** Mark a row as the chosen one, and show something about it beside the view. */
function showDetails(tr, heading, content, isWide = false) {
  document.querySelector("tr.chosen")?.classList.remove("chosen");
  tr.classList.add("chosen");
  const close = make(
    "button",
    { class: "close", "aria-label": "Close", onclick: closeDetails },
    "×",
  );
  $("details").replaceChildren(make("div", {}, close, make("h2", {}, heading), content));
  $("details").classList.toggle("wide", isWide);
  $("details").hidden = false;
  $("details").scrollTop = 0;
}

function closeDetails() {
  const chosen = document.querySelector("tr.chosen");
  $("details").hidden = true;
  chosen?.classList.remove("chosen");
  chosen?.focus({ preventScroll: true });
}

/** Choose a row as a click would, and bring it into sight. */
async function reveal(tr) {
  if (!tr) return;
  tr.closest("details")?.setAttribute("open", "");
  await tr.onclick();
  tr.scrollIntoView({ block: "center", container: "nearest" });
  tr.focus({ preventScroll: true });
}
