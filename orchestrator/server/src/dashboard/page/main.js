// Signing in, and which view the address names.

import { Problem, explain, isSignedIn, signIn, signOut, takeFarewell } from "./api.js";
import { byId, update } from "./dom.js";
import { shown } from "./format.js";
import { host } from "./host.js";
import { latency } from "./latency.js";
import { live, past } from "./lists.js";
import { watchTask } from "./task.js";

/** @type {import("./poll.js").Poll[]} */
let polls = [];
/** Where the reader was in the overview, on leaving it for a task. */
let left = { focus: document.activeElement, scroll: 0 };

function route() {
  const task = location.hash.match(/^#\/tasks\/(\w+)$/)?.[1];
  const view = !isSignedIn() ? "sign-in" : task ? "task" : "overview";
  if (!byId("overview").hidden) left = { focus: document.activeElement, scroll: scrollY };
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== view;
  byId("sign-out").hidden = view === "sign-in";
  document.title = view === "task" ? `${task} · Hotcell` : "Hotcell";

  for (const poll of polls) poll.stop();
  if (view === "sign-in") return byId("key").focus();
  polls = task ? [host, watchTask(task)] : [host, live, latency, past];
  for (const poll of polls) poll.start();
  (task ? byId("back") : left.focus)?.focus({ preventScroll: true });
  scrollTo(0, task ? 0 : left.scroll);
}

/** @param {SubmitEvent} event */
async function submitKey(event) {
  event.preventDefault();
  update(byId("refusal"));
  try {
    await signIn(byId("key").value.trim());
  } catch (error) {
    const isWrong = error instanceof Problem && error.status === 401;
    update(
      byId("refusal"),
      isWrong ? "This key is wrong, or has been revoked." : shown(explain(error)),
    );
    return byId("key").select();
  }
  byId("key").value = "";
  route();
}

history.scrollRestoration = "manual";
byId("sign-in").addEventListener("submit", submitKey);
byId("sign-out").addEventListener("click", () => signOut(""));
addEventListener("hashchange", route);
// A page that the browser has kept for its Back button may have lost its key meanwhile.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
update(byId("refusal"), takeFarewell());
route();
