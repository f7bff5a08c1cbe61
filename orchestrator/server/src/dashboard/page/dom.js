// Makes and updates elements. A string only ever becomes a text node or an attribute's value.

/** @typedef {Node | string | false | null | undefined} Child What is neither is left out. */
/** @typedef {Record<string, string | number>} Attributes */

/** @param {string} id @returns {any} */
export const byId = (id) => document.getElementById(id);

/** @param {string} name @param {Attributes} attributes @param {Child[]} children */
export const html = (name, attributes, ...children) =>
  fill(document.createElement(name), attributes, children);

/** @param {string} name @param {Attributes} attributes @param {Child[]} children */
export const svg = (name, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);

/** @param {Element} element @param {Attributes} attributes @param {Child[]} children */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...nodesOf(children));
  return element;
}

/** @param {Child[]} children @returns {Node[]} */
const nodesOf = (children) =>
  children.flatMap((child) => (!child ? [] : typeof child === "string" ? new Text(child) : child));

/** @param {Node} node */
const keyOf = (node) => (node instanceof Element ? node.getAttribute("data-key") : null);

/**
 * Gives `parent` these children by changing only what differs, so that focus, selection and
 * scrolling survive. Elements that come and go in a list need a `data-key`.
 * @param {Element} parent @param {Child[]} children
 */
export function update(parent, ...children) {
  const wanted = nodesOf(children);
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.children]) {
    if (keyOf(old) !== null && !keys.has(keyOf(old))) old.remove();
  }
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index] ?? null;
    if (old === node) return;
    if (old?.nodeName !== node.nodeName || keyOf(old) !== keyOf(node))
      parent.insertBefore(node, old);
    else if (old instanceof Element && node instanceof Element) match(old, node);
    else if (old.nodeValue !== node.nodeValue) old.nodeValue = node.nodeValue;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}

/** @param {Element} old @param {Element} model */
function match(old, model) {
  // Whether <details> is open is the reader's choice.
  const names = [...old.getAttributeNames(), ...model.getAttributeNames()].filter(
    (name) => name !== "open",
  );
  for (const name of names) {
    const value = model.getAttribute(name);
    if (value === null) old.removeAttribute(name);
    else if (value !== old.getAttribute(name)) old.setAttribute(name, value);
  }
  update(old, ...model.childNodes);
}

/** @param {Child[]} children */
export const empty = (...children) => html("p", { class: "empty" }, ...children);

/**
 * @param {string} kind Its class.
 * @param {[title: Child, kind?: string][]} columns
 * @param {[key: string, ...cells: (Child | Child[])[]][]} rows
 */
export function table(kind, columns, rows) {
  const head = columns.map(([title, kind = ""]) =>
    html("th", { class: kind, scope: "col" }, title),
  );
  const body = rows.map(([key, ...cells]) =>
    html(
      "tr",
      { "data-key": key },
      ...cells.map((cell, at) => html("td", { class: columns[at][1] ?? "" }, ...[cell].flat())),
    ),
  );
  const whole = html(
    "table",
    { class: kind },
    html("thead", {}, html("tr", {}, ...head)),
    html("tbody", {}, ...body),
  );
  return html("div", { class: "scroll" }, whole);
}

/** @param {string} title @param {Child[]} children */
export const card = (title, ...children) =>
  html("section", { class: "card", "aria-label": title }, html("h2", {}, title), ...children);

/** Named values; a row without a value is left out. @param {[title: string, value: Child][]} rows */
export const facts = (rows) =>
  html(
    "dl",
    {},
    ...rows.map(
      ([title, value]) => value && html("div", {}, html("dt", {}, title), html("dd", {}, value)),
    ),
  );

/** @param {string} text @param {string} tone */
export const state = (text, tone) => html("span", { class: `state ${tone}` }, text);

/** @param {string} text @param {string} [tone] */
export const tag = (text, tone = "") => html("span", { class: `tag ${tone}` }, text);

/** @param {string} text */
export const code = (text) => html("code", {}, text);

/** @param {string} href @param {Child[]} children */
export const link = (href, ...children) => html("a", { href }, ...children);
