// The live tasks, and the past ones with their search.

import { findTasks, now } from "./api.js";
import { byId, empty, html, table, update } from "./dom.js";
import { commandLine, count, duration, moment, outcome, shown } from "./format.js";
import { Poll } from "./poll.js";

/** @typedef {import("./api.js").Task} Task */

const MAX_LIVE = 100;
const PAGE = 20;
const MAX_COMMAND_CHARACTERS = 300;
const TYPING_PAUSE_MS = 250;

const [search, succeeded, newer, older] = ["search", "succeeded", "newer", "older"].map(byId);

/** Where each page up to the one that is shown starts. */
let cursors = [""];
/** @type {string | null} */
let nextCursor = null;
let typing = 0;

export const live = new Poll([byId("live")], 1500, async (signal) => {
  // Asked for apart, as a long queue is newer than all that runs.
  const running = await findTasks({ finished: "false", state: "running" }, MAX_LIVE, signal);
  const queued = await findTasks({ finished: "false", state: "queued" }, MAX_LIVE, signal);
  const tasks = [...running.tasks, ...queued.tasks];
  update(
    byId("live"),
    tasks.length > 0 ? list(tasks, "For") : empty("No task is running or queued."),
    (running.cursor ?? queued.cursor) &&
      empty(`Only the newest ${MAX_LIVE} of each kind are shown.`),
  );
});

export const past = new Poll([byId("past")], 2000, async (signal) => {
  const query = { finished: "true", search: search.value.trim(), succeeded: succeeded.value };
  const { tasks, cursor } = await findTasks(
    { ...query, cursor: cursors.at(-1) ?? "" },
    PAGE,
    signal,
  );
  nextCursor = cursor;
  update(
    byId("past"),
    tasks.length > 0 ? list(tasks, "Took") : nothingFound(Boolean(query.search || query.succeeded)),
  );
  update(byId("page"), `Page ${cursors.length}`);
  byId("pages").hidden = cursors.length === 1 && cursor === null;
  // A button that is really disabled loses the focus.
  newer.ariaDisabled = String(cursors.length === 1);
  older.ariaDisabled = String(cursor === null);
});

/** @param {boolean} isSearch */
function nothingFound(isSearch) {
  if (cursors.length > 1) return empty("There is nothing older.");
  if (isSearch) return empty("No past task matches.");
  return empty(
    "No task has finished yet. Start one with ",
    html("code", {}, "hotcell run -- COMMAND"),
    ".",
  );
}

/** @param {string[]} wanted */
function turnTo(wanted) {
  [cursors, nextCursor] = [wanted, null];
  if (!byId("overview").hidden) past.start();
}

search.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => turnTo([""]), TYPING_PAUSE_MS);
});
succeeded.addEventListener("change", () => turnTo([""]));
newer.addEventListener("click", () => cursors.length > 1 && turnTo(cursors.slice(0, -1)));
older.addEventListener("click", () => nextCursor !== null && turnTo([...cursors, nextCursor]));
addEventListener("keydown", (event) => {
  const isPlain = !event.ctrlKey && !event.metaKey && !(event.target instanceof HTMLInputElement);
  if (event.key === "/" && isPlain && !byId("overview").hidden) {
    event.preventDefault();
    search.focus();
  }
});

/** Its state or outcome, and what qualifies that. @param {Task} task */
export function verdict(task) {
  const { text, tone } = outcome(task);
  return [
    html("span", { class: `state ${tone}` }, text),
    task.vet &&
      html(
        "span",
        { class: task.vet.verdict === "pass" ? "tag" : "tag bad" },
        `vet: ${task.vet.verdict.replace("_", " ")}`,
      ),
    task.denials.length > 0 &&
      html("span", { class: "tag bad" }, count(task.denials.length, "denial")),
    task.emulated && html("span", { class: "tag dim" }, "emulated"),
  ];
}

/** How long it took, or has taken so far. @param {Task} task */
export function elapsed({ state, timings_ms, created_at }) {
  if (state === "finished") return duration(timings_ms.total);
  return duration(1000 * Math.max(Math.round((now() - Date.parse(created_at)) / 1000), 1));
}

/** @param {Task[]} tasks @param {string} timeTitle */
function list(tasks, timeTitle) {
  return table(
    "tasks",
    [
      ["Command", "command"],
      ["Status", "outcome"],
      ["Task", "wide dim"],
      ["Template", "wide dim"],
      ["Accepted", "number dim"],
      [timeTitle, "number"],
    ],
    tasks.map((task) => {
      const whole = commandLine(task.argv);
      const command =
        shown(whole.slice(0, MAX_COMMAND_CHARACTERS)) +
        (whole.length > MAX_COMMAND_CHARACTERS ? "…" : "");
      return [
        task.task,
        html("a", { href: `#/tasks/${task.task}`, title: command }, html("code", {}, command)),
        verdict(task),
        html("code", {}, task.task),
        `${shown(task.template).slice(0, 24)} · ${task.profile}`,
        html(
          "time",
          { datetime: task.created_at, title: task.created_at },
          moment(task.created_at),
        ),
        elapsed(task),
      ];
    }),
  );
}
