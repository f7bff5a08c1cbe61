// A list that is shown in pages.

import { changed, parameters } from "./address.js";
import { find } from "./api.js";
import { byId, empty, html, update } from "./dom.js";
import { Poll } from "./poll.js";

/** @typedef {import("./dom.js").Child} Child */

const PAGE = 20;

/** The words to search for. A list ends a long command with an ellipsis, which is no part of it. */
export const searchText = () => (parameters().get("search") ?? "").trim().replace(/…$/, "");

/**
 * @param {string} id The element to draw in. @param {string} route
 * @param {() => Record<string, string>} query
 * @param {(items: any[]) => Child} draw
 * @param {(isFiltered: boolean) => Child} drawNothing
 */
export function pagedList(id, route, query, draw, drawNothing) {
  return new Poll([byId(id)], 2000, async (signal) => {
    // Where each page after the first starts, up to the one that is shown.
    const starts = (parameters().get("pages") ?? "").split(".").filter(Boolean);
    const wanted = { ...query(), cursor: starts.at(-1) ?? "" };
    const { items, cursor } = await find(route, wanted, PAGE, signal);
    const nothing = () =>
      starts.length > 0 ? empty("There is nothing older.") : drawNothing(parameters().size > 0);
    /** A link that leads nowhere keeps its place, and so the focus. @type {(title: string, pages: string[] | false) => Element} */
    const turn = (title, pages) =>
      html(
        "a",
        {
          class: "button",
          href: changed({ pages: (pages || starts).join(".") }),
          "aria-disabled": String(!pages),
        },
        title,
      );
    update(
      byId(id),
      html("div", {}, items.length > 0 ? draw(items) : nothing()),
      (starts.length > 0 || cursor !== null) &&
        html(
          "nav",
          { class: "pages", "aria-label": "Pages" },
          turn("Newer", starts.length > 0 && starts.slice(0, -1)),
          html("span", { class: "dim", "aria-live": "polite" }, `Page ${starts.length + 1}`),
          turn("Older", cursor !== null && [...starts, cursor]),
        ),
    );
  });
}
