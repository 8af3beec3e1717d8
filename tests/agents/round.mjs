// A streamed round with a tool, and then a second question, through one of the AI SDK's providers.
// Arguments: the provider and the server's address. Prints what happened as JSON.

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, jsonSchema, stepCountIs, streamText, tool } from "ai";

globalThis.AI_SDK_LOG_WARNINGS = false; // it warns of unknown models on stdout

const [provider, url] = process.argv.slice(2);
const bodies = [];
const settings = {
  baseURL: `${url}/v1`,
  apiKey: "none",
  fetch: (address, options) => {
    bodies.push(JSON.parse(options.body));
    return fetch(address, options);
  },
};
const model = {
  responses: createOpenAI(settings)("parrot"),
  chat: createOpenAI(settings).chat("parrot"),
  messages: createAnthropic(settings)("parrot"),
}[provider];

const cities = [];
const weather = tool({
  inputSchema: jsonSchema({ type: "object", properties: { city: { type: "string" } } }),
  execute: ({ city }) => {
    cities.push(city);
    return "Rain";
  },
});
const common = { model, tools: { weather }, maxRetries: 0 };

const messages = [{ role: "user", content: "What is the weather?" }];
const first = streamText({ ...common, messages, stopWhen: stepCountIs(3) });
for await (const part of first.fullStream) {
  if (part.type === "error") throw part.error;
}
messages.push(...(await first.response).messages, { role: "user", content: "Say it again." });
const second = await generateText({ ...common, messages });

console.log(JSON.stringify({ cities, answers: [await first.text, second.text], bodies }));
