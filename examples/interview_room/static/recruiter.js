// The recruiter's page.

import { $, element, setText } from "./dom.js";
import { Socket } from "./socket.js";

const PHASES = {
  waiting: "Waiting for the applicant",
  connecting: "Connecting to vivad…",
  answering: "The applicant is answering",
  asking: "Writing the next question…",
  paused: "Paused",
  done: "Finished",
};

// vivad counts code points, and a string's indexes count UTF-16 units. Marks may overlap.
function marked(text, marks, source) {
  const characters = Array.from(text);
  const spans = marks.filter((mark) => mark.source === source);
  const edges = new Set([0, characters.length, ...spans.flatMap(({ start, end }) => [start, end])]);
  const cuts = [...edges].sort((a, b) => a - b);
  return cuts.slice(1).map((to, index) => {
    const from = cuts[index];
    const piece = characters.slice(from, to).join("");
    return spans.some(({ start, end }) => start <= from && to <= end) ? element("mark", "", piece) : piece;
  });
}

function paceLine(pace, language) {
  const rate =
    language === "ko"
      ? `${Math.round(pace.syllables_per_minute)} syllables a minute`
      : `${Math.round(pace.words_per_minute)} words a minute`;
  const facts = [`${pace.duration_s.toFixed(1)} s`, rate, `${pace.pauses} ${pace.pauses === 1 ? "pause" : "pauses"}`];
  if (pace.unread_s >= 0.1) facts.push(`${pace.unread_s.toFixed(1)} s of damaged audio`);
  return element("p", "note pace", facts.join(" · "));
}

function figures({ frames, label_count, figures }, model) {
  let note = `Mean outputs of ${model} over ${frames} frames. They show neither feelings nor ability: base no decision on them.`;
  if (label_count > figures.length) {
    note += ` These are the largest of ${label_count} labels, so this is probably not an expression model.`;
  }
  const rows = figures.map(({ label, mean }) => element("li", "", `${label} ${mean.toFixed(2)}`));
  const summary = element("summary", "", "Expression figures (reference only)");
  return element("details", "note", summary, element("ul", "figures", ...rows), note);
}

function card(turn, index, view) {
  const parts = [
    element("p", "note", `Question ${index + 1} of ${view.questions}`),
    element("h2", "text", turn.question),
    element("p", "text answer", ...marked(turn.text, turn.marks ?? [], "answer")),
  ];
  for (const text of turn.doubtful) parts.push(element("p", "note doubt", `This may not be what was said: “${text}”`));
  if (turn.rejected_s) {
    parts.push(element("p", "note doubt", `${turn.rejected_s.toFixed(1)} s of sound gave no text. It may have been speech.`));
  }
  if (turn.pace) parts.push(paceLine(turn.pace, view.language));
  if (turn.expression) parts.push(figures(turn.expression, view.vision_model));
  if (turn.problem) parts.push(element("p", "problem", turn.problem));
  return element("section", "card turn", ...parts);
}

// Only what changed is built again, so a selection or an open panel elsewhere stays.
const shown = new WeakMap();

function render(view) {
  $("room").hidden = false;
  $("link").value = `${location.origin}/applicant#${view.applicant_key}`;
  document.body.dataset.status = view.phase;
  setText("status", PHASES[view.phase]);
  setText("problem", view.problem);

  const marks = view.turns.flatMap((turn) => turn.marks ?? []);
  if (shown.get($("resume")) !== marks.length) $("resume").replaceChildren(...marked(view.resume, marks, "resume"));
  shown.set($("resume"), marks.length);

  view.turns.forEach((turn, index) => {
    const old = $("turns").children[index];
    const json = JSON.stringify(turn);
    if (shown.get(old) === json) return;
    const fresh = card(turn, index, view);
    shown.set(fresh, json);
    if (old?.querySelector("details")?.open) fresh.querySelector("details").open = true;
    if (old) old.replaceWith(fresh);
    else $("turns").append(fresh);
  });
}

const socket = new Socket({
  onView: render,
  onOffline: () => setText("status", "Connecting…"),
  onNoRoom() {
    $("room").remove();
    setText("status", "");
    setText("problem", "This link is wrong, or its room is closed.");
  },
});

$("link").onfocus = () => $("link").select();
$("delete").onclick = () => confirm("Delete this room and its transcript?") && socket.send("delete");
