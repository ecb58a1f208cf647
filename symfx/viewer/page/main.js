// Going from view to view, searching, and the keyboard.

const MOST_RESULTS = 200;
const VIEWS = {
  layers: layersView,
  nodes: nodesView,
  ...(data.sites.length && { sites: sitesView, health: healthView }),
  ...(data.kernels.length && { kernels: kernelsView }),
  passes: passesView,
};
let current = {};
let turn = 0;

/** Show a state: a `view`, and perhaps its `pass`, `layer`, `node`, `site` or `kernel`. */
function go(state, focus) {
  // A notebook's frame shares its history with the notebook, and so leaves that alone.
  if (window === top) history.pushState(null, "", `#${new URLSearchParams(state)}`);
  $("search").value = "";
  return show(state, focus);
}

/** Put in place what `build` gives, unless something else was asked for in the meantime. */
async function replaceView(build) {
  const own = ++turn;
  $("view").ariaBusy = true;
  const built = await build();
  if (own !== turn) return;
  $("details").hidden = true;
  $("view").replaceChildren(...make("div", {}, built.content ?? built).childNodes);
  $("view").scrollTo(0, 0);
  await reveal(built.chosen);
  $("view").ariaBusy = false;
}

async function show(state, focus) {
  current = { ...state, view: Object.hasOwn(VIEWS, state.view) ? state.view : "layers" };
  for (const tab of $("tabs").children)
    tab.ariaCurrent = tab.dataset.view === current.view ? "page" : null;
  await replaceView(() => VIEWS[current.view](current));
  if (focus) $(focus).focus();
  else if (document.hasFocus() && document.activeElement === document.body) $("view").focus();
}

async function results(has) {
  const pass = passNamed(current.pass);
  const layers = data.layers.filter(({ name }) => has(name));
  const sites = data.sites.filter(({ name }) => has(name));
  const nodes = (await nodesAfter(pass)).filter(({ label, product = "" }) =>
    has(`${label} ${product}`),
  );
  const found = [
    ...layers.map(({ name }) => [{ view: "nodes", pass: pass.name, layer: name }, name, "layer"]),
    ...sites.map(({ name }) => [{ view: "sites", site: name }, name, "site"]),
    ...nodes.map((x) => [stateOf(x), x.label, placeOf(x)]),
  ];
  const rows = found
    .slice(0, MOST_RESULTS)
    .map(([state, name, where]) =>
      row("result", () => go(state), cell("breaks name", name), cell("faint wraps", where)),
    );
  const rest = found.length > rows.length ? `, of which these are the first ${rows.length}` : "";
  const count = `${whole(found.length)} found among the layers, the sites and the nodes after ${pass.name}${rest}.`;
  return [make("p", { role: "status" }, count), table("", [], rows)];
}

/** Filter the rows of a table of sites or kernels. In any other view, list what matches. */
async function search() {
  const text = $("search").value.trim().toLowerCase();
  const has = (name) => name.toLowerCase().includes(text);
  if (["sites", "health", "kernels"].includes(current.view)) {
    for (const tr of $("view").querySelectorAll("tbody tr")) tr.hidden = !has(tr.searched);
  } else {
    await (text ? replaceView(() => results(has)) : show(current, "search"));
  }
}

const visible = () =>
  [...$("view").querySelectorAll("tr[tabindex]")].filter((tr) => tr.checkVisibility());

function moveFocus(tr, step) {
  const rows = visible();
  const next = rows[Math.max(0, Math.min(rows.length - 1, rows.indexOf(tr) + step))];
  next?.focus();
  if (next?.matches(".node, .site, .kernel") && !$("details").hidden) next.click();
}

/** Act on a key that was pressed outside the search field, and say whether it meant anything. */
function onKey({ key, target }) {
  const tr = target.closest("tr[tabindex]");
  const steps = { ArrowDown: 1, ArrowUp: -1, ...(tr && { Home: -Infinity, End: Infinity }) };
  const tab = $("tabs").children[Number(key) - 1];
  if (key === "/") $("search").select();
  else if (key === "Escape") closeDetails();
  else if (tab) tab.click();
  else if (key in steps && !target.closest("aside")) moveFocus(tr, steps[key]);
  else if (tr && (key === "Enter" || key === " ")) tr.click();
  else if (key === "ArrowRight" && tr?.ariaExpanded === "false") tr.click();
  else if (key === "ArrowLeft" && tr?.ariaExpanded === "true") tr.click();
  else return false;
  return true;
}

document.onkeydown = (event) => {
  const isTyped =
    event.target.matches("#search, select") || event.ctrlKey || event.metaKey || event.altKey;
  if (!isTyped && onKey(event)) event.preventDefault();
};

$("search").oninput = search;
$("search").onkeydown = async (event) => {
  if (event.key !== "Enter" && event.key !== "ArrowDown") return;
  event.preventDefault();
  await search();
  if (event.key === "Enter") reveal(visible()[0]);
  else visible()[0]?.focus();
};

const showAddressed = () => show(Object.fromEntries(new URLSearchParams(location.hash.slice(1))));

document.title = $("title").textContent = data.title;
for (const notice of data.notices) $("notices").append(make("p", {}, notice));
for (const view of Object.keys(VIEWS)) {
  $("tabs").appendChild(link({ view }, capitalised(view))).dataset.view = view;
}
onpopstate = showAddressed;
openWhatFits();
showAddressed();
