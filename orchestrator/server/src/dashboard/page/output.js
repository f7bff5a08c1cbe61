// Output that grows while it is read. Text is only ever appended, so a selection and the place to
// which the reader has scrolled both stay.

import { request } from "./api.js";
import { html } from "./dom.js";
import { shownLines, size } from "./format.js";

const STREAMS = ["stdout", "stderr"];
/** Of output that has come since the last look, only the last this many bytes are fetched. */
const TAIL_BYTES = 65_536;
const KEPT_PIECES = 500;

export class Pane {
  #text = html("pre", {});
  #offsets = { stdout: 0, stderr: 0 };
  #decoders = { stdout: new TextDecoder(), stderr: new TextDecoder() };

  /** @param {string} title */
  constructor(title) {
    const attributes = { class: "tail", tabindex: 0, role: "region", "aria-label": title };
    this.element = html("div", attributes, this.#text);
  }

  /** @param {string} text @param {string} kind Its class. */
  append(text, kind) {
    const { element } = this;
    const isAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 4;
    const selection = getSelection();
    const isSelected = selection?.isCollapsed === false && selection.containsNode(this.#text, true);
    if (text !== "") this.#text.append(html("span", { class: kind }, shownLines(text)));
    if (!isAtEnd || isSelected) return;
    while (this.#text.childNodes.length > KEPT_PIECES) this.#text.firstChild?.remove();
    element.scrollTop = element.scrollHeight;
  }

  /** @param {string} stream @param {string} base64 */
  appendBytes(stream, base64) {
    const bytes = Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0));
    const text = this.#decoders[stream].decode(bytes, { stream: true });
    this.append(text.replaceAll("\r\n", "\n"), stream);
    return bytes.length;
  }

  /**
   * Fetches what a task or a command has written since the last call. It leaves the stream once it
   * has that: a follower that stayed would hold the command to the browser's pace.
   * @param {string} route @param {{stdout_bytes: number, stderr_bytes: number}} run
   * @param {AbortSignal} signal
   */
  async catchUp(route, run, signal) {
    const lacks = (/** @type {string} */ stream) => this.#offsets[stream] < run[`${stream}_bytes`];
    if (!STREAMS.some(lacks)) return;
    const query = Object.fromEntries(
      STREAMS.map((stream) => [
        `${stream}_offset`,
        Math.max(this.#offsets[stream], run[`${stream}_bytes`] - TAIL_BYTES),
      ]),
    );
    const response = await request(`${route}/events`, { query, signal });
    for await (const { event, offset, data_base64 } of events(response)) {
      if (STREAMS.includes(event) && lacks(event) && offset >= this.#offsets[event]) {
        const gap = offset - this.#offsets[event];
        if (gap > 0) this.append(`${size(gap)} of ${event} are left out.`, "remark");
        this.#offsets[event] = offset + this.appendBytes(event, data_base64);
      }
      if (!STREAMS.some(lacks)) break;
    }
  }
}

/** @param {Response} response */
async function* events(response) {
  const reader = /** @type {ReadableStream} */ (response.body)
    .pipeThrough(new TextDecoderStream())
    .getReader();
  try {
    for (let rest = "", piece; !(piece = await reader.read()).done;) {
      const lines = (rest + piece.value).split("\n");
      rest = lines.pop() ?? "";
      yield* lines.map((line) => JSON.parse(line));
    }
  } finally {
    await reader.cancel();
  }
}
