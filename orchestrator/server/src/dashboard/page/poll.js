// Keeps the parts of the page fresh, and says when it cannot.

import { explain } from "./api.js";
import { byId, empty, update } from "./dom.js";
import { shown } from "./format.js";

/** After a slow answer it rests up to this many intervals, to spare the daemon. */
const REST_FACTOR = 5;
/** A refresh that takes longer than this has left its parts out of date. */
const OVERDUE_MS = 8000;

/** @type {Map<Poll, string>} */
const troubles = new Map();

function tellOfTroubles() {
  const [first] = troubles.values();
  update(
    byId("trouble"),
    first && `${shown(first)} What you see may be out of date. Trying again.`,
  );
}

export class Poll {
  #stopper = new AbortController();

  /**
   * @param {Element[]} parts What `refresh` draws in.
   * @param {number} interval In ms.
   * @param {(signal: AbortSignal) => Promise<void>} refresh
   */
  constructor(parts, interval, refresh) {
    this.parts = parts;
    this.interval = interval;
    this.refresh = refresh;
  }

  /** Refreshes now, in place of any refresh that is under way, and from then on. */
  async start() {
    this.#stopper.abort();
    const { signal } = (this.#stopper = new AbortController());
    for (const part of this.parts) {
      part.ariaBusy = "true";
      if (!part.hasChildNodes()) update(part, empty("Loading…"));
    }
    while (!signal.aborted) {
      const started = performance.now();
      const overdue = setTimeout(
        () => signal.aborted || this.#report("The daemon is slow to answer."),
        OVERDUE_MS,
      );
      const trouble = await this.refresh(signal).then(() => null, explain);
      clearTimeout(overdue);
      if (signal.aborted) return;
      this.#report(trouble);
      const took = trouble ? 0 : performance.now() - started;
      const rest = Math.max(this.interval, REST_FACTOR * Math.min(took, this.interval));
      // A hidden tab gets no frames, and so asks for nothing.
      await new Promise((resolve) => setTimeout(requestAnimationFrame, rest, resolve));
    }
  }

  stop() {
    this.#stopper.abort();
    this.#report(null);
  }

  /** @param {string | null} trouble */
  #report(trouble) {
    if (trouble === null) troubles.delete(this);
    else troubles.set(this, trouble);
    for (const part of this.parts) {
      part.ariaBusy = null;
      part.classList.toggle("stale", trouble !== null);
    }
    tellOfTroubles();
  }
}
