// The applicant's page. The backend's view says what to show, and when to record.

import { $, setText } from "./dom.js";
import { Outbox } from "./outbox.js";
import { Recording } from "./recording.js";
import { Socket } from "./socket.js";
import { WORDS } from "./words.js";

let view = { language: navigator.language.startsWith("ko") ? "ko" : "en" };
let microphone = null;
let recording = null;
let endedTake = 0;
let joining = false;
let closed = false;
let problem = ""; // a key of WORDS

const socket = new Socket({
  onView(next, isFirst) {
    if (next.replaced) return close("replaced");
    view = next;
    outbox.acknowledge(view.received);
    if (isFirst) outbox.resend();
    if (view.phase === "done") releaseDevices();
    update();
  },
  onOffline: update,
  onNoRoom: () => close("noRoom"),
});
const outbox = new Outbox(socket);

function close(reason) {
  closed = true;
  problem = reason;
  socket.close();
  releaseDevices();
  update();
}

function releaseDevices() {
  for (const stream of [microphone, $("preview").srcObject]) stream?.getTracks().forEach((track) => track.stop());
  microphone = $("preview").srcObject = null;
}

async function openDevices() {
  if (!navigator.mediaDevices) return "insecure";
  try {
    microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  } catch (error) {
    return error.name === "NotAllowedError" ? "refused" : "noMicrophone";
  }
  microphone.getTracks()[0].onended = () => {
    problem = "noMicrophone";
    releaseDevices();
    update();
  };
  try {
    if ($("use-camera").checked) $("preview").srcObject = await navigator.mediaDevices.getUserMedia({ video: true });
  } catch {
    return "noCamera";
  }
  return "";
}

async function join() {
  joining = true;
  releaseDevices();
  update();
  const trouble = await openDevices();
  joining = false;
  if (closed) return releaseDevices();
  problem = trouble;
  if (microphone) socket.send("start");
  update();
}

async function endAnswer() {
  const ended = recording;
  recording = null;
  endedTake = ended.take;
  update();
  await ended.stop();
  outbox.end(ended.take);
}

// After a reload the take is the same, so the new recording goes on with the same answer.
function update() {
  const wanted = microphone && !joining && view.phase === "answering" && view.take !== endedTake;
  if (recording && !(wanted && recording.take === view.take)) {
    recording.stop();
    recording = null;
  }
  if (wanted) recording ??= new Recording(view.take, microphone, $("preview"), outbox);
  render();
}

function status() {
  if (closed) return "";
  if (!socket.online) return recording || outbox.size ? "offline" : "connecting";
  if (view.phase === "answering" && !recording) return view.take === endedTake ? "asking" : "paused";
  return view.phase;
}

function notice() {
  if (problem && problem !== "noCamera") return problem;
  if (view.phase === "paused") return "interrupted";
  if (view.heard_nothing && !view.captions) return "heardNothing";
  return view.phase === "done" ? "" : problem;
}

function render() {
  const words = WORDS[view.language];
  const open = !closed && Boolean(view.phase) && view.phase !== "done";
  document.documentElement.lang = view.language;
  document.body.dataset.status = status();
  setText("title", words.title);
  setText("status", words[status()] ?? "");
  setText("problem", words[notice()] ?? "");

  $("entry").hidden = !open || (microphone && !["waiting", "paused"].includes(view.phase));
  $("join").disabled = joining || !socket.online;
  setText("consent", words.consent);
  setText("camera-label", words.camera);
  setText("join", view.take ? words.rejoin : words.join);

  $("interview").hidden = !open || !view.take;
  $("preview").hidden = !$("preview").srcObject;
  $("end").disabled = !recording;
  setText("progress", words.progress(view.number, view.questions));
  setText("question", view.question ?? "");
  setText("captions", view.captions ?? "");
  setText("end", words.end);
}

$("join").onclick = join;
$("end").onclick = endAnswer;
// Audio that the backend lacks is only in this page's memory.
addEventListener("beforeunload", (event) => {
  if (!closed && !socket.online && outbox.size) event.preventDefault();
});
render();
