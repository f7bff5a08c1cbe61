// The lists of tasks: live ones, past ones, and verdicts.

import { parameters } from "./address.js";
import { find, now } from "./api.js";
import { byId, code, empty, html, link, state, table, tag, update } from "./dom.js";
import { count, duration, listedCommand, moment, outcome, shown, templateName } from "./format.js";
import { pagedList, searchText } from "./pager.js";
import { Poll } from "./poll.js";

/** @typedef {import("./api.js").Task} Task */

const MAX_LIVE = 100;

export const live = new Poll([byId("live")], 1500, async (signal) => {
  // Asked for apart, as a long queue is newer than all that runs.
  const running = await find("tasks", { finished: "false", state: "running" }, MAX_LIVE, signal);
  const queued = await find("tasks", { finished: "false", state: "queued" }, MAX_LIVE, signal);
  const tasks = [...running.items, ...queued.items];
  update(
    byId("live"),
    tasks.length > 0 ? list(tasks, "Accepted", "For") : empty("No task is running or queued."),
    (running.cursor ?? queued.cursor) &&
      empty(`Only the newest ${MAX_LIVE} of each kind are shown.`),
  );
});

export const past = pagedList(
  "past",
  "tasks",
  () => ({ by_end: "true", search: searchText(), succeeded: parameters().get("succeeded") ?? "" }),
  (tasks) => list(tasks, "Ended", "Took"),
  (isFiltered) =>
    isFiltered
      ? empty("No past task matches.")
      : empty("No task has finished yet. Start one with ", code("hotcell run -- COMMAND"), "."),
);

export const verdicts = pagedList(
  "verdict-list",
  "tasks",
  () => ({ by_end: "true", vetted: "true", search: searchText() }),
  (tasks) =>
    table(
      "rows",
      [
        ["Command", "main"],
        ["Verdict", "status"],
        ["First finding", "wide"],
        ["Ended", "number dim"],
      ],
      tasks.map((/** @type {Task} */ task) => [
        task.task,
        commandLink(`#/tasks/${task.task}`, task.argv),
        verdict(task),
        shown(task.vet?.findings[0]?.title ?? ""),
        time(task.finished_at ?? task.created_at),
      ]),
    ),
  (isFiltered) =>
    isFiltered
      ? empty("No verdict matches.")
      : empty("No change has been judged yet. ", code("hotcell vet"), " judges one."),
);

/** Its state or outcome, and what qualifies that. @param {Task} task */
export function verdict(task) {
  const { text, tone } = outcome(task);
  const { vet, denials } = task;
  return [
    state(text, tone),
    vet && tag(`vet: ${vet.verdict.replace("_", " ")}`, vet.verdict === "pass" ? "good" : "bad"),
    denials.length > 0 && tag(count(denials.length, "denial"), "bad"),
    task.emulated && tag("emulated", "dim"),
  ];
}

/** How long it took, or has taken so far. @param {Pick<Task, "created_at" | "finished_at">} work */
export function elapsed({ created_at, finished_at }) {
  if (finished_at) return duration(Date.parse(finished_at) - Date.parse(created_at));
  return duration(1000 * Math.max(Math.round((now() - Date.parse(created_at)) / 1000), 1));
}

/** @param {string} when */
export const time = (when) => html("time", { datetime: when, title: when }, moment(when));

/** @param {string} href @param {string[]} argv */
export const commandLink = (href, argv) => link(href, code(listedCommand(argv)));

/** @param {Task[]} tasks @param {string} whenTitle @param {string} timeTitle */
function list(tasks, whenTitle, timeTitle) {
  return table(
    "rows",
    [
      ["Command", "main"],
      ["Status", "status"],
      ["Task", "wide dim"],
      ["Template", "wide dim"],
      [whenTitle, "number dim"],
      [timeTitle, "number"],
    ],
    tasks.map((task) => [
      task.task,
      commandLink(`#/tasks/${task.task}`, task.argv),
      verdict(task),
      code(task.task),
      `${templateName(task.template).slice(0, 24)} · ${task.profile}`,
      time(task.finished_at ?? task.created_at),
      elapsed(task),
    ]),
  );
}
