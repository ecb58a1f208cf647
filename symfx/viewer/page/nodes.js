// The nodes of a layer after one pass, and the list of the passes.

const MOST_NODES_AT_ONCE = 1500;
const LEAST_GUTTER = 60; // So the labels of most parts line up.
const isRow = (read) => typeof read === "number";

/** The nodes after a pass, each with its number and its readers. */
async function nodesAfter(pass) {
  const nodes = await unpacked(`pass${data.passes.indexOf(pass)}`);
  if (nodes[0]?.readers) return nodes;
  nodes.forEach((node, number) => Object.assign(node, { number, pass, readers: [] }));
  for (const node of nodes) {
    node.sources = [...new Set(node.reads.filter(isRow))].map((number) => nodes[number]);
    for (const source of node.sources) source.readers.push(node);
  }
  return nodes;
}

const partOf = (node) => (node.loop ? `${node.part}, in loop ${node.loop}` : node.part);
const placeOf = (node) => `${node.layer}, ${partOf(node)}`;

/** The pass of a name, or else that of the finished graph. */
const passNamed = (name) => data.passes.find((x) => x.name === name) ?? data.passes[data.opening];

/** The state of the page in which a node is chosen. */
const stateOf = (x) => ({ view: "nodes", pass: x.pass.name, layer: x.layer, node: x.number });

function nodeLink(node) {
  return [link(stateOf(node), named(node.label)), faint(` ${node.type}; ${placeOf(node)}`)];
}

async function showNode(tr, node, nodes) {
  const site = data.sites.find(({ name }) => name === node.site);
  const kernels = (node.kernels ?? []).map((kernel) =>
    link({ view: "kernels", kernel }, String(kernel)),
  );
  const reads = node.reads.map((read) => (isRow(read) ? nodeLink(nodes[read]) : named(read)));
  showDetails(tr, named(node.label), [
    make("p", {}, named(node.type), faint(`; ${placeOf(node)}`)),
    node.added && make("p", {}, `The pass ${node.pass.name} added it.`),
    kernels.length > 0 &&
      make("p", {}, `It is computed in kernel${kernels[1] ? "s" : ""} `, joined(kernels), "."),
    node.origin && make("p", { class: "faint" }, `Created at ${node.origin}.`),
    reads.length > 0 && [make("h3", {}, "It reads"), list(reads)],
    node.readers.length > 0 && [make("h3", {}, "It is read by"), list(node.readers.map(nodeLink))],
    site && [make("h3", {}, "Its site"), await aboutSite(site)],
  ]);
  for (const frame of document.querySelectorAll(".railed")) frame.redraw();
}

function nodeRow(node, nodes, members) {
  const constants = node.reads.filter((read) => !isRow(read));
  const elsewhere = node.leaf ? [] : node.readers.filter((reader) => !members.has(reader));
  const places = [...new Set(elsewhere.map((x) => (x.layer === node.layer ? partOf(x) : x.layer)))];
  const label = [
    make("span", { class: "label" }, node.label),
    node.product && faint(` ${node.product}`),
    constants.length > 0 &&
      constants.length < 3 &&
      !node.site &&
      faint(` with ${constants.join(", ")}`),
  ];
  const tr = row(
    `node ${node.kind}${node.added ? " added" : ""}`,
    () => showNode(tr, node, nodes),
    cell("breaks", named(label), node.added && make("span", { class: "new" }, "new")),
    cell("name wraps", node.type),
    cell("cut faint optional", places.length > 0 && `→ ${places.join("; ")}`),
  );
  node.row = tr;
  return tr;
}

/** A row that stands for a node of another layer or part, and leads there. */
function ghostRow(node, reader) {
  const from = node.layer === reader.layer ? partOf(node) : placeOf(node);
  return row(
    "ghost",
    () => go(stateOf(node)),
    cell("breaks", named(node.label), !node.leaf && ` from ${from}`),
    cell("name wraps", node.type),
    cell("cut optional"),
  );
}

