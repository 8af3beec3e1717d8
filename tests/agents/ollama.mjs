import { Ollama } from "ollama";

const client = new Ollama({ host: process.env.OLLAMA_HOST });
const messages = [{ role: "user", content: "Weather in Oslo?" }];
const parameters = { type: "object", properties: { city: { type: "string" } } };
const tools = [{ type: "function", function: { name: "weather", description: "Look it up", parameters } }];

let streamed = "";
for await (const part of await client.chat({ model: "parrot", messages, stream: true })) {
  streamed += part.message.content;
}
const whole = await client.chat({ model: "parrot", messages });
const called = await client.chat({ model: "parrot-caller", messages, tools });
const embedded = await client.embed({ model: "embedder", input: "a cat" });
console.log(
  JSON.stringify([whole.message.content, streamed, called.message.tool_calls[0].function.arguments, embedded.embeddings[0].length]),
);
