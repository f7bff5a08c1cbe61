// The buttons that cancel, pause, resume and stop. The style sheet hides them from a key that can
// only read.

import { explain, request } from "./api.js";
import { byId, html, update } from "./dom.js";
import { shown } from "./format.js";

const PATIENCE_MS = 600_000;

/** The routes of the actions that are under way. */
const pending = new Set();

/**
 * @param {string} title @param {string} route A POST to it does the action.
 * @param {string} [question] It is asked first, if the action cannot be undone.
 */
export const action = (title, route, question = "") =>
  html(
    "button",
    {
      type: "button",
      class: "action",
      "data-route": route,
      "data-question": question,
      "aria-disabled": String(pending.has(route)),
    },
    title,
  );

/** @param {string} question @param {string} title @returns {Promise<boolean>} */
function agrees(question, title) {
  const dialog = byId("confirm");
  update(byId("question"), question);
  update(byId("agree"), title);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true }),
  );
}

/** @param {() => void} refresh It is called after each action. */
export function handleActions(refresh) {
  addEventListener("click", async ({ target }) => {
    if (!(target instanceof HTMLElement && target.matches(".action"))) return;
    const [{ route = "", question }, title] = [{ ...target.dataset }, target.textContent ?? ""];
    if (pending.has(route) || (question && !(await agrees(question, title)))) return;
    update(byId("refused"));
    pending.add(route);
    target.ariaDisabled = "true";
    try {
      await request(route, { method: "POST", patience: PATIENCE_MS });
    } catch (error) {
      update(byId("refused"), `${title} has failed. ${shown(explain(error))}`);
    }
    pending.delete(route);
    refresh();
  });
}
