// Calls to the server. Paths are relative, so that the page works under a proxy's prefix.
//
// A browser has six connections to a server for all its tabs together. So only an answer
// holds one, and everything else is polled.

const [CHAT_KEY, ADMIN_KEY] = ["hostler-key", "hostler-admin-key"];
const kept = (name) => sessionStorage.getItem(name) ?? localStorage.getItem(name);
const keyNameFor = (path) => (/^(page\/)?admin\//.test(path) ? ADMIN_KEY : CHAT_KEY);
const keyChannel = new BroadcastChannel("hostler-keys");

export class ApiError extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }

  get needsKey() {
    return this.code === "unauthenticated" || this.code === "forbidden";
  }
}

export function keepKey(path, key, forGood) {
  const name = keyNameFor(path);
  sessionStorage.setItem(name, key);
  if (forGood) localStorage.setItem(name, key);
  else localStorage.removeItem(name);
}

export const anyKey = () => kept(CHAT_KEY) ?? kept(ADMIN_KEY);

function forgetHere() {
  for (const storage of [sessionStorage, localStorage]) {
    for (const name of [CHAT_KEY, ADMIN_KEY]) storage.removeItem(name);
  }
}

export function forgetKeys() {
  forgetHere();
  keyChannel.postMessage("forget");
}

export function whenKeysAreForgottenElsewhere(listener) {
  keyChannel.onmessage = () => (forgetHere(), listener());
}

export async function call(path, { body, signal, headers, key } = {}) {
  key ??= kept(keyNameFor(path)) ?? anyKey();
  const isJson = !(body instanceof FormData);
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { ...(isJson && { "Content-Type": "application/json" }), ...(key && { Authorization: `Bearer ${key}` }), ...headers },
    // Half of a surrogate pair, as a cut paste can leave, is no JSON.
    body: body && isJson ? JSON.stringify(body, (_, value) => value?.toWellFormed?.() ?? value) : body,
    cache: "no-store", // or the browser would make one tab's call wait for another's
    signal,
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  throw new ApiError(reply.error ?? { message: `The server answered ${response.status}.` });
}

export const fetchJson = async (path, options) => (await call(path, options)).json();

export function explain(error) {
  if (error instanceof ApiError) return error.message;
  return "The connection to the server was lost. Check that hostler serve is running, and try again.";
}

// Yields the lines that have arrived together, so that a burst costs one redraw.
export async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield lines.filter(Boolean);
  }
}

export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

// getRandomValues, unlike randomUUID, also works over plain HTTP.
export const newId = () => [...crypto.getRandomValues(new Uint32Array(3))].map((n) => n.toString(36)).join("");
