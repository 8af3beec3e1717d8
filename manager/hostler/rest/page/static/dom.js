// All that comes from the server enters the page through these, as text and never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// Leaves unchanged text alone, so that a selection survives and a screen reader stays quiet.
export function setText(node, text, className = node.className) {
  if (node.textContent !== String(text)) node.textContent = text;
  node.className = className;
}

export function appendAndFollow(box, ...children) {
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  box.append(...children);
  if (atEnd) box.scrollTop = box.scrollHeight;
}
