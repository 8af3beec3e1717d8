// Dictating, and hearing an answer. The controls show only where the server has a model for that.

import { call, explain, fetchJson } from "./api.js";
import { button, byId, setText } from "./dom.js";
import { modelThatCan } from "./picker.js";

let playing; // stops what is being said

export function listenButton(getText, complain) {
  const made = button("Listen", async () => {
    const wasPlaying = made.textContent !== "Listen";
    playing?.abort();
    if (wasPlaying) return;
    const { signal } = (playing = new AbortController());
    setText(made, "Silence");
    await say(getText(), signal).catch((error) => signal.aborted || complain(explain(error)));
    setText(made, "Listen");
  }, "plain listen");
  return made;
}

// A paragraph at a time, with the next on its way, so that a long answer begins at once.
async function say(text, signal) {
  const ask = async (input) => (await call("v1/audio/speech", { body: { model: modelThatCan("speak"), input }, signal })).blob();
  let heard = Promise.resolve();
  for (const paragraph of text.split(/\n\s*\n/).filter((each) => each.trim())) {
    const [sound] = await Promise.all([ask(paragraph), heard]);
    heard = play(sound, signal);
  }
  await heard;
}

function play(sound, signal) {
  const audio = new Audio(URL.createObjectURL(sound));
  return new Promise((resolve, reject) => {
    audio.onended = resolve;
    signal.addEventListener("abort", () => resolve(audio.pause()));
    if (signal.aborted) resolve();
    else audio.play().catch(reject);
  }).finally(() => URL.revokeObjectURL(audio.src));
}

export function setUpDictation({ insert, note }) {
  const control = byId("dictate");
  let recorder;
  let unheard; // a recording whose transcription has failed

  async function transcribe(recording) {
    const body = new FormData();
    body.set("model", modelThatCan("transcribe"));
    body.set("file", (unheard = recording));
    setText(control, "Writing…");
    try {
      const { text } = await fetchJson("v1/audio/transcriptions", { body });
      unheard = null;
      if (text.trim()) insert(text.trim());
      else note("No speech was heard.");
    } catch (error) {
      note(`${explain(error)} The recording is kept: press Dictate to send it again.`);
    }
    setText(control, "Dictate");
  }

  control.addEventListener("click", async () => {
    if (recorder?.state === "recording") return recorder.stop();
    if (control.textContent !== "Dictate") return;
    note("");
    if (unheard && confirm("Send the last recording again?")) return transcribe(unheard);
    if (!navigator.mediaDevices) return note("Browsers give the microphone only to localhost or HTTPS.");
    try {
      const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
      recorder = new MediaRecorder(stream);
      recorder.ondataavailable = ({ data }) => {
        for (const track of stream.getTracks()) track.stop();
        transcribe(data);
      };
      recorder.start();
      setText(control, "Done speaking");
    } catch (error) {
      note(`The microphone cannot be used (${error.name}). Allow it for this page, and try again.`);
    }
  });
}
