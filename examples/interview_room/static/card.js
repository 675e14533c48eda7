// Builds the recruiter's card for one question.

import { element } from "./dom.js";

// vivad counts code points, and a string's indexes count UTF-16 units. Marks may overlap.
// The rest of a quote's sentence is underlined with it, because it can reverse the quote.
export function marked(text, marks, source) {
  const characters = Array.from(text);
  const spans = marks.filter((mark) => mark.source === source);
  const quotes = spans.map(({ start, end }) => [start, end]);
  const sentences = spans.map(({ sentence_start, sentence_end }) => [sentence_start, sentence_end]);
  const edges = new Set([0, characters.length, ...quotes.flat(), ...sentences.flat()]);
  const cuts = [...edges].sort((a, b) => a - b);
  return cuts.slice(1).map((to, index) => {
    const from = cuts[index];
    const piece = characters.slice(from, to).join("");
    const isIn = ([start, end]) => start <= from && to <= end;
    const shown = quotes.some(isIn) ? element("mark", "", piece) : piece;
    return sentences.some(isIn) ? element("span", "sentence", shown) : shown;
  });
}

export function explain(problem, words) {
  return [words.problems[problem.kind], problem.detail].filter(Boolean).join(" ");
}

function paceLine(pace, words) {
  const facts = [words.seconds(pace.duration_s.toFixed(1)), words.rate(pace), words.pauses(pace.pauses)];
  if (pace.unread_s >= 0.1) facts.push(words.damaged(pace.unread_s.toFixed(1)));
  return element("p", "note pace", facts.join(" · "));
}

function figures({ frames, label_count, figures }, model, words) {
  let note = words.aboutFigures(model, frames);
  if (label_count > figures.length) note += ` ${words.otherModel(label_count)}`;
  const rows = figures.map(({ label, mean }) => element("li", "", `${label} ${mean.toFixed(2)}`));
  return element("details", "note", element("summary", "", words.figures), element("ul", "figures", ...rows), note);
}

function leftOutLine({ of, counts }, words) {
  const facts = Object.entries(counts).flatMap(([kind, count]) => (count ? [words.frames[kind](count)] : []));
  return element("p", "note left-out", words.leftOut(of, facts.join(", ")));
}

export function card(turn, index, view, words) {
  const doubts = [
    ...turn.gaps.map(({ cause, after }) => words.gap(words.gaps[cause], after)),
    ...turn.doubtful.map(words.doubtful),
    ...turn.background.map(words.background),
  ];
  if (turn.rejected_s) doubts.push(words.rejected(turn.rejected_s.toFixed(1)));
  const parts = [
    element("p", "note", words.progress(index + 1, view.questions)),
    element("h2", "text", turn.question),
    element("p", "text answer", ...marked(turn.text, turn.marks ?? [], "answer")),
    ...doubts.map((doubt) => element("p", "note doubt", doubt)),
  ];
  if (turn.pace) parts.push(paceLine(turn.pace, words));
  if (turn.expression) parts.push(figures(turn.expression, view.vision_model, words));
  if (turn.left_out) parts.push(leftOutLine(turn.left_out, words));
  for (const problem of turn.problems) parts.push(element("p", "problem", explain(problem, words)));
  return element("section", "card turn", ...parts);
}
