// The overview: a row for each layer, or for each group of layers whose names begin alike.

const KINDS = { forward: "Forward", input_grad: "Input gradient", weight_grad: "Weight gradient" };
const MOST_OPENING_ROWS = 24;

/** Arrange layers by the parts of their dotted names. A group has the name that `layers=` would take. */
function grouped(layers, depth = 0, name = "*") {
  if (layers.length === 1 && depth) return { name: layers[0].name, layers };
  const prefixOf = (layer) =>
    layer.name
      .split(".")
      .slice(0, depth + 1)
      .join(".");
  const members = Map.groupBy(layers, prefixOf);
  const children = [...members].map(([prefix, own]) => grouped(own, depth + 1, `${prefix}.*`));
  if (children.length === 1 && children[0].children) {
    return depth ? children[0] : { ...children[0], name }; // All the names go on alike.
  }
  return { name, layers, children };
}

const tree = grouped(data.layers);
const everyGroup = (group) => [group, ...(group.children ?? []).flatMap(everyGroup)];
const sitesByLayer = Map.groupBy(data.sites, (site) => site.layer);
const sitesOf = (layers) => layers.flatMap((layer) => sitesByLayer.get(layer.name) ?? []);
const totalSeconds = sum(data.kernels.map((kernel) => kernel.seconds)) + data.hostSeconds;

function visibleRows(group = tree, depth = 0) {
  return group.children.flatMap((child) => [
    { group: child, depth },
    ...(child.isOpen ? visibleRows(child, depth + 1) : []),
  ]);
}

/** Open whole levels of the tree, for as long as the rows fit on one screen. */
function openWhatFits() {
  const rows = visibleRows();
  const closed = rows.map(({ group }) => group).filter((group) => group.children && !group.isOpen);
  if (
    closed.length &&
    rows.length + sum(closed.map((group) => group.children.length)) <= MOST_OPENING_ROWS
  ) {
    for (const group of closed) group.isOpen = true;
    openWhatFits();
  }
}

const isInFloat = ({ products }) =>
  products.length > 0 && products.every((product) => product.isFloat);

/** The layers that are wholly in float, among others that are not. A group's row only counts them. */
const exceptions = (layers) =>
  layers.some((x) => x.products.length && !isInFloat(x)) ? layers.filter(isInFloat) : [];

/** The formats of one kind of product in some layers, each with the number of products that have it. */
function formatsOf(layers, kind) {
  const left = exceptions(layers);
  const products = layers
    .filter((layer) => !left.includes(layer))
    .flatMap((layer) => layer.products)
    .filter((product) => product.kind === kind);
  const groups = [...Map.groupBy(products, (product) => product.summary)];
  groups.sort(([, a], [, b]) => b.length - a.length);
  return groups.map(([text, own]) => ({ text, count: groups.length > 1 ? own.length : 0 }));
}

function formatCells(layers) {
  const kinds = Object.keys(KINDS).map((kind) => formatsOf(layers, kind));
  if (!kinds.flat().length) {
    const others = new Set(layers.map((layer) => layer.otherwise).filter(Boolean));
    return make("td", { colspan: 3, class: "formats faint" }, [...others].join(", "));
  }
  const shown = (formats) =>
    formats.map(({ text, count }) => make("div", {}, text, count > 0 && faint(` (${count})`)));
  if (new Set(kinds.map((formats) => JSON.stringify(formats))).size === 1) {
    return make("td", { colspan: 3, class: "formats wraps" }, shown(kinds[0]).map(forAllThree));
  }
  return kinds.map((formats, i) => {
    const attributes = { class: "formats wraps", "data-kind": Object.values(KINDS)[i] };
    return make("td", attributes, formats.length ? shown(formats) : faint("none"));
  });
}

function forAllThree(line) {
  line.append(faint(" in all three"));
  return line;
}

/** The worst trouble that some sites have now, with those that have it. */
function worstOf(sites) {
  const having = (trouble) => sites.filter((site) => site.health.now === trouble);
  const trouble = Object.keys(data.troubles).find((name) => having(name).length);
  return trouble && { trouble, sites: having(trouble) };
}

/** The site that was the first to have trouble. */
function earliest(sites) {
  const troubled = sites.filter((site) => site.health.first);
  return troubled.toSorted((a, b) => a.health.first[0] - b.health.first[0])[0];
}

function healthOf(sites) {
  if (!sites.some((site) => site.health.now)) return faint(sites.length ? "not sampled" : "");
  const worst = worstOf(sites);
  if (worst) {
    return badge(worst.trouble, `${worst.trouble} (${worst.sites.length} of ${sites.length})`);
  }
  const [step, trouble] = earliest(sites)?.health.first ?? [];
  return [badge("fine"), trouble && faint(`; ${trouble} at step ${step}`)];
}

