// The reference run on the Vercel AI SDK. For each line of input, a number of seconds, it runs for
// that much CPU time and prints the CPU seconds of one run.
import assert from "node:assert";
import { createInterface } from "node:readline";
import { ToolLoopAgent, tool } from "ai";
import { z } from "zod";

const PROMPT = "What is the weather in Oslo? Write to ada@example.com.";
const ANSWER = "It is sunny.";
const usage = { inputTokens: { total: 50 }, outputTokens: { total: 10 } };
const done = { modelCalls: 0, toolCalls: 0 };

// The SDK's own mock keeps every request, which would charge it for a growing heap.
const model = {
  specificationVersion: "v4",
  provider: "in-process",
  modelId: "model",
  supportedUrls: {},
  async doGenerate({ prompt }) {
    done.modelCalls++;
    const call = { type: "tool-call", toolCallId: "c", toolName: "weather", input: '{"city":"Oslo"}' };
    const [part, unified] =
      prompt.at(-1).role === "tool" ? [{ type: "text", text: ANSWER }, "stop"] : [call, "tool-calls"];
    return { content: [part], finishReason: { unified }, usage, warnings: [] };
  },
};
const weather = tool({
  description: "Today's weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  async execute() {
    done.toolCalls++;
    return "sunny";
  },
});
const agent = new ToolLoopAgent({ model, tools: { weather } });
const run = async () => (await agent.generate({ prompt: PROMPT })).text;

function cpu() {
  const { user, system } = process.cpuUsage();
  return (user + system) / 1e6;
}

assert.equal(await run(), ANSWER);
assert.deepEqual(done, { modelCalls: 2, toolCalls: 1 });
for (let n = 0; n < 15_000; n++) await run(); // The compiler takes thousands of runs to settle.
console.log(process.version);
for await (const seconds of createInterface({ input: process.stdin })) {
  const start = cpu();
  let runs = 0;
  for (; cpu() - start < Number(seconds); runs += 20) for (let n = 0; n < 20; n++) await run();
  console.log((cpu() - start) / runs);
}
