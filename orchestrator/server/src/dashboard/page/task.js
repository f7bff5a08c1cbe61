// One task: its output while it is live, and then its report.

import { action } from "./actions.js";
import { get } from "./api.js";
import { card, empty, facts, html, update } from "./dom.js";
import {
  PHASES,
  commandLine,
  duration,
  labelList,
  moment,
  shownLines,
  templateName,
} from "./format.js";
import { Pane } from "./output.js";
import { body, factsCard, heading, notice, showReport, watch } from "./report.js";
import { elapsed, verdict } from "./tasks.js";

/** @typedef {import("./api.js").Task} Task */

/** A finished task is asked for only to learn of its deletion. */
const FINISHED_INTERVAL_MS = 5000;

/** @param {string} id */
export function watchTask(id) {
  const pane = new Pane("Output");
  const output = card("Output", pane.element);
  let hasReport = false;
  const poll = watch("task", 1000, async (signal) => {
    /** @type {Task} */
    const task = await get(`tasks/${id}`, { signal });
    update(factsCard, ...describe(task));
    if (task.state === "queued") {
      const why = empty("It waits for room on the host, or in its tenant's quota.");
      update(body, html("div", { class: "card" }, why));
    } else if (task.state === "running") {
      if (!output.isConnected) body.replaceChildren(output);
      await pane.catchUp(`tasks/${id}`, task, signal);
    } else if (!hasReport) {
      await showReport("tasks", id, signal);
      [hasReport, poll.interval] = [true, FINISHED_INTERVAL_MS];
    }
  });
  return poll;
}

/** @param {Task & {labels?: Record<string, string>}} task */
function describe(task) {
  const isFinished = task.state === "finished";
  // A phase that it never reached has no time.
  const phases = Object.entries(PHASES)
    .filter(([phase]) => isFinished && task.timings_ms[phase] > 0)
    .map(([phase, title]) => [title, duration(task.timings_ms[phase])]);
  const question = "Cancelling kills the command. The task still returns its diff.";
  const cancel = !isFinished && action("Cancel the task", `tasks/${task.task}/cancel`, question);
  return [
    heading(task.task, verdict(task), [cancel]),
    html("pre", { tabindex: 0 }, shownLines(commandLine(task.argv))),
    facts([
      ["Accepted", moment(task.created_at)],
      ["Template", templateName(task.template)],
      ["Profile", task.profile],
      [isFinished ? "Took" : "For", elapsed(task)],
      .../** @type {[string, string][]} */ (phases),
      ["Labels", labelList(task.labels ?? {})],
    ]),
    notice(task.error?.message),
  ];
}
