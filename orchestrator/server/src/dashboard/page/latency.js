// The charts. Their places are percentages, so they fit any width without being drawn again.

import { get, now } from "./api.js";
import { byId, empty, html, svg, table, update } from "./dom.js";
import { PHASES, count, duration, moment, tick } from "./format.js";
import { Poll } from "./poll.js";

/** @typedef {Record<string, number>} Percentiles By the names in RANKS. */
/** @typedef {{tasks: number, timings_ms: Record<string, Percentiles>}} Spread */
/** @typedef {Spread & {start: string}} Step */
/** @typedef {{whole: Spread | null, step_ms: number, steps: Step[], emulated: boolean, truncated: boolean}} Latency */

const RANKS = ["p50", "p95", "p99"];
/** Where they coincide, each shows as a ring around the one before. */
const RADII = [2, 3, 4];
/** @type {Record<string, string>} */
const MEASURES = { total: "Whole task", overhead: "Overhead", ...PHASES };
const LEAST_MS = 0.1;
const MINUTE = 60_000;
const DAY = 1440 * MINUTE;
/** Round times, at which a scale may have a line. */
const LEVELS = [
  0.1,
  0.3,
  1,
  3,
  10,
  30,
  100,
  300,
  1000,
  3000,
  10_000,
  30_000,
  ...[2, 5, 15, 60, 240, 1440].map((it) => it * MINUTE),
];
const TICKS = [MINUTE, 15 * MINUTE, 360 * MINUTE, 2 * DAY, 7 * DAY];

const [measure, period] = ["measure", "window"].map(byId);

export const latency = new Poll([byId("latency")], 5000, async (signal) => {
  const span = Number(period.value);
  /** @type {Latency} */
  const { whole, steps, step_ms, emulated, truncated } = await get("latency", {
    query: { window_ms: span },
    signal,
  });
  if (whole === null)
    return update(byId("latency"), empty("No task has run to its end in this period."));
  const basis = `${truncated ? "Only the newest " : "From "}${count(whole.tasks, "task")}, on logarithmic scales. Overhead is the whole task without its command.`;
  update(
    byId("latency"),
    html("div", { class: "charts" }, overTime(steps, step_ms, span), byPhase(whole)),
    html(
      "p",
      { class: "footnote" },
      emulated &&
        html("strong", { class: "queued" }, "Emulated figures: only their ratios carry over. "),
      basis,
    ),
    html("details", {}, html("summary", {}, "Over time, as a table"), stepTable(steps)),
  );
});

measure.append(
  ...Object.entries(MEASURES).map(([value, title]) => html("option", { value }, title)),
);
for (const choice of [measure, period]) choice.addEventListener("change", () => latency.start());

/** A logarithmic scale around these times; `place` is from 0 to 100. @param {number[]} times */
function scale(times) {
  const low = LEVELS.findLast((level) => level <= Math.min(...times)) ?? LEAST_MS;
  const most = Math.max(...times, 2 * low);
  const high = LEVELS.find((level) => level >= most) ?? most;
  const within = LEVELS.filter((level) => level >= low && level <= high);
  return {
    low,
    high,
    levels: within.filter((_, index) => within.length <= 8 || index % 2 === 0),
    place: (/** @type {number} */ time) =>
      (100 * Math.log(Math.max(time, low) / low)) / Math.log(high / low),
  };
}

/** @param {number} value */
const percent = (value) => `${value.toFixed(2)}%`;

/** @param {string} rank */
const swatch = (rank) => html("span", { class: `state ${rank}` }, rank);

/** @param {Percentiles} times */
const durations = (times) => RANKS.map((rank) => duration(times[rank]));

/** Round times in the reader's zone. @param {number} start @param {number} span */
function ticks(start, span) {
  const gap = TICKS.find((gap) => span / gap <= 5) ?? span;
  const zone = new Date().getTimezoneOffset() * MINUTE;
  const first = Math.ceil((start - zone) / gap) * gap + zone;
  return Array.from(
    { length: 1 + Math.floor((start + span - first) / gap) },
    (_, index) => first + index * gap,
  );
}

