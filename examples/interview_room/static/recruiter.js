// The recruiter's page.

import { card, explain, marked } from "./card.js";
import { $, element, setLanguage, setText } from "./dom.js";
import { WORDS } from "./recruiter-words.js";
import { deleteRoom, expiry } from "./rooms.js";
import { Socket } from "./socket.js";

let view = null;
let words;
// Only what changed is built again, so a selection or an open panel elsewhere stays.
const shown = new WeakMap();

function speak(language) {
  words = WORDS[language];
  setLanguage(language, words.title, words);
}

function renderTurns() {
  view.turns.forEach((turn, index) => {
    const old = $("turns").children[index];
    const json = JSON.stringify(turn);
    if (shown.get(old) === json) return;
    const fresh = card(turn, index, view, words);
    shown.set(fresh, json);
    if (old?.querySelector("details")?.open) fresh.querySelector("details")?.setAttribute("open", "");
    if (old) old.replaceWith(fresh);
    else $("turns").append(fresh);
  });
  // A question is withdrawn if the answer before it goes on.
  $("turns").children[view.turns.length]?.remove();
}

function render(next) {
  view = next;
  speak(view.language);
  $("room").hidden = false;
  $("link").value = `${location.origin}/applicant#${view.applicant_key}`;
  document.body.dataset.status = view.phase;
  setText("status", words.phases[view.phase]);
  setText("problem", view.problem ? explain(view.problem, words) : "");
  setText("expiry", expiry(view, words));

  const marks = view.turns.flatMap((turn) => turn.marks ?? []);
  const json = JSON.stringify(marks);
  if (shown.get($("resume")) !== json) $("resume").replaceChildren(...marked(view.resume, marks, "resume"));
  shown.set($("resume"), json);
  renderTurns();
}

// Unless the room was deleted on purpose, what the page has stays, so that it can still be saved.
function close(how) {
  socket.close();
  document.body.dataset.status = "";
  setText("status", "");
  if (how === "gone" && view) {
    setText("problem", words.gone);
    setText("expiry", "");
    $("delete").hidden = true;
    return;
  }
  view = null;
  $("room")?.remove();
  setText("problem", words.noRoom);
}

// The browser makes the file from what the page has. It holds no key.
function save() {
  const { language, resume, vision_model, turns } = view;
  const record = JSON.stringify({ language, resume, vision_model, turns }, null, 2);
  const link = element("a", "");
  link.href = URL.createObjectURL(new Blob([record], { type: "application/json" }));
  link.download = words.fileName;
  link.click();
  URL.revokeObjectURL(link.href);
}

async function remove() {
  if (!confirm(words.confirm)) return;
  setText("refusal", "");
  if (await deleteRoom(location.hash.slice(1))) close("deleted");
  else if (view) setText("refusal", words.notDeleted);
}

speak(navigator.language.startsWith("ko") ? "ko" : "en");
const socket = new Socket({
  onView: render,
  onOffline() {
    document.body.dataset.status = "";
    setText("status", words.offline);
  },
  onClosed: close,
});

$("link").onfocus = () => $("link").select();
$("save").onclick = save;
$("delete").onclick = remove;
