// The applicant's page. The backend's view says what to show.

import { Devices } from "./devices.js";
import { $, setLanguage, setText } from "./dom.js";
import { Outbox } from "./outbox.js";
import { Socket } from "./socket.js";
import { Tape } from "./tape.js";
import { Turns } from "./turns.js";
import { localVoice } from "./voice.js";
import { WORDS } from "./words.js";

let view = { language: navigator.language.startsWith("ko") ? "ko" : "en" };
let joining = false;
let closed = false;
let offlineAt = null;
let problem = ""; // a key of WORDS

const socket = new Socket({
  onView(next, isFirst) {
    if (isFirst || outbox.isBehind) turns.noteGap();
    outbox.acknowledge(next.received);
    if (next.replaced) return close("replaced");
    if (!view.phase) restoreChoices(next.choices);
    view = next;
    devices.wholeFrames = view.whole_frames;
    offlineAt = null;
    if (isFirst) outbox.resend();
    if (view.phase === "done") devices.release();
    update();
  },
  onOffline() {
    offlineAt ??= performance.now();
    turns.noteGap();
    update();
  },
  onClosed: (how) => close(how === "gone" && view.take && view.phase !== "done" ? "gone" : "noRoom"),
});
const outbox = new Outbox(socket);
const devices = new Devices($("preview"), (trouble) => {
  problem = trouble;
  update();
});
const turns = new Turns(new Tape(outbox), devices, update);

function restoreChoices({ camera, voice }) {
  $("use-camera").checked = camera;
  $("voice").value = voice;
}

function close(reason) {
  closed = true;
  problem = reason;
  socket.close();
  devices.release();
  update();
}

async function join() {
  const choices = { camera: $("use-camera").checked, voice: $("voice").value };
  joining = true;
  update();
  const trouble = await devices.open(choices.camera);
  joining = false;
  if (closed) return devices.release();
  problem = trouble;
  if (devices.microphone) socket.send(JSON.stringify(choices));
  turns.noteGap();
  update();
}

function update() {
  turns.update(view, Boolean(devices.microphone) && !joining);
  render();
}

function status() {
  if (closed) return "";
  if (!socket.online) {
    if (!turns.isRecording && !outbox.size) return "connecting";
    return performance.now() - offlineAt < view.absence_s * 1000 ? "offline" : "offlineTooLong";
  }
  if (turns.reading) return turns.reading.mutes ? "readingMuted" : "reading";
  if (turns.isRecording) return "answering";
  if (view.phase === "answering" || view.phase === "asking") return devices.microphone ? "asking" : "paused";
  return view.phase;
}

function notice(words, captions) {
  if (problem === "replaced" && outbox.unsentS) return `${words.replaced} ${words.unsent(Math.ceil(outbox.unsentS))}`;
  if (problem && problem !== "noCamera") return words[problem];
  if (view.phase === "done") return "";
  const loss = captions ? words.lostAfter : words.lostAll;
  if (["interrupted", "rejected", "absent"].includes(view.cause)) return `${words[view.cause]} ${loss}`;
  if (view.cause) return words[view.cause];
  if (view.phase === "answering" && !devices.microphone && !joining) return `${words.reloaded} ${loss}`;
  if (view.heard_nothing && !captions) return words.heardNothing;
  return words[problem] ?? "";
}

function renderEntry(words) {
  const hasVoice = Boolean(localVoice(view.language));
  $("join").disabled = joining || !socket.online;
  $("voice").disabled = !hasVoice;
  setText("consent", words.consent);
  setText("how", view.hands_free ? words.handsFree : words.withButton);
  setText("expiry", view.take || !view.expires_at ? "" : words.expiry(new Date(view.expires_at * 1000)));
  setText("camera-label", words.camera);
  setText("voice-label", hasVoice ? words.voice : words.noVoice);
  for (const option of $("voice").options) setText(option.id, words.voices[option.value]);
  setText("join", view.take ? words.rejoin : words.join);
}

function renderQuestion(words, question) {
  const captions = $("captions");
  const isAtEnd = captions.scrollHeight - captions.scrollTop - captions.clientHeight < 8;
  $("preview").hidden = !$("preview").srcObject;
  $("preview").classList.toggle("whole", devices.wholeFrames);
  $("end").disabled = !turns.isRecording;
  $("end").hidden = Boolean(turns.reading);
  $("interrupt").hidden = !turns.reading;
  setText("progress", words.progress(question.number, view.questions));
  setText("question", question.text);
  setText("captions", question.captions);
  setText("end", words.end);
  setText("interrupt", words.interrupt);
  if (isAtEnd) captions.scrollTop = captions.scrollHeight;
}

function render() {
  const words = WORDS[view.language];
  const open = !closed && Boolean(view.phase) && view.phase !== "done";
  const question = view.draft ? { number: view.asked.number + 1, text: view.draft, captions: "" } : turns.onScreen;
  setLanguage(view.language, words.title);
  document.body.dataset.status = status();
  setText("status", words[status()] ?? "");
  setText("problem", notice(words, question?.captions));
  $("entry").hidden = !open || (devices.microphone && !["waiting", "paused"].includes(view.phase));
  $("interview").hidden = !open || !question;
  $("controls").hidden = !$("entry").hidden;
  renderEntry(words);
  if (question) renderQuestion(words, question);
}

$("join").onclick = join;
$("end").onclick = () => {
  turns.end();
  update();
};
$("interrupt").onclick = () => turns.reading?.stop();
window.speechSynthesis?.addEventListener("voiceschanged", render);
// Audio that the backend lacks is only in this page's memory.
addEventListener("beforeunload", (event) => {
  if (!closed && outbox.size && (!socket.online || outbox.isBehind)) event.preventDefault();
});
render();
