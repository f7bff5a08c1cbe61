// Runs a script on the files of an archive, and prints the patch.
// Usage: node build/example.js ARCHIVE SCRIPT [PROFILE TRUST]

import { randomUUID } from "node:crypto";
import { readFile } from "node:fs/promises";
import createClient from "openapi-fetch";
import type { components, paths } from "./api.js";

type Schemas = components["schemas"];

const [archive, script, profile, trust] = process.argv.slice(2);
const api = createClient<paths>({
  baseUrl: process.env.HOTCELL_URL,
  headers: { authorization: `Bearer ${process.env.HOTCELL_KEY}` },
});

function dataOf<T>({ data, error }: { data?: T; error?: Schemas["Problem"] }): T {
  if (data === undefined) throw new Error(`${error?.detail} (${error?.code})`);
  return data;
}

const bytes = new Uint8Array(await readFile(archive));
const { base } = dataOf(
  await api.POST("/v1/imports/archive", {
    body: bytes,
    bodySerializer: () => bytes,
    headers: { "content-type": "application/octet-stream" },
  }),
);

const sandbox: Schemas["SandboxSpec"] = {
  base,
  profile: profile as Schemas["ProfileChoice"] | undefined,
  trust: trust as Schemas["Trust"] | undefined,
};
const accepted = dataOf(
  await api.POST("/v1/tasks", {
    params: { header: { "Idempotency-Key": randomUUID() } },
    body: { command: { argv: ["sh", "-c", script] }, sandbox },
  }),
);
// The same route answers with a stream of events if it is asked to attach.
if ("event" in accepted) throw new Error("expected a task");

let task = accepted;
while (task.state !== "finished") {
  const params = { path: { task: task.task }, query: { wait_ms: 30_000 } };
  task = dataOf(await api.GET("/v1/tasks/{task}", { params }));
}
if (!task.result) throw new Error(task.error?.message);

const patch = await api.GET("/v1/trees/{digest}/patch", {
  params: { path: { digest: task.result }, query: { base } },
  parseAs: "arrayBuffer",
});
if (patch.error) throw new Error(patch.error.detail);
// An empty patch has no data.
process.stdout.write(new Uint8Array(patch.data ?? new ArrayBuffer(0)));
process.exitCode = task.exit_code ?? 1;
