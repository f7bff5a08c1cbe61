// Signing in, and which view the address names.

import { handleActions } from "./actions.js";
import { changed, parameters, path } from "./address.js";
import { Problem, borrowKey, explain, isSignedIn, signIn, signOut, takeFarewell } from "./api.js";
import { byId, update } from "./dom.js";
import { shown } from "./format.js";
import { caller, host } from "./host.js";
import { latency } from "./latency.js";
import { watchSandbox } from "./sandbox.js";
import { sandboxes } from "./sandboxes.js";
import { services, watchService } from "./service.js";
import { watchTask } from "./task.js";
import { live, past, verdicts } from "./tasks.js";
import { builds, templates } from "./templates.js";
import { usage } from "./usage.js";

/** @typedef {import("./poll.js").Poll} Poll */

const TYPING_PAUSE_MS = 250;

/** What each list's view draws. The last poll is the one that its parameters concern. @type {Record<string, Poll[]>} */
const LISTS = {
  overview: [host, live, latency, past],
  sandboxes: [sandboxes],
  services: [services],
  templates: [templates, builds],
  verdicts: [verdicts],
  usage: [usage],
};
/** @type {Record<string, (id: string, part?: string) => Poll>} */
const DETAILS = {
  tasks: watchTask,
  sandboxes: (id, part) => watchSandbox(id, part === "report"),
  services: watchService,
};

/** @type {Poll[]} */
let polls = [];
/** The path that is shown. @type {string | null} */
let shownPath = null;
/** Where the reader was in each list, on leaving it. @type {Map<string, {address: string, focus: any, scroll: number}>} */
const places = new Map();
let [lastList, typing] = ["", 0];

const shownMain = () =>
  /** @type {HTMLElement | null} */ (document.querySelector("main:not([hidden])"));

function route() {
  const [kind = "overview", id, part] = path();
  if (isSignedIn() && shownPath === path().join("/")) return showParameters();
  const left = shownMain()?.id ?? "";
  const place = places.get(left);
  if (place) Object.assign(place, { focus: document.activeElement, scroll: scrollY });
  lastList = Object.hasOwn(LISTS, left) ? left : lastList;

  const isDetail = Object.hasOwn(DETAILS, kind) && /^[\w-]+$/.test(id ?? "");
  const list = Object.hasOwn(LISTS, kind) ? kind : "overview";
  const view = !isSignedIn() ? "sign-in" : isDetail ? "detail" : list;
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== view;
  for (const part of ["sign-out", "views"]) byId(part).hidden = view === "sign-in";
  for (const tab of byId("views").children)
    tab.ariaCurrent = tab.hash === `#/${list === "overview" ? "" : list}` ? "page" : null;
  document.title = view === "detail" ? `${id} · Hotcell` : "Hotcell";
  update(byId("refused"));

  for (const poll of polls) poll.stop();
  if (view === "sign-in") return byId("key").focus();
  shownPath = path().join("/");
  polls = [caller, ...(isDetail ? [DETAILS[kind](id, part)] : LISTS[list])];
  for (const poll of polls.slice(0, -1)) poll.start();
  showParameters();
  if (isDetail) showWayBack(kind === "tasks" && lastList === "verdicts" ? lastList : list);
  const isReturn = !isDetail && left === "detail";
  (isDetail ? byId("back") : isReturn && places.get(list)?.focus)?.focus?.({ preventScroll: true });
  scrollTo(0, isReturn ? (places.get(list)?.scroll ?? 0) : 0);
}

/** @param {string} list */
function showWayBack(list) {
  byId("back").href = places.get(list)?.address ?? `#/${list === "overview" ? "" : list}`;
  update(byId("back"), `← All ${list === "overview" ? "tasks" : list}`);
}

/** Puts the address's parameters into the view's fields, and draws what they select. */
function showParameters() {
  const main = /** @type {HTMLElement} */ (shownMain());
  for (const field of main.querySelectorAll("input[name], select[name]")) {
    const input = /** @type {HTMLInputElement} */ (field);
    const value = parameters().get(input.name) ?? "";
    if (input.value !== value) input.value = value;
  }
  if (main.id !== "detail")
    places.set(main.id, {
      focus: null,
      scroll: 0,
      ...places.get(main.id),
      address: location.hash || "#/",
    });
  polls.at(-1)?.start();
}

/** Typing replaces the address, so that Back does not step through each letter. @param {Event} event */
function noteInput({ target }) {
  const field = /** @type {HTMLInputElement} */ (target);
  if (!field.name) return;
  const apply = () => {
    if (!field.checkVisibility()) return;
    const fields = field.closest("main")?.querySelectorAll("input[name], select[name]") ?? [];
    const values = [...fields].map((/** @type {any} */ { name, value }) => [name, value]);
    history.replaceState(null, "", changed({ ...Object.fromEntries(values), pages: "" }));
    showParameters();
  };
  clearTimeout(typing);
  typing = setTimeout(apply, field instanceof HTMLSelectElement ? 0 : TYPING_PAUSE_MS);
}

/** @param {KeyboardEvent} event */
function focusSearch(event) {
  const isPlain = !event.ctrlKey && !event.metaKey && !(event.target instanceof HTMLInputElement);
  const search = shownMain()?.querySelector("input[type=search]");
  if (event.key !== "/" || !isPlain || !(search instanceof HTMLElement)) return;
  event.preventDefault();
  search.focus();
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
addEventListener("input", noteInput);
addEventListener("keydown", focusSearch);
// A page that the browser has kept for its Back button may have lost its key meanwhile.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
handleActions(() => polls.at(-1)?.start());

const farewell = takeFarewell();
update(byId("refusal"), farewell);
if (!isSignedIn() && farewell === null) await borrowKey();
addEventListener("hashchange", route);
route();
