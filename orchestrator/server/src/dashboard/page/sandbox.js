// One sandbox: its commands with their output, its diffs, and what it was denied.

import { action } from "./actions.js";
import { changed, parameters } from "./address.js";
import { find, get, request } from "./api.js";
import { card, empty, facts, html, link, state, table, tag, update } from "./dom.js";
import { count, duration, guestSize, labelList, listedCommand, moment, outcome } from "./format.js";
import { shown, shownLines, size, templateName } from "./format.js";
import { Pane } from "./output.js";
import { body, factsCard, heading, notice, showReport, watch } from "./report.js";
import { sandboxStatus } from "./sandboxes.js";
import { commandLink, elapsed, time } from "./tasks.js";

const SHOWN_COMMANDS = 50;
const SHOWN_DIFFS = 20;
const SHOWN_DENIALS = 200;
const PATCH_CHARACTERS = 200_000;
/** The daemon reads the whole ledger for the denials, so they are asked for less often. */
const DENIALS_INTERVAL_MS = 5000;

/** @param {string} id @param {boolean} wantsReport */
export function watchSandbox(id, wantsReport) {
  const route = `sandboxes/${id}`;
  const parts = { commands: div(), output: div(), diffs: div(), patch: div(), denials: div() };
  const cards = [
    card("Commands", parts.commands),
    card("Output", parts.output),
    card("Diffs", parts.diffs, parts.patch),
    card("Denials", parts.denials),
  ];
  const drawn = { command: "", pane: new Pane(""), diff: 0, denialsAt: -Infinity, report: false };

  /** @param {AbortSignal} signal */
  async function drawCommands(signal) {
    const { items, cursor } = await find(`${route}/commands`, {}, SHOWN_COMMANDS, signal);
    // Without a choice it stays with the first command that it showed, which the reader may be reading.
    const wanted = parameters().get("command") ?? drawn.command;
    const chosen = items.find(({ command }) => command === wanted) ?? items[0];
    update(
      parts.commands,
      chosen ? commandTable(items, chosen) : empty("It has run no command."),
      cursor && empty(`Only the newest ${SHOWN_COMMANDS} are shown.`),
    );
    if (!chosen) return update(parts.output, empty("There is none."));
    if (chosen.command !== drawn.command) {
      [drawn.command, drawn.pane] = [chosen.command, new Pane("Output of the command")];
      const title = html("p", { class: "dim one-line" }, listedCommand(chosen.argv));
      parts.output.replaceChildren(title, drawn.pane.element);
    }
    await drawn.pane.catchUp(`${route}/commands/${chosen.command}`, chosen, signal);
  }

  /** @param {AbortSignal} signal */
  async function drawDiffs(signal) {
    const { items } = await find(`${route}/diffs`, {}, SHOWN_DIFFS, signal);
    const chosen = items.find(({ diff }) => String(diff) === parameters().get("diff")) ?? items[0];
    update(parts.diffs, chosen ? diffLinks(items, chosen) : empty("No diff has been taken."));
    if (!chosen || chosen.diff === drawn.diff) return;
    const query = { base: chosen.base };
    const patch = await request(`trees/${chosen.result}/patch`, { query, signal });
    parts.patch.replaceChildren(...coloured(await startOf(patch)));
    drawn.diff = chosen.diff;
  }

  /** @param {AbortSignal} signal */
  async function drawDenials(signal) {
    if (performance.now() - drawn.denialsAt < DENIALS_INTERVAL_MS) return;
    const query = { of: id, kind: "denied", limit: SHOWN_DENIALS };
    const { events } = await get("ledger", { query, signal });
    update(parts.denials, denialTable(events.flatMap((/** @type {any} */ it) => it.denial ?? [])));
    drawn.denialsAt = performance.now();
  }

  return watch("sandbox", 1500, async (signal) => {
    update(factsCard, ...describe(await get(route, { signal }), wantsReport));
    if (wantsReport) {
      if (!drawn.report) await showReport("sandboxes", id, signal);
      drawn.report = true;
      return;
    }
    if (!cards[0].isConnected) body.replaceChildren(...cards);
    await drawCommands(signal);
    await drawDiffs(signal);
    await drawDenials(signal);
  });
}

const div = () => html("div", {});

