// The pools, the queue and the quotas.

import { Problem, get, request } from "./api.js";
import { byId, empty, html, svg, table, update } from "./dom.js";
import { count, shown, shownLines, size } from "./format.js";
import { Poll } from "./poll.js";

/** @typedef {{ready: number, target: number}} Pool */
/** @typedef {{name: string, vcpus: number, memory_mib: number, pool: Pool, min_pool: number, max_pool: number, error: string | null}} Template */
/** @typedef {Record<"sandboxes" | "queued" | "memory_bytes" | "stored_bytes", number>} Amounts */
/** @typedef {{name: string, usage: Amounts, quota: Amounts}} Tenant */

const MAX_TENANTS = 1000;
const BUSIEST_TENANTS = 20;

export const host = new Poll(["tiles", "pools"].map(byId), 2000, async (signal) => {
  const status = await get("status", { signal });
  const unready = await whyUnready(signal);
  const own = await get(`tenants/${encodeURIComponent(status.tenant)}`, { signal });
  // Only the operator is told of others.
  const isOperator = status.tenant === "default" && status.scope === "admin";
  const all = isOperator ? await get("tenants", { query: { limit: MAX_TENANTS }, signal }) : null;

  update(
    byId("caller"),
    `${shown(status.tenant)} · ${status.scope}`,
    html("span", { class: "version" }, ` · v${status.version}`),
  );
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
  update(byId("tiles"), ...tiles(status.pool, own));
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

/** @param {Pool} pool @param {Tenant} tenant */
function tiles(pool, { usage, quota }) {
  /** @type {(title: string, part: number, whole: number, format?: (value: number) => string) => Element} */
  const tile = (title, part, whole, format = String) =>
    html(
      "div",
      { class: "card" },
      html("dt", {}, title),
      html(
        "dd",
        {},
        html("strong", {}, format(part)),
        html("span", { class: "dim" }, ` of ${format(whole)}`),
        meter(part, whole),
      ),
    );
  return [
    tile("Warm guests", pool.ready, pool.target),
    tile("Guests in use", usage.sandboxes, quota.sandboxes),
    tile("Queued", usage.queued, quota.queued),
    tile("Stored", usage.stored_bytes, quota.stored_bytes, size),
  ];
}

/** @param {Template[]} templates */
function pools(templates) {
  if (templates.length === 0)
    return empty("There is no template. ", html("code", {}, "hotcell setup"), " makes one.");
  return table(
    "",
    [["Template"], ["Each guest"], ["Target", "wide"], ["Warm", "number"]],
    templates.map(({ name, vcpus, memory_mib, pool, min_pool, max_pool, error }) => [
      name,
      [shown(name), error && html("span", { class: "tag bad" }, "broken")],
      `${count(vcpus, "vCPU")}, ${size(memory_mib * 2 ** 20)}`,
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
