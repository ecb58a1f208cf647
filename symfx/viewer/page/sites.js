// The sites: a table of their figures, and a map of their health over time.

const STATES = [...Object.keys(data.troubles), "fine", null];

async function aboutSite(site) {
  const { role, format, bits, notes } = site.cells;
  const series = (await unpacked("curves"))[data.sites.indexOf(site)];
  const { now, first } = site.health;
  const facts = [
    make("p", {}, `${capitalised(role)} in ${format}, now at ${counted(Number(bits), "bit")}.`),
    now && make("p", {}, badge(now, `${capitalised(now)}.`), " ", data.troubles[now]),
    first && make("p", {}, `The first trouble was at step ${first[0]}: ${first[1]}.`),
    notes && make("p", { class: "faint" }, `The counters say: ${notes}.`),
  ];
  if (!series.peak.length) return [facts, make("p", {}, data.steps)];
  return [
    facts,
    make("h3", {}, `Magnitudes before rounding, at step ${series.peak.at(-1)[0]}`),
    site.exponents.length
      ? histogram(site, PLOT.width, 60, true)
      : faint("Every value is zero, or not finite."),
    curvesOf(series),
  ];
}

function siteRow(site, ...cells) {
  const layer = make(
    "p",
    {},
    "It lies in the layer ",
    link({ view: "nodes", layer: site.layer }, named(site.layer)),
    ".",
  );
  const tr = row(
    "site",
    async () => showDetails(tr, named(site.name), [layer, await aboutSite(site)]),
    cells,
  );
  tr.searched = `${site.name} ${site.cells.role} ${site.cells.format} ${site.health.now}`;
  site.row = tr;
  return tr;
}

const chosenSite = (state) => data.sites.find(({ name }) => name === state.site)?.row;

function sitesView(state) {
  const rank = (site) => STATES.indexOf(site.health.now);
  const began = (site) => (rank(site) < STATES.indexOf("fine") ? site.health.first[0] : 0);
  const sites = data.sites.toSorted((a, b) => rank(a) - rank(b) || began(a) - began(b));
  const [, ...heads] = data.heads.filter(
    (head) => head === "site" || sites.some(({ cells }) => cells[head]),
  );
  const styleOf = (head) => (data.numberHeads.includes(head) ? "number" : "");
  const rows = sites.map((site) =>
    siteRow(
      site,
      cell("name", site.name),
      make("td", { "data-key": -rank(site) }, badge(site.health.now)),
      heads.map((head) => cell(styleOf(head), site.cells[head])),
    ),
  );
  return {
    content: [
      make(
        "p",
        { class: "faint" },
        `${data.steps} The peak is the largest rounded value since calibration.`,
      ),
      sortable(
        table("sites", ["site", "health", ...heads.map((head) => [head, styleOf(head)])], rows),
      ),
    ],
    chosen: chosenSite(state),
  };
}

/** One band for each run of columns in which a site was in the same state. */
function strip(states) {
  const bands = [];
  states.forEach((state, column) => {
    if (column && state === states[column - 1]) bands.at(-1).last = column;
    else bands.push({ state, first: column, last: column });
  });
  const pieces = bands.map(({ state, first, last }) => {
    const [from, to] = [data.columns[first][0], data.columns[last][1]];
    const title = `${from === to ? `step ${from}` : `steps ${from} to ${to}`}: ${state ?? "not sampled"}`;
    return make("span", { class: classOf(state), style: `flex: ${last - first + 1}`, title });
  });
  return make("div", { class: "strip" }, pieces);
}

function healthView(state) {
  const { columns } = data;
  if (!columns.length) return make("p", {}, data.steps);
  const sites = sitesOf(data.layers);
  const rows = sites.map((site) =>
    siteRow(site, cell("name", site.name), cell("", strip(site.strip))),
  );
  const element = table("map", ["site", ""], rows);
  const ticks = new Set([
    columns[0][0],
    ...(columns[2] ? [columns[columns.length >> 1][0]] : []),
    columns.at(-1)[1],
  ]);
  const axis = make(
    "div",
    { class: "axis" },
    [...ticks].map((step) => make("span", {}, `step ${step}`)),
  );
  element.tHead.rows[0].cells[1].append(axis);

  const legend = STATES.filter(Boolean).map((name) =>
    make("span", { title: data.troubles[name] ?? "" }, swatch(name)),
  );
  const onchange = () => {
    sites.forEach((site) => site.row.classList.toggle("calm", only.checked && !site.health.first));
  };
  const only = make("input", { type: "checkbox", onchange });
  return {
    content: [
      make(
        "div",
        { class: "line" },
        legend,
        make("label", {}, only, " Only sites that have had trouble"),
      ),
      make(
        "p",
        { class: "faint" },
        columns[1] ? "Each column shows the worst of its sampled steps." : data.steps,
      ),
      element,
    ],
    chosen: chosenSite(state),
  };
}
