// Reads a question aloud. Echo cancellation does not reliably cover speechSynthesis, so with speakers the microphone is
// muted meanwhile. The recording goes on, as silence.

// How long the room may still ring with the last word.
const ECHO_MS = 300;
// Some browsers never say that an utterance has ended, and the microphone must not stay muted.
const patienceMs = (text) => 5000 + 250 * text.length;

// A voice that is not local would send the question, which can quote the applicant, to the browser's maker.
export function localVoice(language) {
  const voices = window.speechSynthesis?.getVoices() ?? [];
  const fit = voices.filter((voice) => voice.localService && voice.lang.split(/[-_]/)[0] === language);
  return fit.find((voice) => voice.default) ?? fit[0];
}

export class Reading {
  #utterance;
  #track;
  #onEnd;
  #timer;
  #isOver = false;

  // `track` is the one to mute, if any.
  constructor(text, voice, track, onEnd) {
    this.mutes = Boolean(track);
    this.#track = track;
    this.#onEnd = onEnd;
    if (track) track.enabled = false;
    this.#utterance = new SpeechSynthesisUtterance(text);
    this.#utterance.voice = voice;
    this.#utterance.lang = voice.lang;
    this.#utterance.onend = this.#utterance.onerror = () => this.stop();
    this.#timer = setTimeout(() => this.stop(), patienceMs(text));
    speechSynthesis.speak(this.#utterance);
  }

  stop() {
    if (this.#isOver) return;
    this.#isOver = true;
    clearTimeout(this.#timer);
    speechSynthesis.cancel();
    setTimeout(() => {
      if (this.#track) this.#track.enabled = true;
      this.#onEnd();
    }, this.mutes ? ECHO_MS : 0);
  }
}

// A voice can outlive its page.
addEventListener("pagehide", () => window.speechSynthesis?.cancel());
