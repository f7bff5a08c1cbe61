const assert = require("node:assert/strict");
const http = require("node:http");
const { setTimeout: sleep } = require("node:timers/promises");
const e2b = require("e2b");

const { Sandbox } = e2b;
const slowly = { requestTimeoutMs: 600_000, timeoutMs: 1_800_000 };

async function eventually(check) {
  for (const deadline = Date.now() + 600_000; !(await check()); await sleep(250)) {
    assert(Date.now() < deadline, "it never happened");
  }
}

function visit(host) {
  return new Promise((resolve, reject) => {
    const read = async (reply) => resolve(`${reply.statusCode} ${await reply.toArray()}`);
    http.get(process.env.E2B_API_URL, { headers: { host } }, read).on("error", reject);
  });
}

async function commands(sandbox) {
  const run = (script, options) => sandbox.commands.run(script, { timeoutMs: 0, ...options });
  assert.equal((await run("echo $A $PWD é")).stdout, "1 /home/user é\n");
  await assert.rejects(run("echo no >&2; exit 4"), { exitCode: 4, stderr: "no\n" });
  await assert.rejects(run("sleep 999", { timeoutMs: 1000 }), e2b.TimeoutError);
  await assert.rejects(run("true", { cwd: "absent" }), e2b.InvalidArgumentError);

  const cat = await run("cat", { background: true, stdin: true });
  assert((await sandbox.commands.list()).some((process) => process.pid === cat.pid));
  await cat.sendStdin("fed");
  await cat.closeStdin();
  assert.equal((await cat.wait()).stdout, "fed");
  assert.equal(await cat.kill(), false);

  let screen = "";
  const onData = (bytes) => void (screen += Buffer.from(bytes));
  const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData, timeoutMs: 0 });
  await sandbox.pty.resize(terminal.pid, { cols: 90, rows: 30 });
  await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(screen, /30 90/);

  const server = `perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalPort => 8000, Listen => 1);
    while ($c = $s->accept) { $/ = "\\r\\n\\r\\n"; <$c> =~ /^host: (\\S+)/im; print $c "HTTP/1.0 200 OK$/$1"; close $c }'`;
  await (await run(server, { background: true })).disconnect();
  await eventually(async () => (await visit(sandbox.getHost(8000))) === "200 masked:8000");
}

async function files(sandbox) {
  const { files } = sandbox;
  const events = [];
  await files.makeDir("dir");
  const watch = await files.watchDir("dir", (event) => void events.push(event), { timeoutMs: 0 });
  await files.write([
    { path: "dir/a b", data: "text" },
    { path: "dir/empty", data: "" },
  ]);
  await files.write("dir/bytes", new Uint8Array([0, 255]).buffer, { gzip: true });
  await eventually(() => events.some(({ name, type }) => name === "a b" && type === "write"));
  await watch.stop();
  assert.deepEqual([await files.read("dir/a b"), await files.read("dir/empty")], ["text", ""]);
  assert.deepEqual([...(await files.read("dir/bytes", { format: "bytes" }))], [0, 255]);
  const sizes = (await files.list("dir")).map(({ name, size }) => [name, size]);
  assert.deepEqual(Object.fromEntries(sizes), { "a b": 4, bytes: 2, empty: 0 });
  await assert.rejects(files.read("absent"), e2b.FileNotFoundError);

  const body = new FormData();
  body.append("file", new Blob(["signed"]), "state");
  assert((await fetch(await sandbox.uploadUrl("state"), { method: "POST", body })).ok);
  const url = await sandbox.downloadUrl("state", { useSignatureExpiration: 3600 });
  assert.equal(await (await fetch(url)).text(), "signed");
}

async function lifecycle(sandbox) {
  const pages = Sandbox.list({ query: { metadata: { "a b": "c&d" }, state: ["running"] } });
  assert.deepEqual((await pages.nextItems()).map((it) => it.sandboxId), [sandbox.sandboxId]);
  await eventually(async () => (await sandbox.getMetrics()).at(-1)?.memUsed > 0);
  await sandbox.updateNetwork({ denyOut: ["192.0.2.0/24"] });
  await sandbox.setTimeout(7_200_000);
  const { endAt, network } = await sandbox.getInfo();
  assert(endAt - Date.now() > 3_600_000);
  assert.deepEqual(network.denyOut, ["192.0.2.0/24"]);

  assert.deepEqual([await sandbox.pause(slowly), await sandbox.pause()], [true, false]);
  const { snapshotId } = await sandbox.createSnapshot(slowly);
  const [fork] = await sandbox.fork(slowly);
  assert.equal(await visit(fork.getHost(8000)), "200 masked:8000");
  const copies = [fork, await Sandbox.connect(sandbox.sandboxId, slowly)];
  for (const copy of [...copies, await Sandbox.create(snapshotId, slowly)]) {
    assert.equal(await copy.files.read("state"), "signed");
    assert.deepEqual([await copy.kill(), await copy.kill()], [true, false]);
  }
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true);
  assert.equal(await sandbox.isRunning(), false);
  await assert.rejects(sandbox.getInfo(), e2b.SandboxNotFoundError);
  await assert.rejects(sandbox.commands.run("true"), e2b.SandboxNotFoundError);
  await assert.rejects(Sandbox.create({ apiKey: "e2b_00" }), e2b.AuthenticationError);
}

async function main() {
  const network = { maskRequestHost: "masked:${PORT}" };
  const options = { envs: { A: "1" }, metadata: { "a b": "c&d" }, network, ...slowly };
  const sandbox = await Sandbox.create(options);
  for (const part of [commands, files, lifecycle]) await part(sandbox);
  console.log("done");
}

main();
