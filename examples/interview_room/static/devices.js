// The microphone and the camera. Trouble is given as a key of WORDS.

const LONG_SIDE = 640;
const SQUARE_SIDE = 224;

export class Devices {
  #onLoss;
  microphone = null;
  wholeFrames = false;

  constructor(video, onLoss) {
    this.video = video;
    this.#onLoss = onLoss;
  }

  async open(useCamera) {
    this.release();
    if (!navigator.mediaDevices) return "insecure";
    try {
      this.microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
    } catch (error) {
      return error.name === "NotAllowedError" ? "refused" : "noMicrophone";
    }
    this.microphone.getTracks()[0].onended = () => {
      this.release();
      this.#onLoss("noMicrophone");
    };
    if (!useCamera) return "";
    try {
      this.video.srcObject = await navigator.mediaDevices.getUserMedia({ video: true });
    } catch {
      return "noCamera";
    }
    this.video.srcObject.getTracks()[0].onended = () => {
      this.video.srcObject = null;
      this.#onLoss("noCamera");
    };
    return "";
  }

  // Gives a JPEG of the whole picture, for vivad to find the face in. Otherwise the middle square stands in for a face.
  capture(done) {
    const { video, wholeFrames } = this;
    const { videoWidth, videoHeight } = video;
    const side = Math.min(videoWidth, videoHeight);
    if (!side || !video.srcObject?.active) return;
    const [width, height] = wholeFrames ? [videoWidth, videoHeight] : [side, side];
    const scale = wholeFrames ? Math.min(1, LONG_SIDE / Math.max(width, height)) : SQUARE_SIDE / side;
    const canvas = document.createElement("canvas");
    canvas.width = Math.round(width * scale);
    canvas.height = Math.round(height * scale);
    const [left, top] = [(videoWidth - width) / 2, (videoHeight - height) / 2];
    canvas.getContext("2d").drawImage(video, left, top, width, height, 0, 0, canvas.width, canvas.height);
    canvas.toBlob((jpeg) => jpeg && done(jpeg, wholeFrames), "image/jpeg", 0.8);
  }

  release() {
    for (const stream of [this.microphone, this.video.srcObject]) stream?.getTracks().forEach((track) => track.stop());
    this.microphone = this.video.srcObject = null;
  }
}
