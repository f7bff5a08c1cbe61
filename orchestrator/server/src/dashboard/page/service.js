// The list of services, and one service with its instances, output and revisions.

import { find, get } from "./api.js";
import { card, code, empty, facts, html, link, state, table, tag, update } from "./dom.js";
import { count, duration, listedCommand, shown, templateName } from "./format.js";
import { Pane } from "./output.js";
import { pagedList } from "./pager.js";
import { body, factsCard, heading, notice, watch } from "./report.js";
import { sandboxTable } from "./sandboxes.js";
import { time } from "./tasks.js";

const SHOWN_INSTANCES = 50;

export const services = pagedList(
  "service-list",
  "services",
  () => ({}),
  (all) =>
    table(
      "rows",
      [
        ["Service", "main"],
        ["Instances", "status"],
        ["Mode", "wide dim"],
        ["Template", "wide dim"],
        ["Deployed", "number dim"],
      ],
      all.map((it) => [
        it.name,
        link(`#/services/${it.name}`, it.name),
        status(it),
        mode(it.revisions[0].scaling),
        templateName(it.revisions[0].template).slice(0, 24),
        time(it.revisions[0].created_at),
      ]),
    ),
  () => empty("There is no service yet. Start one with ", code("hotcell service deploy"), "."),
);

/** @param {any} service */
const status = ({
  running_instances: running,
  paused_instances: paused,
  error,
  public: isPublic,
}) => [
  running > 0 ? state(`${running} running`, "running") : state("idle", "dim"),
  paused > 0 && tag(`${paused} paused`, "queued"),
  error && tag("cannot start", "bad"),
  isPublic && tag("public"),
];

/** @param {any} scaling */
function mode({ mode, key_header, key_cookie, min_instances, max_instances }) {
  if (key_header) return `by the header ${shown(key_header)}`;
  if (key_cookie) return `by the cookie ${shown(key_cookie)}`;
  if (mode === "request") return `by request, up to ${max_instances}`;
  return `shared, ${min_instances} to ${count(max_instances, "instance")}`;
}

/** @param {string} name */
export function watchService(name) {
  const route = `services/${name}`;
  const [instances, revisions, pane] = [html("div", {}), html("div", {}), new Pane("Output")];
  const cards = [
    card("Instances", instances),
    card("Output", pane.element),
    card("Revisions", revisions),
  ];
  let [cursor, lastRun] = ["", ""];
  return watch("service", 2000, async (signal) => {
    const service = await get(route, { signal });
    update(factsCard, ...describe(service));
    if (!cards[0].isConnected) body.replaceChildren(...cards);
    update(revisions, revisionTable(service.revisions));

    const query = { label: `hotcell.service=${name}`, ended: "false" };
    const found = await find("sandboxes", query, SHOWN_INSTANCES, signal);
    update(
      instances,
      found.items.length > 0 ? sandboxTable(found.items) : empty("The next request starts one."),
      found.cursor && empty(`Only the newest ${SHOWN_INSTANCES} are shown.`),
    );

    const logs = await get(`${route}/logs`, { query: { cursor }, signal });
    for (const run of logs.runs.filter(
      (/** @type {any} */ it) => it.stdout_base64 || it.stderr_base64,
    )) {
      if (run.command !== lastRun)
        pane.append(`${run.sandbox}, revision ${run.revision}`, "remark");
      lastRun = run.command;
      pane.appendBytes("stdout", run.stdout_base64);
      pane.appendBytes("stderr", run.stderr_base64);
    }
    cursor = logs.cursor;
  });
}

/** @param {any} service */
function describe(service) {
  const [{ revision, scaling, profile }] = service.revisions;
  return [
    heading(service.name, status(service), []),
    facts([
      ["Host", code(service.host)],
      ["Revision", String(revision)],
      ["Mode", mode(scaling)],
      ["Idle after", duration(scaling.idle_ms)],
      ["Profile", profile],
      ["In flight", String(service.in_flight)],
      ["Waiting", `${service.waiting} of ${scaling.max_waiting}`],
    ]),
    notice(service.error && `The last instance did not start: ${service.error.message}`),
  ];
}

/** @param {any[]} revisions */
const revisionTable = (revisions) =>
  table(
    "rows",
    [
      ["Command", "main"],
      ["Revision", "status"],
      ["Template", "wide dim"],
      ["Port", "wide dim"],
      ["Deployed", "number dim"],
    ],
    revisions.map((it, age) => [
      it.revision,
      html("p", { class: "one-line" }, code(listedCommand(it.command))),
      [
        String(it.revision),
        age === 0 && tag("serves", "good"),
        it.copy_of && tag(`as ${it.copy_of}`, "dim"),
      ],
      templateName(it.template).slice(0, 24),
      String(it.port),
      time(it.created_at),
    ]),
  );
