// Deploys a service, twice, rolls it back, and prints the headers that reach it.

import createClient from "openapi-fetch";
import type { paths } from "./api.js";

const api = createClient<paths>({
  baseUrl: process.env.HOTCELL_URL,
  headers: { authorization: `Bearer ${process.env.HOTCELL_KEY}` },
});
const params = { path: { service: "site" } };

for (const text of ["one", "two"]) {
  const command = ["sh", "-c", `cd /tmp; echo ${text} > index.html; exec python3 -m http.server`];
  const { error } = await api.PUT("/v1/services/{service}", {
    params,
    body: { command, port: 8000, sandbox: { profile: "container", trust: "internal" } },
  });
  if (error) throw new Error(error.detail);
}
const { data } = await api.POST("/v1/services/{service}/rollback", { params, body: {} });
console.log(`Host: ${data?.host}\nHotcell-Token: ${data?.token}`);
