// The daemon's API. The key is in sessionStorage and never in a cookie, so no other page can have
// the browser send it.

/**
 * @typedef {object} Task The fields that are shown; /v1/openapi.json has them all.
 * @property {string} task
 * @property {"queued" | "running" | "finished"} state
 * @property {string | null} outcome
 * @property {number | null} exit_code
 * @property {{message: string} | null} error
 * @property {string[]} argv
 * @property {string} created_at
 * @property {string} template
 * @property {string} profile
 * @property {boolean} emulated
 * @property {number} stdout_bytes
 * @property {number} stderr_bytes
 * @property {unknown[]} denials
 * @property {{verdict: string, findings: {title: string}[], unlisted: number}} [vet]
 * @property {string | null} finished_at
 * @property {number | null} vcpus
 * @property {number | null} memory_mib
 * @property {Record<string, number>} timings_ms
 */
/** @typedef {{query?: Record<string, string | number>, signal?: AbortSignal, patience?: number, key?: string, method?: string}} Options */

const KEY = "hotcell-key";
const FAREWELL = "hotcell-farewell";
const PATIENCE_MS = 30_000;
const RATE_LIMIT_RETRIES = 10;

/** How long a new tab waits for an open one to give it the key. */
const TAB_PATIENCE_MS = 500;

let clockSkew = 0;

// Only pages of this origin can hear it, and the daemon serves no guest's page there.
const tabs = new BroadcastChannel("hotcell");
tabs.addEventListener("message", ({ data }) => {
  const key = sessionStorage.getItem(KEY);
  if (key === null) return;
  if (data.asks) tabs.postMessage({ key });
  if (data.givenUp === key) leave(data.reason);
});

/** Gets the key from another tab of the dashboard, if one is signed in. @returns {Promise<void>} */
export function borrowKey() {
  return new Promise((resolve) => {
    const take = (/** @type {MessageEvent} */ { data }) => {
      if (!data.key) return;
      sessionStorage.setItem(KEY, data.key);
      resolve();
    };
    tabs.addEventListener("message", take, { signal: AbortSignal.timeout(TAB_PATIENCE_MS) });
    tabs.postMessage({ asks: true });
    setTimeout(resolve, TAB_PATIENCE_MS);
  });
}

/** The daemon's refusal. */
export class Problem extends Error {
  /** @param {number} status @param {string} detail */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const isSignedIn = () => sessionStorage.getItem(KEY) !== null;

/** The daemon's time, which the browser's may be far from. */
export const now = () => Date.now() + clockSkew;

/** Keeps the key if the daemon takes it. @param {string} key */
export async function signIn(key) {
  // A header cannot hold anything else.
  if (!/^[!-~]{1,200}$/.test(key)) throw new Problem(401, "this is no key");
  await request("health", { key });
  sessionStorage.setItem(KEY, key);
}

/** Also in the other tabs that have this key. @param {string} reason */
export function signOut(reason) {
  tabs.postMessage({ givenUp: sessionStorage.getItem(KEY), reason });
  leave(reason);
}

/** It reloads, so that nothing of the tenant stays in the page. @param {string} reason */
function leave(reason) {
  sessionStorage.removeItem(KEY);
  sessionStorage.setItem(FAREWELL, reason);
  location.reload();
}

/** Why the last key was given up, once; null if none was. */
export function takeFarewell() {
  const reason = sessionStorage.getItem(FAREWELL);
  sessionStorage.removeItem(FAREWELL);
  return reason;
}

/** @param {string} route Below /v1/. @param {Options} options */
export async function request(route, options = {}) {
  const { query = {}, signal, patience = PATIENCE_MS, key, method = "GET" } = options;
  const url = new URL(`../v1/${route}`, location.href);
  for (const [name, value] of Object.entries(query)) {
    if (value !== "") url.searchParams.set(name, String(value));
  }
  /** @type {RequestInit} */
  const init = {
    method,
    headers: { Authorization: `Bearer ${key ?? sessionStorage.getItem(KEY)}` },
    credentials: "omit",
    cache: "no-store",
    redirect: "error",
    signal: AbortSignal.any([AbortSignal.timeout(patience), ...(signal ? [signal] : [])]),
  };
  let response = await fetch(url, init);
  // A refresh takes several requests, and would never get through a low quota at once.
  let retries = method === "GET" ? RATE_LIMIT_RETRIES : 0;
  while (response.status === 429 && retries-- > 0) {
    await new Promise((resolve) => setTimeout(resolve, 1000 + 1000 * Math.random()));
    response = await fetch(url, init);
  }
  // The header has whole seconds, so a small difference means nothing.
  const skew = Date.parse(response.headers.get("date") ?? "") - Date.now();
  clockSkew = Math.abs(skew) > 3000 ? skew : 0;
  if (response.ok) return response;
  if (response.status === 401 && key === undefined && isSignedIn()) {
    signOut("Your key is no longer valid: it may have been revoked. Sign in with another.");
  }
  const problem = await response.json().catch(() => null);
  throw new Problem(response.status, problem?.detail ?? `the answer was HTTP ${response.status}`);
}

/** @param {string} route @param {Options} [options] @returns {Promise<any>} */
export const get = async (route, options) => (await request(route, options)).json();

/**
 * Up to `limit` items of a list, from as many of the daemon's pages as that takes.
 * @param {string} route Its last part names the items.
 * @param {Record<string, string>} query @param {number} limit @param {AbortSignal} signal
 * @returns {Promise<{items: any[], cursor: string | null}>}
 */
export async function find(route, query, limit, signal) {
  const items = [];
  let cursor = query.cursor ?? "";
  do {
    const page = await get(route, {
      query: { ...query, cursor, limit: limit - items.length },
      signal,
    });
    items.push(...page[route.slice(route.lastIndexOf("/") + 1)]);
    cursor = page.next_cursor;
  } while (cursor !== null && items.length < limit);
  return { items, cursor };
}

/** For people. @param {unknown} error */
export function explain(error) {
  if (error instanceof Problem) return `The daemon says: ${error.message}.`;
  if (error instanceof Error && error.name === "TimeoutError") return "The daemon does not answer.";
  return "The daemon cannot be reached.";
}
