// Decides when to record, and when to put the question that the backend offers.

import { MARKS } from "./tape.js";
import { Reading, localVoice } from "./voice.js";

// Nobody answers a question this soon after it appears, so words that begin sooner go on with the answer before.
const LEAD_MS = 700;
// After a gap in the audio, vivad may have ended an answer that is still going on. This gives it time to hear so.
const CATCH_UP_MS = 4000;

export class Turns {
  #tape;
  #devices;
  #onChange;
  #view = {};
  #gapAt = 0;
  // Each of these is the serial of a question.
  #shown = 0;
  #due = 0;
  #put = 0;
  #ended = 0;
  reading = null;

  constructor(tape, devices, onChange) {
    this.#tape = tape;
    this.#devices = devices;
    this.#onChange = onChange;
  }

  get onScreen() {
    return this.#offerIf(this.#shown) ?? this.#view.asked;
  }

  get isRecording() {
    return this.#tape.take !== 0;
  }

  get hasEnded() {
    return this.#open?.serial === this.#ended;
  }

  // The question that speech now answers.
  get #open() {
    return this.#offerIf(this.#put) ?? this.#view.asked;
  }

  noteGap() {
    this.#gapAt = performance.now();
  }

  // After a reload the take is the same, so the new recording goes on with the same answer.
  update(view, isReady) {
    this.#view = view;
    const isLive = isReady && ["answering", "asking"].includes(view.phase);
    const hasCaughtUp = performance.now() - this.#gapAt > CATCH_UP_MS;
    if (this.reading && (!isLive || view.speaking || this.#open?.serial !== this.#put)) this.reading.stop();
    const mayPresent = view.phase === "asking" || hasCaughtUp || this.#offerIf(this.#shown);
    if (isLive && view.offer && mayPresent) this.#present(view.offer);
    if (view.closing && hasCaughtUp && this.isRecording) this.end();

    const isOpen = view.phase === "answering" || this.#offerIf(this.#put);
    const take = isLive && isOpen && !this.hasEnded ? view.take : 0;
    if (take === this.#tape.take) return;
    this.#tape.stop();
    if (take) this.#tape.start(take, this.#devices);
  }

  end() {
    this.#ended = this.#open.serial;
    this.reading?.stop();
    this.#tape.stop();
    this.#tape.mark(MARKS.end, this.#view.take);
  }

  #offerIf(serial) {
    return this.#view.offer?.serial === serial ? this.#view.offer : null;
  }

  #present({ serial, text }) {
    const { take, language, choices, speaking } = this.#view;
    if (this.#shown !== serial) {
      this.#shown = serial;
      setTimeout(() => {
        this.#due = serial;
        this.#onChange();
      }, LEAD_MS);
    }
    if (this.#put === serial || (this.isRecording && this.#due !== serial) || this.reading) return;
    this.#put = serial;
    const voice = choices.voice !== "off" && !speaking && localVoice(language);
    this.#tape.mark(voice ? MARKS.spoken : MARKS.shown, take, String(serial));
    if (!voice) return;
    const muted = choices.voice === "speakers" ? this.#devices.microphone.getAudioTracks()[0] : null;
    this.reading = new Reading(text, voice, muted, () => {
      this.reading = null;
      this.#tape.mark(MARKS.read, take);
      this.#onChange();
    });
  }
}