function timeCells(layers, longest) {
  const parts = data.parts.map((_, i) => sum(layers.map((layer) => layer.seconds[i])));
  const pieces = parts.map((seconds, i) => {
    const title = `${data.parts[i]}: ${duration(seconds)}`;
    return make("span", {
      class: data.parts[i],
      style: `width: ${(100 * seconds) / longest}%`,
      title,
    });
  });
  return [
    cell("number", `${((100 * sum(parts)) / totalSeconds).toFixed(1)}%`),
    cell("optional", make("div", { class: "bar" }, pieces)),
  ];
}

function layerRow({ group, depth }, longest) {
  const { name, layers, children } = group;
  const sites = sitesOf(layers);
  const floats = exceptions(layers).length;
  const snr = least(sites.map((site) => site.health.snr ?? Infinity));
  const twisty = make(
    "span",
    { class: "twisty", "aria-hidden": true },
    children && (group.isOpen ? "▾" : "▸"),
  );
  const tr = row(
    "layer",
    () => (children ? toggle(group) : go({ view: "nodes", layer: name })),
    cell("wraps", make("div", { class: "titled" }, twisty, named(name))),
    cell(
      "optional faint",
      children
        ? [counted(layers.length, "layer"), floats > 0 && `, ${floats} in float`]
        : layers[0].shape,
    ),
    formatCells(layers),
    data.sites.length > 0 && [
      cell(worstOf(sites) ? "" : "wraps", healthOf(sites)),
      cell("number optional", snr < Infinity && `${snr.toFixed(0)} dB`),
    ],
    totalSeconds > 0 && timeCells(layers, longest),
  );
  tr.style.setProperty("--indent", depth);
  if (children) tr.ariaExpanded = Boolean(group.isOpen);
  group.row = tr;
  return tr;
}

function toggle(group) {
  group.isOpen = !group.isOpen;
  $("layers").replaceWith(layerTable());
  group.row.focus({ preventScroll: true });
}

function layerTable() {
  const rows = visibleRows();
  const numbers = new Map();
  rows.forEach(({ group }, i) => group.layers.forEach((layer) => numbers.set(layer.name, i)));
  const sources = rows.map(({ group }, i) => {
    const read = group.isOpen ? [] : group.layers.flatMap((layer) => layer.reads);
    return [...new Set(read.map((name) => numbers.get(name)))].filter((source) => source < i);
  });
  const longest = most(
    tree.children.map((group) => sum(group.layers.flatMap((layer) => layer.seconds))),
  );
  const heads = [
    "Layer",
    ["Result", "optional"],
    ...Object.values(KINDS),
    ...(data.sites.length ? ["Health", ["SNR", "number optional"]] : []),
    ...(totalSeconds
      ? [
          ["Time", "number"],
          ["", "optional"],
        ]
      : []),
  ];
  const element = table(
    "",
    heads,
    rows.map((each) => layerRow(each, longest || 1)),
  );
  const frame = railed(
    element,
    sources,
    rows.map(({ group }) => !group.isOpen && "product"),
  );
  frame.id = "layers";
  return frame;
}

/** A line for each kind of trouble that some site has now, with a link to where it began. */
function attention() {
  return Object.keys(data.troubles).map((trouble) => {
    const sites = data.sites.filter((site) => site.health.now === trouble);
    if (!sites.length) return null;
    const { name, health } = earliest(sites);
    const count = ` at ${counted(sites.length, "site")}. The first to have trouble was `;
    const site = link({ view: "sites", site: name }, named(name));
    return make(
      "p",
      { class: "attention" },
      badge(trouble, capitalised(trouble)),
      count,
      site,
      `, at step ${health.first[0]}.`,
    );
  });
}

function timeLegend() {
  const times = data.parts.map((part, i) => [
    part,
    sum(data.layers.map((layer) => layer.seconds[i])),
  ]);
  const shares = [...times, ["on the host", data.hostSeconds]].filter(([, seconds]) => seconds);
  return shares.map(([part, seconds]) => {
    const label = data.parts.includes(part) ? swatch(part) : part;
    return make("span", {}, label, ` ${((100 * seconds) / totalSeconds).toFixed(0)}%`);
  });
}

function layersView() {
  const layers = data.layers.filter((layer) => layer.shape);
  const counts = [
    [layers.length, "layer"],
    [data.parameters, "parameter"],
    [data.sites.length, "site"],
    [data.kernels.length, "kernel"],
  ].flatMap(([n, noun]) => (n ? [counted(n, noun)] : []));
  const time = totalSeconds > 0 && [
    make("span", {}, `${duration(totalSeconds)} a call:`),
    timeLegend(),
  ];
  const notes = [
    "Choose a row to open it.",
    data.sites.length && `${data.steps} A row has the least SNR of its sites.`,
    totalSeconds &&
      "What is fused with a product, as an update often is, counts with that product's time.",
  ];
  return [
    make(
      "div",
      { class: "line" },
      make("strong", { style: "flex: 1 1 22em" }, counts.join(", ")),
      time,
    ),
    attention(),
    layerTable(),
    make("p", { class: "faint" }, joined(notes.filter(Boolean), " ")),
  ];
}
