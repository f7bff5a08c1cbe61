// The list of sandboxes.

import { parameters } from "./address.js";
import { code, empty, link, state, table, tag } from "./dom.js";
import { guestSize, labelList, templateName } from "./format.js";
import { pagedList, searchText } from "./pager.js";
import { time } from "./tasks.js";

/**
 * @typedef {object} Sandbox The fields that the list shows.
 * @property {string} sandbox
 * @property {"running" | "paused" | "ended"} state
 * @property {string | null} end_reason
 * @property {Record<string, string>} labels
 * @property {string} template
 * @property {string} profile
 * @property {number} vcpus
 * @property {number} memory_mib
 * @property {string} created_at
 * @property {boolean} emulated
 * @property {{state: string, restarts: number, last_failure: string | null}} [health]
 * @property {{service: string, revision: number, key_hash: string | null}} [instance]
 */

const TONES = { running: "running", paused: "queued", ended: "dim" };

export const sandboxes = pagedList(
  "sandbox-list",
  "sandboxes",
  () => ({ search: searchText(), state: parameters().get("state") ?? "" }),
  sandboxTable,
  (isFiltered) =>
    isFiltered
      ? empty("No sandbox matches.")
      : empty("There is no sandbox yet. Start one with ", code("hotcell sandbox create"), "."),
);

/** @param {Sandbox} sandbox */
export const sandboxStatus = ({ state: word, end_reason, health, instance }) => [
  state(end_reason ?? word, end_reason === "failed" ? "bad" : TONES[word]),
  health?.state === "restarting" && tag("service restarting", "bad"),
  instance && tag(`revision ${instance.revision}`, "dim"),
];

/** @param {Sandbox[]} all */
export function sandboxTable(all) {
  return table(
    "rows",
    [
      ["Sandbox", "main"],
      ["Status", "status"],
      ["Template", "wide dim"],
      ["Guest", "wide dim"],
      ["Created", "number dim"],
    ],
    all.map((it) => [
      it.sandbox,
      link(`#/sandboxes/${it.sandbox}`, code(it.sandbox), ` ${labelList(it.labels).slice(0, 200)}`),
      sandboxStatus(it),
      `${templateName(it.template).slice(0, 24)} · ${it.profile}`,
      guestSize(it),
      time(it.created_at),
    ]),
  );
}
