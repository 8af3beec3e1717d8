// Calls to the server. Paths are relative, so that the page works under a proxy's prefix.

export class ApiError extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

// The key lasts as long as the tab, and never goes into a URL.
export const setKey = (key) => sessionStorage.setItem("hostler-key", key);

export async function call(path, body, signal) {
  const key = sessionStorage.getItem("hostler-key");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  throw new ApiError(reply.error ?? { message: `The server answered ${response.status}.` });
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
