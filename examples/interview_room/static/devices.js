// The microphone and the camera. Trouble is given as a key of WORDS.

export class Devices {
  #onLoss;
  microphone = null;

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

  release() {
    for (const stream of [this.microphone, this.video.srcObject]) stream?.getTracks().forEach((track) => track.stop());
    this.microphone = this.video.srcObject = null;
  }
}
