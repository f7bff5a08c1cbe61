// What the tenant has used, or for the operator all tenants.

import { parameters } from "./address.js";
import { get, now } from "./api.js";
import { byId, empty, table, update } from "./dom.js";
import { duration, labelList, shown, size } from "./format.js";
import { Poll } from "./poll.js";

const HOUR_MS = 3_600_000;
const SHOWN_ROWS = 500;

/** Where the rows of each period start, as the API takes it. @type {Record<string, () => string>} */
const STARTS = {
  hour: () => `${ago(23).slice(0, 13)}:00:00Z`,
  day: () => ago(29 * 24).slice(0, 10),
  month: () => ago(335 * 24).slice(0, 7),
};

const ago = (/** @type {number} */ hours) => new Date(now() - hours * HOUR_MS).toISOString();

export const usage = new Poll([byId("usage-rows")], 10_000, async (signal) => {
  const wanted = parameters().get("period") ?? "";
  const period = Object.hasOwn(STARTS, wanted) ? wanted : "day";
  const query = {
    period,
    from: STARTS[period](),
    by_label: parameters().get("label")?.trim() ?? "",
  };
  /** @type {{rows: any[]}} */
  const { rows } = await get("usage", { query, signal });
  const hasTenants = rows.some(({ tenant }) => tenant !== rows[0].tenant);
  const newest = rows.toSorted((one, other) => other.period.localeCompare(one.period));
  const drawn = table(
    "wrapped",
    [
      ["Period (UTC)"],
      ["Tasks", "number"],
      ["Sandboxes", "number"],
      ["Running", "number"],
      ["CPU", "number wide"],
      ["GiB-hours", "number wide"],
      ["Sent", "number wide"],
      ["Received", "number wide"],
    ],
    newest.slice(0, SHOWN_ROWS).map((row) => {
      const title = [row.period, hasTenants && shown(row.tenant), labelList(row.labels)];
      return [
        title.join(),
        title.filter(Boolean).join(" · "),
        row.tasks.toLocaleString("en"),
        row.sandboxes.toLocaleString("en"),
        duration(1000 * row.running_seconds),
        duration(1000 * row.cpu_seconds),
        (row.memory_gib_seconds / 3600).toFixed(2),
        size(row.sent_bytes),
        size(row.received_bytes),
      ];
    }),
  );
  update(
    byId("usage-rows"),
    rows.length > 0 ? drawn : empty("Nothing has run in this time."),
    rows.length > SHOWN_ROWS && empty(`Only the newest ${SHOWN_ROWS} rows are shown.`),
  );
});