/** @param {Step[]} steps @param {number} stepMs @param {number} span */
function overTime(steps, stepMs, span) {
  const start = now() - span;
  const points = steps.map((step) => ({
    ...step,
    at: Date.parse(step.start),
    times: step.timings_ms[measure.value],
  }));
  const { levels, place } = scale(points.flatMap(({ times }) => Object.values(times)));
  const x = (/** @type {number} */ time) =>
    percent(Math.min(Math.max((100 * (time - start)) / span, 0), 100));
  const y = (/** @type {number} */ time) => percent(100 - place(time));

  const grid = levels.flatMap((level) => [
    svg("line", { class: "grid", x1: 0, x2: "100%", y1: y(level), y2: y(level) }),
    svg("text", { x: -8, y: y(level), dy: 4, "text-anchor": "end" }, duration(level)),
  ]);
  const axis = ticks(start, span).map((time) =>
    svg("text", { x: x(time), y: "100%", dy: 20, "text-anchor": "middle" }, tick(time, span)),
  );
  const hints = points.map(({ at, tasks, times }) => {
    const figures = RANKS.map((rank) => `${rank} ${duration(times[rank])}`).join(", ");
    const hint = svg("title", {}, `${moment(at)}, ${count(tasks, "task")}: ${figures}`);
    return svg(
      "rect",
      { class: "step", x: x(at), width: percent((100 * stepMs) / span), height: "100%" },
      hint,
    );
  });
  const series = RANKS.map((rank, order) => {
    const marks = points.flatMap(({ at, times }, index) => {
      const [before, cx, cy] = [points[index - 1], x(at + stepMs / 2), y(times[rank])];
      // Across a gap, a line would claim figures that nobody measured.
      const line =
        before?.at === at - stepMs &&
        svg("line", { x1: x(at - stepMs / 2), y1: y(before.times[rank]), x2: cx, y2: cy });
      return [line, svg("circle", { cx, cy, r: RADII[order], stroke: "none" })];
    });
    return svg("g", { class: rank }, ...marks);
  });
  const title = `${MEASURES[measure.value]}, in steps of ${duration(stepMs)}`;
  const layers = [grid, axis, hints, series.reverse()].map((layer) => svg("g", {}, ...layer));
  return html(
    "figure",
    {},
    html("figcaption", { class: "legend" }, html("h3", {}, title), ...RANKS.map(swatch)),
    svg(
      "svg",
      { class: "plot", role: "img", "aria-label": `${title}. The table below has its figures.` },
      ...layers,
    ),
  );
}

/** @param {Spread} whole */
function byPhase({ timings_ms: timings }) {
  const names = [...Object.keys(PHASES), "overhead", "total"];
  const { low, high, place } = scale(names.flatMap((name) => Object.values(timings[name])));
  const range = (/** @type {Percentiles} */ times) => {
    const places = RANKS.map((rank) => percent(place(times[rank])));
    const dots = RANKS.map((rank, order) =>
      svg("circle", { class: rank, cx: places[order], cy: 6, r: RADII[order] }),
    );
    return svg(
      "svg",
      { class: "range", "aria-hidden": "true" },
      svg("line", { class: "grid", x1: 0, x2: "100%", y1: 6, y2: 6 }),
      svg("line", { class: "span", x1: places[0], x2: places[2], y1: 6, y2: 6 }),
      ...dots.reverse(),
    );
  };
  return table(
    "phases",
    [
      ["By phase"],
      ...rankColumns(),
      [
        html(
          "span",
          { class: "ends" },
          ...[low, high].map((end) => html("span", {}, duration(end))),
        ),
      ],
    ],
    names.map((name) => [name, MEASURES[name], ...durations(timings[name]), range(timings[name])]),
  );
}

/** @returns {[string, string][]} */
const rankColumns = () => RANKS.map((rank) => [rank, "number"]);

/** @param {Step[]} steps */
const stepTable = (steps) =>
  table(
    "",
    [["From"], ["Tasks", "number"], ...rankColumns()],
    steps
      .toReversed()
      .map(({ start, tasks, timings_ms }) => [
        start,
        moment(start),
        String(tasks),
        ...durations(timings_ms[measure.value]),
      ]),
  );
