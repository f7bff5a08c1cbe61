// One task: the end of its output while it is live, and then its report.

import { Problem, explain, get, request } from "./api.js";
import { byId, empty, html, update } from "./dom.js";
import { PHASES, commandLine, duration, moment, shown, shownLines, size } from "./format.js";
import { elapsed, verdict } from "./lists.js";
import { Poll } from "./poll.js";

/** @typedef {import("./api.js").Task} Task */

const TAIL_BYTES = 16_384;
const REPORT_PATIENCE_MS = 300_000;
/** After these, to ask for the report again would change nothing. */
const FINAL_STATUSES = [404, 409, 422, 500];

const [facts, body, save] = ["task-facts", "task-body", "save"].map(byId);

/** @param {string} id */
export function watchTask(id) {
  update(facts);
  update(body);
  URL.revokeObjectURL(save.href);
  save.hidden = true;
  const poll = new Poll([facts], 1000, async (signal) => {
    /** @type {Task | undefined} */
    let task;
    try {
      task = /** @type {Task} */ (await get(`tasks/${id}`, { signal }));
      update(facts, ...describe(task));
      if (task.state !== "finished") return update(body, ...(await output(task, signal)));
      update(body, empty("Making the report…"));
      const report = await request(`tasks/${id}/report`, { signal, patience: REPORT_PATIENCE_MS });
      showReport(id, await report.blob());
    } catch (error) {
      const final = task?.state === "finished" ? FINAL_STATUSES : [404];
      if (!(error instanceof Problem && final.includes(error.status))) throw error;
      if (!task)
        update(
          facts,
          html("h1", {}, "There is no such task"),
          empty("It may have been deleted, or belong to another tenant."),
        );
      update(
        body,
        task &&
          html("div", { class: "card" }, empty(`There is no report. ${shown(explain(error))}`)),
      );
    }
    poll.stop();
  });
  return poll;
}

/** @param {Task} task */
function describe(task) {
  const isFinished = task.state === "finished";
  // A phase that it never reached has no time.
  const phases = Object.entries(PHASES)
    .filter(([phase]) => isFinished && task.timings_ms[phase] > 0)
    .map(([phase, title]) => [title, duration(task.timings_ms[phase])]);
  const rows = [
    ["Accepted", moment(task.created_at)],
    ["Template", shown(task.template)],
    ["Profile", task.profile],
    [isFinished ? "Took" : "For", elapsed(task)],
    ...phases,
  ];
  return [
    html(
      "div",
      { class: "heading" },
      html("h1", {}, html("code", {}, task.task)),
      html("span", {}, ...verdict(task)),
    ),
    html("pre", {}, shownLines(commandLine(task.argv))),
    html(
      "dl",
      {},
      ...rows.map(([title, value]) =>
        html("div", {}, html("dt", {}, title), html("dd", {}, value)),
      ),
    ),
    task.error && html("p", { class: "notice grave" }, shownLines(task.error.message)),
  ];
}

/** The frame has no origin, and may do nothing. @param {string} id @param {Blob} report */
function showReport(id, report) {
  const src = URL.createObjectURL(report);
  body.replaceChildren(html("iframe", { sandbox: "", title: "The task's report", src }));
  Object.assign(save, { href: src, download: `${id}.html`, hidden: false });
}

/** @param {Task} task @param {AbortSignal} signal */
async function output(task, signal) {
  if (task.state === "queued")
    return [
      html(
        "div",
        { class: "card" },
        empty("It waits for room on the host, or in its tenant's quota."),
      ),
    ];
  const lengths = { stdout: task.stdout_bytes, stderr: task.stderr_bytes };
  const tails = await readTails(task.task, lengths, signal);
  return Object.entries(lengths).map(([stream, length]) =>
    html(
      "section",
      { class: "card" },
      html(
        "h2",
        {},
        length > TAIL_BYTES ? `The end of ${stream}, which has ${size(length)}` : stream,
      ),
      tails[stream]
        ? html("div", { class: "tail" }, html("pre", {}, shownLines(tails[stream])))
        : empty("Nothing so far."),
    ),
  );
}

/**
 * The last bytes before these lengths. It leaves the stream once it has them: a follower that
 * stayed would get all the output, and hold the command to the browser's pace.
 * @param {string} id @param {Record<string, number>} lengths @param {AbortSignal} signal
 */
async function readTails(id, lengths, signal) {
  const streams = Object.keys(lengths);
  const tails = Object.fromEntries(streams.map((stream) => [stream, ""]));
  const awaited = new Set(streams.filter((stream) => lengths[stream] > 0));
  if (awaited.size === 0) return tails;
  const query = Object.fromEntries(
    streams.map((stream) => [`${stream}_offset`, Math.max(lengths[stream] - TAIL_BYTES, 0)]),
  );
  for await (const { event, offset, data_base64 } of events(
    await request(`tasks/${id}/events`, { query, signal }),
  )) {
    if (!awaited.has(event)) continue;
    const bytes = atob(data_base64);
    tails[event] = (tails[event] + bytes).slice(-TAIL_BYTES);
    if (offset + bytes.length >= lengths[event]) awaited.delete(event);
    if (awaited.size === 0) break;
  }
  const decode = (/** @type {string} */ bytes) =>
    new TextDecoder().decode(Uint8Array.from(bytes, (byte) => byte.charCodeAt(0)));
  return Object.fromEntries(streams.map((stream) => [stream, decode(tails[stream])]));
}

/** @param {Response} response */
async function* events(response) {
  const reader = /** @type {ReadableStream} */ (response.body)
    .pipeThrough(new TextDecoderStream())
    .getReader();
  try {
    for (let rest = "", piece; !(piece = await reader.read()).done;) {
      const lines = (rest + piece.value).split("\n");
      rest = lines.pop() ?? "";
      yield* lines.map((line) => JSON.parse(line));
    }
  } finally {
    await reader.cancel();
  }
}
