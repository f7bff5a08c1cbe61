// Templates, and the builds that made them or failed to.

import { find } from "./api.js";
import { byId, code, empty, html, state, table, tag, update } from "./dom.js";
import { count, guestSize, shown, shownLines, size, templateName } from "./format.js";
import { pagedList } from "./pager.js";
import { Poll } from "./poll.js";
import { elapsed, time } from "./tasks.js";

const MAX_TEMPLATES = 1000;

/** The names of each template, by its digest. @type {Map<string, any[]>} */
let byDigest = new Map();

export const templates = new Poll([byId("template-list")], 2000, async (signal) => {
  const { items } = await find("templates", {}, MAX_TEMPLATES, signal);
  const named = items.filter(({ name, digest }) => name !== digest);
  byDigest = Map.groupBy(named, ({ digest }) => digest);
  update(
    byId("template-list"),
    table(
      "rows",
      [
        ["Template", "main"],
        ["Pool", "status"],
        ["Each guest", "wide dim"],
        ["Digest", "wide dim"],
        ["Stored", "number dim"],
      ],
      named.map((it) => [
        it.name,
        html(
          "p",
          { class: "one-line" },
          shown(it.name),
          html("span", { class: "dim" }, ` · ${shown(it.source)}`),
        ),
        [
          it.error ? state("broken", "bad") : `${it.pool.ready} of ${it.pool.target} warm`,
          it.settings.start && tag("service", "dim"),
          it.signed_by.length > 0 && tag("signed", "good"),
        ],
        guestSize(it),
        code(templateName(it.digest)),
        it.built_in ? "" : size(it.stored_bytes),
      ]),
    ),
    items.length > named.length &&
      empty(`Kept without a name: ${count(items.length - named.length, "template")}.`),
  );
});

export const builds = pagedList(
  "build-list",
  "builds",
  () => ({}),
  (all) =>
    table(
      "rows",
      [
        ["Build", "main"],
        ["Status", "status"],
        ["Steps", "wide dim"],
        ["Started", "number dim"],
        ["Time", "number"],
      ],
      all.map((it) => [
        it.build,
        subject(it),
        it.error
          ? state("failed", "bad")
          : it.finished_at
            ? state("built", "good")
            : state("building", "running"),
        `${it.steps}, ${it.cached_steps} cached`,
        time(it.created_at),
        elapsed(it),
      ]),
    ),
  () => empty("Nothing has been built yet. ", code("hotcell template build"), " makes a template."),
);

/** @param {any} build */
function subject({ source, template, step, error, finished_at }) {
  const names = byDigest.get(template)?.map(({ name }) => shown(name));
  const result = template && `${names?.join(", ") ?? templateName(template)}, from `;
  const title = `${result ?? ""}${shown(source || "the API")}`;
  if (error)
    return html(
      "details",
      {},
      html("summary", { class: "one-line" }, title),
      html("pre", {}, shownLines(error.message)),
    );
  return html("p", { class: "one-line" }, title, !finished_at && step && `: ${shown(step)}`);
}
