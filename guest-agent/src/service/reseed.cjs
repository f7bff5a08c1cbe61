// Reseeds the random generators of Node.js when Hotcell has cloned this process.
"use strict";

if (require("worker_threads").isMainThread) {
  const fs = require("fs");

  // V8's generator cannot be reseeded, so this takes its place. It is xoshiro128**.
  const state = new Uint32Array(4);
  const seed = () => {
    const source = fs.openSync("/dev/urandom", "r");
    fs.readSync(source, state, 0, state.byteLength, null);
    fs.closeSync(source);
  };
  const rotate = (word, bits) => (word << bits) | (word >>> (32 - bits));
  const next = () => {
    const [result, shifted] = [Math.imul(rotate(Math.imul(state[1], 5), 7), 9), state[1] << 9];
    state[2] ^= state[0];
    state[3] ^= state[1];
    state[1] ^= state[2];
    state[0] ^= state[3];
    state[2] ^= shifted;
    state[3] = rotate(state[3], 11);
    return result;
  };
  seed();
  Math.random = function random() {
    return ((next() >>> 5) * 2 ** 26 + (next() >>> 6)) / 2 ** 53;
  };

  process.on("SIGURG", () => {
    seed();
    // These two keep 128 and 1,024 values in advance, which must be used up.
    const { randomUUID, randomInt } = require("crypto");
    for (let count = 0; randomUUID && count < 128; count++) randomUUID();
    for (let count = 0; randomInt && count < 1024; count++) randomInt(2);
    fs.writeFileSync(`${__dirname}/reseeded/${process.pid}`, "");
  });
}
