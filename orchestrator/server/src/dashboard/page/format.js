// Values as people read them.

/** @typedef {import("./api.js").Task} Task */

/** The phases of a task in their order, and what each is called. */
export const PHASES = {
  queue: "Queue",
  drive: "Drive",
  claim: "Claim",
  attach: "Attach",
  exec: "Command",
  diff: "Diff",
};

/**
 * Foreign text, with control characters and those that reorder text spelled out as the CLI does.
 * @param {string} text
 */
export const shown = (text) =>
  text.replace(/[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu, (character) => {
    const code = character.charCodeAt(0);
    const named = { 9: "\\t", 10: "\\n", 13: "\\r" }[code];
    return (
      named ??
      (code < 128 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u{${code.toString(16)}}`)
    );
  });

/** The same, but lines and tabs stay. @param {string} text */
export const shownLines = (text) => text.replace(/[^\n\t]+/g, shown);

/** Quoted where a reader could not tell the arguments apart. @param {string[]} argv */
export const commandLine = (argv) =>
  argv
    .map((word) => (/^$|[\s']/.test(word) ? `'${word.replaceAll("'", "'\\''")}'` : word))
    .join(" ");

/** A search takes 200 characters, so what a list shows of a command can be searched for. */
const LISTED_CHARACTERS = 180;

/** @param {string[]} argv */
export function listedCommand(argv) {
  const characters = [...shown(commandLine(argv).slice(0, 4 * LISTED_CHARACTERS))];
  const rest = characters.length > LISTED_CHARACTERS ? "…" : "";
  return characters.slice(0, LISTED_CHARACTERS).join("") + rest;
}

/** @param {{vcpus: number, memory_mib: number}} guest */
export const guestSize = ({ vcpus, memory_mib }) =>
  `${count(vcpus, "vCPU")}, ${size(memory_mib * 2 ** 20)}`;

/** @param {Record<string, string>} labels */
export const labelList = (labels) =>
  shown(
    Object.entries(labels)
      .map(([name, value]) => `${name}=${value}`)
      .join(" "),
  );

/** Of a template, which may go by its digest. @param {string} name */
export const templateName = (name) => shown(name.startsWith("blake3:") ? name.slice(0, 19) : name);

/** @param {Pick<Task, "state" | "outcome" | "exit_code">} task @returns {{text: string, tone: string}} */
export function outcome({ state, outcome, exit_code: code }) {
  if (outcome === null) return { text: state, tone: state };
  if (outcome === "exited") return { text: `exited ${code}`, tone: code === 0 ? "good" : "bad" };
  if (outcome === "signaled") return { text: `killed by signal ${(code ?? 0) & 127}`, tone: "bad" };
  return { text: outcome.replaceAll("_", " "), tone: outcome === "cancelled" ? "dim" : "bad" };
}

/** @param {number} number @param {string} noun */
export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** To two or three digits. @param {number} value */
const short = (value) => String(Number(value.toFixed(value < 10 ? 1 : 0)));

/** @param {number} ms */
export function duration(ms) {
  if (ms < 999.5) return `${short(ms)} ms`;
  if (ms < 120_000) return `${short(ms / 1000)} s`;
  return ms < 7_200_000 ? `${short(ms / 60_000)} min` : `${short(ms / 3_600_000)} h`;
}

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 6);
  return `${short(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power]}`;
}

/** @param {Intl.DateTimeFormatOptions} parts */
const local = (parts) => new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...parts });
const SECOND = local({ timeStyle: "medium" });
const MINUTE = local({ timeStyle: "short" });
const DAY = local({ month: "short", day: "numeric" });

/** In the reader's zone, with the day unless that is today. @param {string | number} when */
export function moment(when) {
  const time = new Date(when);
  const isToday = time.toDateString() === new Date().toDateString();
  return isToday ? SECOND.format(time) : `${DAY.format(time)}, ${MINUTE.format(time)}`;
}

/** For an axis that spans `period` ms. @param {number} time @param {number} period */
export const tick = (time, period) => (period > 86_400_000 ? DAY : MINUTE).format(time);
