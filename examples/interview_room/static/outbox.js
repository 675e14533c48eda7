// Numbers the recording's messages, and keeps each until the backend has it. sockets.py reads them.

import { PIECE_MS } from "./recording.js";

function pack(kind, number, take, data) {
  const header = new DataView(new ArrayBuffer(9));
  header.setUint8(0, kind.charCodeAt(0));
  header.setUint32(1, number);
  header.setUint32(5, take);
  return new Blob([header, data]);
}

export class Outbox {
  #socket;
  #next = 0;
  #kept = [];

  constructor(socket) {
    this.#socket = socket;
  }

  get size() {
    return this.#kept.length;
  }

  get isBehind() {
    return this.size >= 8;
  }

  get unsentS() {
    return (this.#kept.filter(({ kind }) => kind === "A").length * PIECE_MS) / 1000;
  }

  audio(take, data) {
    this.keep("A", take, data);
  }

  // A frame is never kept, and is dropped while audio is waiting.
  frame(take, data, isWhole) {
    if (!this.isBehind) this.#socket.send(pack(isWhole ? "F" : "M", 0, take, data));
  }

  acknowledge(received) {
    this.#kept = this.#kept.filter(({ number }) => number >= received);
  }

  resend() {
    for (const { message } of this.#kept) this.#socket.send(message);
  }

  keep(kind, take, data) {
    const number = this.#next++;
    const message = pack(kind, number, take, data);
    this.#kept.push({ kind, number, message });
    this.#socket.send(message);
  }
}
