// Finding a model: suggestions that suit this machine, and a search of well-known ones and the Hub.

import { explain, fetchJson } from "./api.js";
import { button, byId, element, formatBytes, setText } from "./dom.js";
import { startJob } from "./jobs.js";

let latest; // the search whose results are to be shown
let hasResults = false;

export function placeFinder(place) {
  if (byId("finder").parentNode !== place) place.append(byId("finder"));
  byId("finder").hidden = false;
}

export function suggestIfShown() {
  if (!hasResults && !latest && byId("finder").checkVisibility()) search({});
}

async function search(query) {
  latest = query;
  if (query.word) setText(byId("found-note"), "Searching…", "quiet");
  try {
    const { models, note } = await fetchJson(`page/admin/search?${new URLSearchParams(query)}`);
    if (latest !== query) return;
    const hadFocus = document.activeElement === byId("show-all");
    byId("found").replaceChildren(...models.map(describe));
    byId("show-all").hidden = Boolean(query.all);
    if (hadFocus) byId("found").querySelector("button")?.focus();
    setText(byId("found-note"), note, "quiet");
    hasResults = true;
  } catch (error) {
    setText(byId("found-note"), error.needsKey ? "Getting a model needs the admin key. Enter it under Models." : explain(error), "failed");
  }
  if (latest === query) latest = null;
}

function describe({ name, abilities, size_bytes, licence, fits, why }) {
  const facts = [abilities.join(", "), size_bytes && `about ${formatBytes(size_bytes)}`, licence].filter(Boolean);
  const about = element("div", "", element("b", "", name), element("p", "quiet", facts.join(" · ")), element("p", fits === false ? "failed" : "quiet", why));
  const get = Object.assign(button("Get", () => startJob("pull", name), ""), { ariaLabel: `Get ${name}` });
  return element("li", "row", about, ...(fits === false ? [] : [get]));
}

// People paste the address of a model's page.
const typed = () => byId("find-word").value.trim().replace(/^(https?:\/\/)?(www\.)?(huggingface|hf)\.co\/|\/$/g, "");

byId("find-form").addEventListener("submit", (event) => {
  event.preventDefault();
  search(typed() ? { word: typed() } : {});
});
byId("show-all").addEventListener("click", () => search({ all: true }));
