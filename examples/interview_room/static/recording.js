// Records one file of audio in pieces, and a JPEG a second.

export const PIECE_MS = 250;
const FRAME_MS = 1000;
const FRAME_SIDE = 224;
// vivad also reads the fragmented MP4 of a browser that has no WebM.
const FORMATS = ["audio/webm;codecs=opus", "audio/mp4"];

export class Recording {
  #recorder;
  #frames;

  constructor(microphone, video, onAudio, onFrame) {
    const mimeType = FORMATS.find((format) => MediaRecorder.isTypeSupported(format));
    this.#recorder = new MediaRecorder(microphone, { mimeType, audioBitsPerSecond: 32_000 });
    this.#recorder.ondataavailable = ({ data }) => data.size && onAudio(data);
    this.#recorder.start(PIECE_MS);
    this.#frames = setInterval(() => capture(video, (jpeg) => jpeg && onFrame(jpeg)), FRAME_MS);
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

// The middle square stands in for a face detector's box.
function capture(video, done) {
  const side = Math.min(video.videoWidth, video.videoHeight);
  if (!side || !video.srcObject?.active) return;
  const canvas = document.createElement("canvas");
  canvas.width = canvas.height = FRAME_SIDE;
  const left = (video.videoWidth - side) / 2;
  const top = (video.videoHeight - side) / 2;
  canvas.getContext("2d").drawImage(video, left, top, side, side, 0, 0, FRAME_SIDE, FRAME_SIDE);
  canvas.toBlob(done, "image/jpeg", 0.8);
}
