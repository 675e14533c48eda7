// The form that opens a room.

import { $, setText } from "./dom.js";

let sample = "";

async function offerSample() {
  const text = await (await fetch(`/samples/${$("language").value}`)).text();
  if ($("resume").value === sample) $("resume").value = sample = text;
}

async function create() {
  const response = await fetch("/rooms", {
    method: "POST",
    headers: { Authorization: `Bearer ${location.hash.slice(1)}` },
    body: JSON.stringify({
      resume: $("resume").value,
      language: $("language").value,
      questions: $("questions").valueAsNumber,
    }),
  });
  if (response.ok) location.assign(`/recruiter#${(await response.json()).recruiter_key}`);
  else setText("problem", await response.text());
}

$("language").onchange = offerSample;
$("form").onsubmit = (event) => {
  event.preventDefault();
  create().catch(() => setText("problem", "The backend cannot be reached."));
};
offerSample();
