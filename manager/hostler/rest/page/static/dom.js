// All that comes from the server enters the page through these, as text. Only markdown.js takes markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export function button(label, onclick, className = "plain") {
  return Object.assign(element("button", className, label), { type: "button", onclick });
}

export const picture = (src, alt) => Object.assign(element("img", ""), { src, alt });

// Moves no node that is in its place, since that would take away its focus and selection.
export function setChildren(parent, nodes) {
  for (const child of [...parent.children]) if (!nodes.includes(child)) child.remove();
  nodes.forEach((node, position) => parent.children[position] === node || parent.insertBefore(node, parent.children[position] ?? null));
}

// Leaves unchanged text alone, so that a selection survives and a screen reader stays quiet.
export function setText(node, text, className = node.className) {
  if (node.textContent !== String(text)) node.textContent = text;
  node.className = className;
}

export function announce(text) {
  byId("announcement").replaceChildren(element("span", "", text)); // a new node, so a repeat is spoken too
}

export function markCurrent(link, isCurrent) {
  link.ariaCurrent = isCurrent ? "page" : null;
}

// A double click's second half would land on whatever the first has put there.
export const once = (action) => (event) => event.detail > 1 || action();

export function copyButton(label, getText) {
  const made = button("Copy", async () => {
    await copy(getText());
    made.focus();
    made.textContent = "Copied";
    announce("Copied");
    setTimeout(() => (made.textContent = "Copy"), 1500);
  });
  return Object.assign(made, { ariaLabel: label });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A phone reaches the server over plain HTTP, where browsers have no clipboard API.
  const box = document.body.appendChild(element("textarea", "unseen", text));
  box.select();
  document.execCommand("copy");
  box.remove();
}

export function formatBytes(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

export const formatClock = (milliseconds) => new Date(milliseconds).toLocaleTimeString(undefined, { hour12: false });

export const percent = (fraction) => (fraction === undefined ? "" : ` ${Math.round(100 * fraction)}%`);
