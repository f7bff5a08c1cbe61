// The pools, the queue and the quotas.

import { Problem, find, get, request } from "./api.js";
import { byId, empty, html, svg, table, update } from "./dom.js";
import { count, guestSize, shown, shownLines, size } from "./format.js";
import { Poll } from "./poll.js";

/** @typedef {{ready: number, target: number}} Pool */
/** @typedef {{name: string, vcpus: number, memory_mib: number, pool: Pool, min_pool: number, max_pool: number, error: string | null}} Template */
/** @typedef {Record<"sandboxes" | "queued" | "vcpus" | "memory_bytes" | "stored_bytes", number>} Amounts */
/** @typedef {{name: string, usage: Amounts, quota: Amounts}} Tenant */

const MAX_TENANTS = 1000;
const BUSIEST_TENANTS = 20;

/** Who is signed in, and so whether the page offers actions. */
export const caller = new Poll([], 5000, async (signal) => {
  const { tenant, scope, version } = await get("status", { signal });
  update(
    byId("caller"),
    `${shown(tenant)} · ${scope}`,
    html("span", { class: "version" }, ` · v${version}`),
  );
  document.body.classList.toggle("may-act", scope !== "read");
});

export const host = new Poll(["tiles", "pools"].map(byId), 2000, async (signal) => {
  const status = await get("status", { signal });
  const unready = await whyUnready(signal);
  const own = await get(`tenants/${encodeURIComponent(status.tenant)}`, { signal });
  // Only the operator is told of others.
  const isOperator = status.tenant === "default" && status.scope === "admin";
  const all = isOperator ? await get("tenants", { query: { limit: MAX_TENANTS }, signal }) : null;

  const waiting = own.usage.queued > 0 && (await whyQueued(own, status.templates, signal));

  update(
    byId("notices"),
    unready && notice("grave", "New work is refused. ", unready),
    ...status.templates
      .filter((/** @type {Template} */ { error }) => error && !unready?.includes(error))
      .map(breakage),
    status.emulated &&
      notice(
        "",
        "This host is emulated. ",
        "Its times are far above those of real hardware, and it is no security boundary.",
      ),
  );
  update(byId("tiles"), ...tiles(status.pool, own, waiting || null));
  update(byId("pools"), pools(status.templates));
  update(
    byId("tenants"),
    all?.tenants.length > 1 && tenants(all.tenants, all.next_cursor !== null),
  );
});

/** @param {AbortSignal} signal */
async function whyUnready(signal) {
  try {
    await request("ready", { signal });
    return null;
  } catch (error) {
    if (error instanceof Problem && error.status === 503) return error.message;
    throw error;
  }
}

/**
 * The quota that the newest queued task does not fit in, or "host" if it fits them all.
 * @param {Tenant} tenant @param {Template[]} templates @param {AbortSignal} signal
 */
async function whyQueued({ usage, quota }, templates, signal) {
  const [task] = (await find("tasks", { finished: "false", state: "queued" }, 1, signal)).items;
  if (!task) return null;
  const usual = templates.find(({ name }) => name === task.template);
  const needs = {
    sandboxes: 1,
    vcpus: task.vcpus ?? usual?.vcpus ?? 1,
    memory_bytes: (task.memory_mib ?? usual?.memory_mib ?? 1) * 2 ** 20,
  };
  return Object.keys(needs).find((part) => usage[part] + needs[part] > quota[part]) ?? "host";
}

/** @param {string} kind @param {string} title @param {string} text */
const notice = (kind, title, text) =>
  html("p", { class: `notice ${kind}` }, html("strong", {}, title), shownLines(text));

/** @param {number} part @param {number} whole */
function meter(part, whole) {
  const width = `${100 * Math.min(part / Math.max(whole, 1), 1)}%`;
  return svg(
    "svg",
    { class: "meter", "aria-hidden": "true" },
    svg("rect", { width, height: "100%" }),
  );
}

/** @param {Pool} pool @param {Tenant} tenant @param {string | null} awaited What tasks wait for. */
function tiles(pool, { usage, quota }, awaited) {
  /** @type {(title: string, part: number, whole: number, format: (value: number) => string, why?: string | false) => Element} */
  const tile = (title, part, whole, format, why) =>
    html(
      "div",
      { class: why ? "card awaited" : "card" },
      html("dt", {}, title),
      html(
        "dd",
        {},
        html("strong", {}, format(part)),
        html("span", { class: "dim" }, ` of ${format(whole)}`),
        meter(part, whole),
        why && html("p", { class: "queued" }, why),
      ),
    );
  /** @type {(title: string, part: keyof Amounts, format?: (value: number) => string) => Element} */
  const ofQuota = (title, part, format = String) =>
    tile(title, usage[part], quota[part], format, awaited === part && "Tasks wait for this quota.");
  const isHostFull = awaited === "host" && "Tasks wait for room on the host.";
  return [
    tile("Warm guests", pool.ready, pool.target, String),
    ofQuota("Guests in use", "sandboxes"),
    tile("Queued", usage.queued, quota.queued, String, isHostFull),
    ofQuota("vCPUs", "vcpus"),
    ofQuota("Memory", "memory_bytes", size),
    ofQuota("Stored", "stored_bytes", size),
  ];
}

/** @param {Template[]} templates */
function pools(templates) {
  if (templates.length === 0)
    return empty("There is no template. ", html("code", {}, "hotcell setup"), " makes one.");
  return table(
    "",
    [["Template"], ["Each guest"], ["Target", "wide"], ["Warm", "number"]],
    templates
      .filter(({ name }) => !name.startsWith("blake3:"))
      .map(({ name, vcpus, memory_mib, pool, min_pool, max_pool, error }) => [
        name,
        [shown(name), error && html("span", { class: "tag bad" }, "broken")],
        guestSize({ vcpus, memory_mib }),
        min_pool === max_pool ? `always ${min_pool}` : `${min_pool} to ${max_pool}, by demand`,
        [`${pool.ready} of ${pool.target}`, meter(pool.ready, pool.target)],
      ]),
  );
}

/** @param {Template} template */
const breakage = ({ name, error }) =>
  notice("grave", `The template ${shown(name)} does not start. `, error ?? "");

/** @param {Tenant[]} all @param {boolean} hasMore */
function tenants(all, hasMore) {
  const load = (/** @type {Tenant} */ { usage }) => usage.sandboxes + usage.queued;
  const busiest = all.toSorted((one, other) => load(other) - load(one)).slice(0, BUSIEST_TENANTS);
  const usages = table(
    "",
    [
      ["Tenant"],
      ["Guests", "number"],
      ["Queued", "number"],
      ["Memory", "number wide"],
      ["Stored", "number"],
    ],
    busiest.map(({ name, usage, quota }) => [
      name,
      shown(name),
      `${usage.sandboxes} of ${quota.sandboxes}`,
      `${usage.queued} of ${quota.queued}`,
      `${size(usage.memory_bytes)} of ${size(quota.memory_bytes)}`,
      size(usage.stored_bytes),
    ]),
  );
  const among = `${hasMore ? "the newest " : ""}${count(all.length, "tenant")}`;
  const rest = all.length > busiest.length && empty(`These are the busiest of ${among}.`);
  return html("section", { class: "card" }, html("h2", {}, "Tenants"), usages, rest);
}
