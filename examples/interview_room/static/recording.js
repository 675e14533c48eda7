// Records one file of audio in pieces, and asks for a frame each second.

export const PIECE_MS = 250;
const FRAME_MS = 1000;
// vivad also reads the fragmented MP4 of a browser that has no WebM.
const FORMATS = ["audio/webm;codecs=opus", "audio/mp4"];

export class Recording {
  #recorder;
  #frames;

  constructor(microphone, onAudio, takeFrame) {
    const mimeType = FORMATS.find((format) => MediaRecorder.isTypeSupported(format));
    this.#recorder = new MediaRecorder(microphone, { mimeType, audioBitsPerSecond: 32_000 });
    this.#recorder.ondataavailable = ({ data }) => data.size && onAudio(data);
    this.#recorder.start(PIECE_MS);
    this.#frames = setInterval(takeFrame, FRAME_MS);
  }

  // Resolves once the sound so far has been handed over.
  flush() {
    return this.#until("dataavailable", () => this.#recorder.requestData());
  }

  // Resolves once the last piece has been handed over.
  stop() {
    clearInterval(this.#frames);
    return this.#until("stop", () => this.#recorder.stop());
  }

  async #until(event, cause) {
    if (this.#recorder.state === "inactive") return;
    await new Promise((resolve) => {
      this.#recorder.addEventListener(event, resolve, { once: true });
      cause();
    });
  }
}
