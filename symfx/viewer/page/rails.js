// A graph as the rows of a table, with its edges in a gutter at their left.
// So a label is never cut short or scaled down, whatever the size of the graph.

const WIDEST_GUTTER = 150;
const WIDEST_LANE = 13;

/** Give each row a lane, which it keeps until its last reader. `sources` lists what each reads. */
function lanesOf(sources, kinds) {
  const lastReader = sources.map((_, i) => i);
  sources.forEach((own, i) => own.forEach((source) => (lastReader[source] = i)));
  const busyUntil = [];
  const lanes = [];
  sources.forEach((own, i) => {
    if (!kinds[i]) return void (lanes[i] = 0);
    const ending = own.filter((source) => lastReader[source] === i).map((source) => lanes[source]);
    const free = busyUntil.findIndex((last) => last < i);
    lanes[i] = ending.length ? least(ending) : free < 0 ? busyUntil.length : free;
    busyUntil[lanes[i]] = lastReader[i];
  });
  return lanes;
}

/** Draw the edges beside a table. A row has its earlier `sources`, and a dot if it has a kind. */
function railed(element, sources, kinds, leastGutter = 0) {
  const rows = [...element.tBodies[0].rows];
  const lanes = lanesOf(sources, kinds);
  const count = Math.max(1, most(lanes) + 1);
  const step = Math.min(WIDEST_LANE, Math.min(WIDEST_GUTTER, innerWidth / 7) / count);
  const picture = make("svg", { width: 1, height: 1, "aria-hidden": true });
  const frame = make(
    "div",
    { class: "railed", style: `--gutter: ${Math.max(leastGutter, count * step + 8)}px` },
    element,
    picture,
  );
  const xs = lanes.map((lane) => 6 + lane * step);

  function draw() {
    const top = frame.getBoundingClientRect().top;
    const ys = rows
      .map((tr) => tr.getBoundingClientRect())
      .map((box) => box.top + box.height / 2 - top);
    const chosen = rows.findIndex((tr) => tr.classList.contains("chosen"));
    const edge = (from, to) => {
      const bend = ys[to] - 16;
      const d = `M${xs[from]} ${ys[from]}V${bend}Q${xs[from]} ${ys[to]} ${xs[to]} ${ys[to]}`;
      return make("path", { d, class: chosen === from || chosen === to ? "near" : "" });
    };
    picture.replaceChildren();
    sources.forEach((own, to) => own.forEach((from) => picture.append(edge(from, to))));
    kinds.forEach(
      (kind, i) =>
        kind && picture.append(make("circle", { class: kind, cx: xs[i], cy: ys[i], r: 4.5 })),
    );
  }

  frame.redraw = draw;
  new ResizeObserver(draw).observe(frame);
  return frame;
}
