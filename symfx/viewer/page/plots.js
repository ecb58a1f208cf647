// A site's histogram, and the curves of its samples.

const PLOT = { width: 370, height: 92, left: 54, right: 362, top: 8, bottom: 72 };

const label = (x, y, anchor, text) => make("text", { x, y, "text-anchor": anchor }, text);

/** How many values had each exponent. Those wholly beyond the format's range are red. */
function histogram({ exponents, limit }, width, height, hasAxis) {
  const full = height + (hasAxis ? 16 : 0);
  const picture = make("svg", {
    class: "plot",
    width,
    height: full,
    viewBox: `0 0 ${width} ${full}`,
  });
  if (!exponents.length) return picture;
  const [low, high] = [exponents[0][0], exponents.at(-1)[0]];
  const bar = width / (high - low + 1);
  const top = most(exponents.map(([, count]) => count));
  for (const [exponent, count] of exponents) {
    const h = Math.max(1, (height * count) / top);
    const place = { x: (exponent - low) * bar, y: height - h, width: bar * 0.85, height: h };
    const hint =
      hasAxis && make("title", {}, `2^${exponent} to 2^${exponent + 1}: ${whole(count)}`);
    picture.append(
      make(
        "rect",
        { ...place, class: 2 ** exponent > (limit ?? Infinity) ? "overflow" : "" },
        hint,
      ),
    );
  }
  if (hasAxis) {
    picture.append(
      label(0, full - 3, "start", `2^${low}`),
      label(width, full - 3, "end", `2^${high + 1}`),
    );
  }
  return picture;
}

/** Map the values to the pixels `from` to `to`, and give the values of three ticks. */
function scaleOf(values, from, to, isLogarithmic = false) {
  const [there, back] = isLogarithmic ? [Math.log, Math.exp] : [Number, Number];
  const [low, high] = [there(least(values)), there(most(values))];
  const at = (value) =>
    high > low ? from + ((to - from) * (there(value) - low)) / (high - low) : from;
  return { at, ticks: high > low ? [low, (low + high) / 2, high].map(back) : [back(low)] };
}

/**
 * A figure over the steps. `marked` is a point to stress, and `bound` a second, dashed curve.
 * The axis reaches at least the values of `spans`.
 */
function curve(field, points, shown, { marked, bound = [], spans = [], isLogarithmic = false }) {
  const isDrawn = ([, y]) => typeof y === "number" && (y > 0 || !isLogarithmic);
  [points, bound] = [points.filter(isDrawn), bound.filter(isDrawn)];
  if (points.length < 2) return null;
  const all = [...points, ...bound];
  const values = [...all.map(([, y]) => y), ...spans];
  const across = scaleOf(
    all.map(([step]) => step),
    PLOT.left,
    PLOT.right,
  );
  const up = scaleOf(values, PLOT.bottom, PLOT.top, isLogarithmic);
  const line = (own, style) =>
    make("polyline", {
      class: style,
      points: own.map(([x, y]) => [across.at(x), up.at(y)]).join(" "),
    });
  const textOf = ([step, value]) => `step ${step}: ${shown(value)}`;
  const dots = points.map((point) => {
    const place = {
      cx: across.at(point[0]),
      cy: up.at(point[1]),
      r: 3.5,
      class: point === marked ? "first" : "",
    };
    return make("circle", place, make("title", {}, textOf(point)));
  });
  const readout = label(PLOT.right, 0, "end", "");
  readout.classList.add("readout");
  const steps = [...new Set(across.ticks.map(Math.round))];
  const picture = make(
    "svg",
    {
      class: `plot ${field}`,
      width: PLOT.width,
      viewBox: `0 -12 ${PLOT.width} ${PLOT.height + 12}`,
    },
    up.ticks.map((y) => [
      make("path", { d: `M${PLOT.left} ${up.at(y)}H${PLOT.right}` }),
      label(PLOT.left - 6, up.at(y) + 4, "end", shown(y)),
    ]),
    steps.map((step, i) => {
      const anchor = i === 0 ? "start" : i === steps.length - 1 ? "end" : "middle";
      return label(across.at(step), PLOT.height - 4, anchor, i ? String(step) : `step ${step}`);
    }),
    line(bound, "limit"),
    line(points, ""),
    dots,
    readout,
  );

  const point = (number) => {
    dots.forEach((dot, i) => dot.classList.toggle("pointed", i === number));
    readout.textContent = number < 0 ? "" : textOf(points[number]);
  };
  picture.onpointermove = (event) => {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(
      picture.getScreenCTM().inverse(),
    );
    const distances = points.map(([step, value]) =>
      Math.hypot(across.at(step) - x, (up.at(value) - y) / 4),
    );
    point(distances.indexOf(least(distances)));
  };
  picture.onpointerleave = () => point(-1);
  return picture;
}

/** A heading with the last value, and then the curve, for each figure of a site's samples. */
function curvesOf(series) {
  const last = (field) => series[field].at(-1)[1];
  const hasValues = last("nonfinite") < 1;
  const share = (field, title) => {
    const marked = series[field].find(([, value]) => value);
    if (field === "nonfinite" && !marked) return null;
    const value = hasValues || field !== "underflow" ? percent(last(field)) : "nothing is finite";
    return [
      make("h3", {}, `${title}: ${value}`, marked && faint(`; first sampled at step ${marked[0]}`)),
      marked &&
        curve(field === "nonfinite" ? "not-finite" : field, series[field], percent, {
          marked,
          spans: [0],
        }),
    ];
  };
  const snr = last("snr") === "inf" ? "nothing was rounded" : `${figure(last("snr"))} dB`;
  const peak = hasValues ? figure(last("peak")) : "nothing is finite";
  return [
    share("nonfinite", "Not finite"),
    share("overflow", "Overflow"),
    share("underflow", "Underflow"),
    make("h3", {}, `SNR: ${hasValues ? snr : "nothing is finite"}`),
    curve("snr", series.snr, (value) => `${figure(value)} dB`, {
      spans: typeof last("snr") === "number" ? [last("snr") - 1, last("snr") + 1] : [],
    }),
    make(
      "h3",
      {},
      `Peak before rounding: ${peak}`,
      faint(`; the limit, dashed, is ${figure(last("limit"))}`),
    ),
    curve("peak", series.peak, figure, { bound: series.limit, isLogarithmic: true }),
  ];
}