function section(part, own, nodes) {
  const members = new Set(own);
  const numbers = new Map();
  const rows = [];
  const add = (node, tr, kind, sources) => numbers.set(node, rows.push({ tr, kind, sources }) - 1);
  for (const node of own) {
    for (const source of node.sources) {
      if (!numbers.has(source)) add(source, ghostRow(source, node), "ghost", []);
    }
    add(
      node,
      nodeRow(node, nodes, members),
      node.kind,
      node.sources.map((source) => numbers.get(source)),
    );
  }
  const added = own.filter((node) => node.added).length;
  const count = faint(` ${counted(own.length, "node")}${added ? `, ${whole(added)} new` : ""}`);
  const element = table(
    "nodes",
    [],
    rows.map(({ tr }) => tr),
  );
  const graph = railed(
    element,
    rows.map(({ sources }) => sources),
    rows.map(({ kind }) => kind),
    LEAST_GUTTER,
  );
  const isOpen = own[0].part !== "counters";
  return make(
    "details",
    { class: "part", ...(isOpen && { open: "" }) },
    make("summary", {}, capitalised(part), count),
    graph,
  );
}

function chooser(label, options, current, onchoose) {
  const items = options.map(([value, text]) => make("option", { value }, text));
  const select = make("select", { id: label, onchange: () => onchoose(select.value) }, items);
  select.value = current;
  return make("label", {}, `${label} `, select);
}

function aboutLayer(layer) {
  const rows = layer.products.map((product) => product.cells);
  const heads = data.productHeads.filter((head) => rows.some((cells) => head in cells));
  const lines = rows.map((cells) =>
    make(
      "tr",
      {},
      heads.map((head) => cell("wraps", cells[head])),
    ),
  );
  const sites = sitesOf([layer]).map(({ name, health }) =>
    make("span", {}, link({ view: "sites", site: name }, named(name)), " ", badge(health.now)),
  );
  return [
    rows.length > 0 && table("products", heads, lines),
    sites.length > 0 && make("div", { class: "line" }, sites),
  ];
}

/** The layer that a pass opens on: all of them if they are small, or else the first that it changed. */
function firstLayer(nodes) {
  if (nodes.length <= MOST_NODES_AT_ONCE) return tree.name;
  return (nodes.find((node) => node.added) ?? nodes[0]).layer;
}

async function nodesView(state) {
  const pass = passNamed(state.pass);
  const nodes = await nodesAfter(pass);
  const groups = everyGroup(tree);
  const wanted = state.layer ?? firstLayer(nodes);
  const group = groups.findLast(({ name }) => name === wanted) ?? tree;
  const names = new Set(group.layers.map((layer) => layer.name));
  const own = nodes.filter((node) => group === tree || names.has(node.layer));

  const additions = Map.groupBy(
    nodes.filter((node) => node.added),
    (node) => node.layer,
  );
  const layerOptions = groups.map(({ name, layers }) => {
    const added = sum(layers.map((layer) => additions.get(layer.name)?.length ?? 0));
    return [
      name,
      (name === tree.name ? "all layers" : name) + (added ? ` (${whole(added)} new)` : ""),
    ];
  });
  const change = (changes, focus) =>
    go({ view: "nodes", pass: pass.name, layer: group.name, ...changes }, focus);
  const parts = [...Map.groupBy(own, partOf)];
  parts.sort(
    ([, [a]], [, [b]]) =>
      data.parts.indexOf(a.part) - data.parts.indexOf(b.part) || (a.loop ?? 0) - (b.loop ?? 0),
  );
  return {
    content: [
      make(
        "div",
        { class: "line" },
        chooser("Layer", layerOptions, group.name, (layer) => change({ layer }, "Layer")),
        chooser(
          "Pass",
          data.passes.map(({ name }) => [name, name]),
          pass.name,
          (name) => change({ pass: name }, "Pass"),
        ),
        faint(pass.purpose),
      ),
      !group.children && aboutLayer(group.layers[0]),
      parts.map(([part, members]) => section(part, members, nodes)),
      !own.length && make("p", {}, "After this pass, the layer has no nodes."),
    ],
    chosen: nodes[state.node]?.row,
  };
}

function passesView() {
  const rows = data.passes.map((pass, i) => {
    const removed = i ? data.passes[i - 1].nodes + pass.added - pass.nodes : 0;
    return row(
      i && !pass.added && removed <= 0 ? "faint" : "",
      () => go({ view: "nodes", pass: pass.name }),
      cell("name", pass.name),
      cell("wraps", pass.purpose),
      cell("number", whole(pass.nodes)),
      cell("number", pass.added > 0 && whole(pass.added)),
      cell("number", removed > 0 && whole(removed)),
    );
  });
  return [
    make("p", {}, "The compiler's passes ran in this order. Choose one to see the graph after it."),
    table(
      "passes",
      ["Pass", "What it does", ["Nodes", "number"], ["Added", "number"], ["Removed", "number"]],
      rows,
    ),
  ];
}
