// Keeps recordings and marks in the order in which they happened. A mark's place among the audio decides which question
// each word answers, however late the backend gets both.

import { Recording } from "./recording.js";

export const MARKS = { shown: "Q", spoken: "S", read: "R", end: "E" };

export class Tape {
  #outbox;
  #recording = null;
  #last = Promise.resolve();
  // The take that is being recorded, or 0.
  take = 0;

  constructor(outbox) {
    this.#outbox = outbox;
  }

  start(take, devices) {
    const { microphone } = devices;
    this.take = take;
    const onAudio = (piece) => this.#outbox.audio(take, piece);
    const takeFrame = () => devices.capture((jpeg, isWhole) => this.#outbox.frame(take, jpeg, isWhole));
    this.#then(() => {
      if (microphone.active) this.#recording = new Recording(microphone, onAudio, takeFrame);
    });
  }

  stop() {
    this.take = 0;
    this.#then(async () => {
      await this.#recording?.stop();
      this.#recording = null;
    });
  }

  mark(kind, take, data = "") {
    this.#then(async () => {
      await this.#recording?.flush();
      this.#outbox.keep(kind, take, data);
    });
  }

  #then(step) {
    this.#last = this.#last.then(step).catch(reportError);
  }
}
