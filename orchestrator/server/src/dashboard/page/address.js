// What is shown is named by the address alone, so that Back, a reload and a copied link keep it.

/** Such as ["tasks", ID] for `#/tasks/ID?name=value`. */
export const path = () => location.hash.slice(2).split("?")[0].split("/").filter(Boolean);

export const parameters = () => new URLSearchParams(location.hash.split("?")[1]);

/** The present address with these parameters; an empty one is left out. @param {Record<string, string>} changes */
export function changed(changes) {
  const all = Object.entries({ ...Object.fromEntries(parameters()), ...changes });
  const query = String(new URLSearchParams(all.filter(([, value]) => value !== "")));
  return `#/${path().join("/")}${query && `?${query}`}`;
}
