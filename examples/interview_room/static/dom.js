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
