// The form that opens a room, and the list of open ones.

import { $, element, setLanguage, setText } from "./dom.js";
import { WORDS } from "./recruiter-words.js";
import { createRoom, deleteRoom, expiry, listRooms } from "./rooms.js";

const key = () => location.hash.slice(1);
const words = () => WORDS[$("language").value];
let sample = "";

async function offerSample() {
  const text = await (await fetch(`/samples/${$("language").value}`)).text();
  if ($("resume").value === sample) $("resume").value = sample = text;
}

// Gives the reply's JSON, or says why there is none.
async function read(request) {
  const response = await request.catch(() => null);
  if (response?.ok) return response.json();
  setText("problem", words().refusals[response?.status] ?? words().unreachable);
  return null;
}

function row(room) {
  const link = element("a", "", room.title);
  link.href = `/recruiter#${room.recruiter_key}`;
  const button = element("button", "plain", words().delete);
  button.onclick = async () => {
    if (!confirm(words().confirm)) return;
    if (!(await deleteRoom(room.recruiter_key))) return alert(words().notDeleted);
    setText("problem", "");
    await showRooms();
  };
  const note = element("p", "note", `${words().phases[room.phase]} · ${expiry(room, words())}`);
  return element("div", "listed", element("div", "", link, note), button);
}

async function showRooms() {
  const rooms = await read(listRooms(key()));
  if (!rooms) return;
  $("open").hidden = !rooms.length;
  $("rooms").replaceChildren(...rooms.map(row));
}

// The button stays disabled until the page is left, so a second click opens no second room.
async function create(event) {
  event.preventDefault();
  if ($("create").disabled) return;
  $("create").disabled = true;
  const room = await read(
    createRoom(key(), {
      resume: $("resume").value,
      language: $("language").value,
      questions: $("questions").valueAsNumber,
      hands_free: $("hands-free").checked,
    }),
  );
  if (room) return location.assign(`/recruiter#${room.recruiter_key}`);
  $("create").disabled = false;
  await showRooms();
}

function show() {
  setLanguage($("language").value, words().lobby, words());
  setText("problem", "");
  offerSample().catch(() => setText("problem", words().unreachable));
  showRooms();
}

$("language").onchange = show;
$("form").onsubmit = create;
addEventListener("hashchange", show);
// This also comes on a return by the Back button.
addEventListener("pageshow", () => {
  $("create").disabled = false;
  show();
});
