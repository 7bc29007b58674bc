// A tool loop in the Vercel AI SDK: node ai_sdk.mjs URL MODEL PROVIDER whole|streamed TASK
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, name, provider, way, prompt] = process.argv.slice(2);
const create = provider === "anthropic" ? createAnthropic : createOpenAI;
const execute = async ({ word }) => `The glossary spells it ${[...word].reverse().join("")}.`;
const result = await (way === "streamed" ? streamText : generateText)({
  model: create({ baseURL: `${url}/v1`, apiKey: "none" })(name),
  providerOptions: provider === "stateless" ? { openai: { store: false } } : {},
  tools: { look_up: tool({ inputSchema: z.object({ word: z.string() }), execute }) },
  stopWhen: stepCountIs(2),
  maxOutputTokens: 500,
  maxRetries: 0,
  prompt,
});
console.log(await result.text);
