// The kernels of the latest call, numbered as in the profile and in the source.

async function showKernel(tr, kernel, number) {
  const [sources, nodes] = await Promise.all([
    unpacked("sources"),
    nodesAfter(data.passes[data.opening]),
  ]);
  const served = nodes.filter((node) => node.kernels?.includes(number));
  const time = kernel.seconds === null ? "" : `: ${duration(kernel.seconds)}`;
  const content = [
    make(
      "p",
      {},
      link({ view: "nodes", layer: kernel.layer }, named(kernel.layer)),
      `, ${kernel.part}; ${kernel.shape}`,
    ),
    served.length > 0 && [
      make("h3", {}, "It computes these nodes, or parts of them"),
      list(served.map(nodeLink)),
    ],
    make("h3", {}, "Source"),
    make("pre", {}, sources[number]),
  ];
  showDetails(tr, `Kernel ${number}${time}`, content, true);
}

function timeOf(seconds) {
  if (!totalSeconds) return null;
  return [
    make("td", { class: "number", "data-key": seconds }, duration(seconds)),
    make(
      "td",
      { class: "number", "data-key": seconds },
      `${((100 * seconds) / totalSeconds).toFixed(1)}%`,
    ),
  ];
}

function kernelsView(state) {
  const rows = data.kernels.map((kernel, number) => {
    const ops = new Set(kernel.ops.map((op) => op.split("{")[0]));
    const tr = row(
      "kernel",
      () => showKernel(tr, kernel, number),
      cell("number", String(number)),
      timeOf(kernel.seconds),
      cell("name", kernel.layer),
      cell("", swatch(kernel.part)),
      cell("optional", kernel.shape),
      cell("optional", kernel.instruction),
      cell("cut name", [...ops].join(", ")),
    );
    tr.searched = `${kernel.layer} ${kernel.part} ${kernel.instruction ?? ""} ${kernel.ops.join(" ")}`;
    return tr;
  });
  const heads = [
    ["kernel", "number"],
    ...(totalSeconds
      ? [
          ["time", "number"],
          ["share", "number"],
        ]
      : []),
    "layer",
    "part",
    ["loops", "optional"],
    ["multiplies as", "optional"],
    "ops",
  ];
  const host = ` A further ${duration(data.hostSeconds)} pass on the host, in users' ops and in loops that have until.`;
  return {
    content: [
      make(
        "p",
        { class: "faint" },
        "The kernels run in the order of their numbers.",
        data.hostSeconds > 0 && host,
      ),
      sortable(table("kernels", heads, rows)),
    ],
    chosen: rows[state.kernel],
  };
}
