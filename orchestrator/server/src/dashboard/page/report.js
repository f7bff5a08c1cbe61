// What the pages of a task, a sandbox and a service share, and the report in its frame.

import { Problem, explain, request } from "./api.js";
import { byId, empty, html, update } from "./dom.js";
import { shown, shownLines } from "./format.js";
import { Poll } from "./poll.js";

/** @typedef {import("./dom.js").Child} Child */

const REPORT_PATIENCE_MS = 300_000;
/** After these, to ask for the report again would change nothing. */
const FINAL_STATUSES = [404, 409, 422, 500];

export const [factsCard, body] = ["facts", "detail-body"].map(byId);
const [save, deleted] = ["save", "deleted"].map(byId);

/**
 * Empties the page, and returns a poll that draws it. What is deleted meanwhile stays, marked so.
 * @param {string} kind @param {number} interval @param {(signal: AbortSignal) => Promise<void>} draw
 */
export function watch(kind, interval, draw) {
  for (const part of [factsCard, body, deleted]) update(part);
  URL.revokeObjectURL(save.href);
  save.hidden = true;
  const poll = new Poll([factsCard, body], interval, async (signal) => {
    try {
      await draw(signal);
    } catch (error) {
      const isThere = !(error instanceof Problem && error.message.includes(`no ${kind} "`));
      if (isThere) throw error;
      poll.stop();
      if (factsCard.querySelector("dl"))
        return update(deleted, `This ${kind} has been deleted. What you see is out of date.`);
      update(body);
      update(
        factsCard,
        html("h1", {}, `There is no such ${kind}`),
        empty("It may have been deleted, or belong to another tenant."),
      );
    }
  });
  return poll;
}

/** @param {string} name @param {Child[]} status @param {Child[]} actions */
export const heading = (name, status, actions) =>
  html(
    "div",
    { class: "heading" },
    html("h1", {}, html("code", {}, name)),
    html("span", {}, ...status),
    html("span", { class: "actions" }, ...actions),
  );

/** @param {string | undefined | null} text @param {string} [kind] */
export const notice = (text, kind = "grave") =>
  text && html("p", { class: `notice ${kind}`, tabindex: 0 }, shownLines(text));

/**
 * Shows the report of a task or a sandbox. Its frame has no origin, and may do nothing.
 * @param {string} route @param {string} id @param {AbortSignal} signal
 */
export async function showReport(route, id, signal) {
  body.replaceChildren(html("div", { class: "card" }, empty("Making the report…")));
  try {
    const report = await request(`${route}/${id}/report`, { signal, patience: REPORT_PATIENCE_MS });
    const src = URL.createObjectURL(await report.blob());
    body.replaceChildren(html("iframe", { sandbox: "", title: "The report", tabindex: 0, src }));
    Object.assign(save, { href: src, download: `${id}.html`, hidden: false });
  } catch (error) {
    if (!(error instanceof Problem && FINAL_STATUSES.includes(error.status))) throw error;
    const why = empty(`There is no report. ${shown(explain(error))}`);
    body.replaceChildren(html("div", { class: "card" }, why));
  }
}
