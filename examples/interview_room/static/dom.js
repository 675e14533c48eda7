// Text reaches the pages only as text nodes, never as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// An unchanged text is left alone, so that a screen reader does not say it again.
export function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

// Also fills each element that names its words with `data-words`.
export function setLanguage(language, title, words = {}) {
  document.documentElement.lang = language;
  if (document.title !== title) document.title = title;
  setText("title", title);
  for (const node of document.querySelectorAll("[data-words]")) {
    if (node.textContent !== words[node.dataset.words]) node.textContent = words[node.dataset.words];
  }
}

export function time(date, language) {
  return date.toLocaleString(language, { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });
}