/** @param {any} sandbox @param {boolean} showsReport */
function describe(sandbox, showsReport) {
  const { sandbox: id, state: word, instance, health, usage } = sandbox;
  const route = `sandboxes/${id}`;
  const question = "Stopping ends the sandbox for good. It keeps its output and a last diff.";
  const actions = word !== "ended" && [
    word === "paused" ? action("Resume", `${route}/resume`) : action("Pause", `${route}/pause`),
    action("Take a diff", `${route}/diffs`),
    action("Stop", `${route}/stop`, question),
  ];
  const view = showsReport ? link(`#/${route}`, "Commands") : link(`#/${route}/report`, "Report");
  return [
    heading(
      id,
      [...sandboxStatus(sandbox), sandbox.emulated && tag("emulated", "dim")],
      actions || [],
    ),
    facts([
      ["Created", moment(sandbox.created_at)],
      ["Expires", word === "running" && !instance && moment(sandbox.expires_at)],
      ["Ended", sandbox.ended_at && moment(sandbox.ended_at)],
      ["Template", templateName(sandbox.template)],
      ["Guest", `${sandbox.profile}, ${guestSize(sandbox)}`],
      ["Host", sandbox.host && shown(sandbox.host)],
      ["Has run for", duration(1000 * usage.running_seconds)],
      ["Stored", sandbox.stored_bytes > 0 && size(sandbox.stored_bytes)],
      ["Service", instance && link(`#/services/${instance.service}`, instance.service)],
      ["Restarts", health && String(health.restarts)],
      ["Labels", labelList(sandbox.labels)],
      ["Also", view],
    ]),
    notice(sandbox.error?.message),
    notice(health?.last_failure && `The service's last failure: ${health.last_failure}`, ""),
    notice(sandbox.notices.join("\n"), ""),
  ];
}

/** @param {any[]} commands @param {any} chosen */
const commandTable = (commands, chosen) =>
  table(
    "rows short",
    [
      ["Command", "main"],
      ["Status", "status"],
      ["Started", "number dim"],
      ["Time", "number"],
    ],
    commands.map((it) => {
      const { text, tone } = outcome(it);
      const title = commandLink(changed({ command: it.command }), it.argv);
      title.ariaCurrent = String(it === chosen);
      const denials = it.denials.length > 0 && tag(count(it.denials.length, "denial"), "bad");
      const status = [state(text, tone), it.service && tag("service", "dim"), denials];
      return [it.command, title, status, time(it.created_at), elapsed(it)];
    }),
  );

/** @param {any[]} diffs @param {any} chosen */
const diffLinks = (diffs, chosen) =>
  html(
    "p",
    { class: "choices" },
    ...diffs.map((it) =>
      html(
        "a",
        {
          "data-key": it.diff,
          href: changed({ diff: String(it.diff) }),
          "aria-current": String(it === chosen),
        },
        `Diff ${it.diff}, ${moment(it.created_at)}`,
      ),
    ),
  );

/** It stops reading once it has more than is shown. @param {Response} response */
async function startOf(response) {
  const text = /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream());
  const reader = text.getReader();
  let start = "";
  for (let piece; start.length <= PATCH_CHARACTERS && !(piece = await reader.read()).done;)
    start += piece.value;
  await reader.cancel();
  return start;
}

/** @param {string} patch */
function coloured(patch) {
  if (patch === "") return [empty("Nothing has changed.")];
  const lines = patch.slice(0, PATCH_CHARACTERS).split(/(?<=\n)/);
  const tone = (/** @type {string} */ line) => ({ "+": "good", "-": "bad", " ": "" })[line[0]];
  const text = html("pre", {});
  for (const line of lines)
    text.append(html("span", { class: tone(line) ?? "dim" }, shownLines(line)));
  const pane = html(
    "div",
    { class: "tail", tabindex: 0, role: "region", "aria-label": "Patch" },
    text,
  );
  const rest = empty("This is only its start. `hotcell sandbox diff` prints all of it.");
  return patch.length > PATCH_CHARACTERS ? [pane, rest] : [pane];
}

/** @param {{kind: string, subject: string, rule: string, allow_with: string | null}[]} denials */
function denialTable(denials) {
  if (denials.length === 0) return empty("Nothing has been denied.");
  const groups = Map.groupBy(denials, ({ kind, subject }) => `${kind} ${subject}`);
  return table(
    "wrapped",
    [["What"], ["Why"], ["Times", "number"]],
    [...groups].map(([key, [first, ...more]]) => [
      key,
      shown(first.subject),
      shown(first.allow_with ? `${first.rule}; ${first.allow_with}` : first.rule),
      String(1 + more.length),
    ]),
  );
}
