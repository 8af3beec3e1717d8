// Keeps the end of the conversation in view, unless the reader has scrolled up.

import { byId } from "./dom.js";

const NEAR_PIXELS = 8;
const scroller = byId("scroller");
let following = true;
let lastTop = 0;

const isAtEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_PIXELS;

// Growth alone also leaves the end behind, so only a move upwards lets go of it.
function noteMove() {
  if (isAtEnd()) following = true;
  else if (scroller.scrollTop < lastTop) following = false;
  lastTop = scroller.scrollTop;
  byId("to-end").hidden = following || !byId("messages").children.length;
}

export function followEnd() {
  following = true;
  scroller.scrollTop = byId("messages").children.length ? scroller.scrollHeight : 0;
  lastTop = scroller.scrollTop;
  byId("to-end").hidden = true;
}

scroller.addEventListener("scroll", noteMove);
// Unfolding the thinking must not carry its start out of view.
scroller.addEventListener("click", (event) => event.target.matches("summary") && (following = false));
byId("to-end").addEventListener("click", followEnd);
const observer = new ResizeObserver(() => {
  if (scroller.scrollTop < lastTop) noteMove(); // its event may not have come yet
  if (following && byId("messages").children.length) followEnd();
});
for (const node of [scroller, byId("thread")]) observer.observe(node);
