import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";
import { HttpAgent } from "@ag-ui/client";
import { cancel, first, locate, release, said, second, thread, until } from "./server.js";

// The client warns of each field that it strips, and of each event that it cannot place.
const warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));
test.afterEach(() => assert.deepEqual(warnings.splice(0), []));

class Client extends HttpAgent {
  events = [];

  constructor(threadId = randomUUID(), base = first) {
    super({ url: `${base}/ag-ui`, threadId });
    this.subscribe({ onEvent: ({ event }) => void this.events.push(event) });
  }

  say(content, options) {
    this.addMessage({ id: randomUUID(), role: "user", content });
    return this.runAgent(options);
  }

  answer(payload, interruptId = this.pendingInterrupts[0].id) {
    return this.runAgent({ resume: [{ interruptId, status: "resolved", payload }] });
  }

  last = () => this.events.at(-1);
  texts = () => this.messages.map((one) => one.content ?? "");
}

async function chatAbout(content, options) {
  const client = new Client();
  await client.say(content, options);
  return client;
}

test("a chat with a tool", async () => {
  const client = await chatAbout("weather");
  const turn = ["weather", "Look it up.", "", '{"sky":"rain"}', 'Result: {"sky":"rain"}'];
  await client.say("weather");
  assert.deepEqual(client.texts(), [...turn, ...turn]);
  assert.deepEqual(JSON.parse(client.messages[7].toolCalls[0].function.arguments), { city: "Oslo" });
  assert.ok(client.events.some((one) => one.name === "progress" && one.value === "asking"));
  const page = new Client(client.threadId, second);
  await page.runAgent();
  assert.deepEqual(page.texts(), client.texts());
});

test("approve, twice", async () => {
  const client = await chatAbout("pay");
  const [question] = client.pendingInterrupts;
  assert.equal(question.toolCallId, client.messages[1].toolCalls[0].id);
  for (const _ of [1, 2]) {
    await client.answer({ approved: true }, question.id);
    assert.deepEqual(client.texts(), ["pay", "", "Paid 5", "Result: Paid 5"]);
  }
  assert.equal((await said(client.threadId)).length, 4);
});

test("reject, after answers that are refused", async () => {
  const client = await chatAbout("pay");
  for (const bad of ["yes", { approved: true, editedArgs: { amount: 500 } }]) {
    await client.answer(bad);
    assert.deepEqual([client.last().type, client.last().code], ["RUN_ERROR", "422"]);
  }
  await client.answer({ approved: false, reason: "Too much." });
  assert.match(client.texts().at(-1), /declined.*Too much/);
});

test("a cancelled approval is a rejection", async () => {
  const client = await chatAbout("pay");
  const resume = [{ interruptId: client.pendingInterrupts[0].id, status: "cancelled" }];
  await client.runAgent({ resume });
  assert.match(client.texts().at(-1), /declined/);
});

test("a subagent and its approval", async () => {
  const client = await chatAbout("delegate");
  const started = client.events.find((one) => one.type === "SUBAGENT_STARTED");
  assert.equal(started.parentToolCallId, client.messages[1].toolCalls[0].id);
  await client.answer({ approved: true });
  const of = (one) => Boolean(one.subagentRunId);
  assert.equal(client.messages.findLast(of).content, "Result: Paid 5");
  assert.deepEqual(
    client.messages.filter((one) => !of(one)).map((one) => one.content ?? ""),
    ["delegate", "", "Result: Paid 5", "Result: Result: Paid 5"],
  );
});

test("a question of a tool", async () => {
  const client = await chatAbout("ask");
  assert.equal(client.pendingInterrupts[0].message, "Which size?");
  await client.answer("large");
  assert.equal(client.texts().at(-1), "Result: large");
});

test("a client's tool", async () => {
  const client = new Client();
  const tools = [{ name: "locate", ...locate }];
  for (const content of ["Oslo", "Rome"]) {
    await client.say("locate", { tools });
    const [toolCallId] = client.last().outcome.pendingToolCallIds;
    client.addMessage({ id: randomUUID(), role: "tool", toolCallId, content });
    await client.runAgent({ tools });
    assert.deepEqual(client.texts().slice(-4), ["locate", "", content, `Result: ${content}`]);
  }
});

test("a retry withdraws text", async () => {
  const client = await chatAbout("flaky");
  assert.ok(client.events.some((one) => one.delta === "Wrong. "));
  assert.deepEqual(client.texts(), ["flaky", "Right."]);
});

test("files go both ways", async () => {
  const source = { type: "data", value: "aGk=", mimeType: "text/plain" };
  const file = { type: "document", source, metadata: { filename: "a.txt" } };
  const client = await chatAbout([file, { type: "text", text: "draw" }]);
  assert.equal(client.messages[2].content[0].source.value, "cG5n");
  const page = new Client(client.threadId, second);
  await page.runAgent();
  assert.deepEqual(page.messages[0].content[0], file);
});

test("editing and regenerating, and a request that is sent twice", async () => {
  const client = await chatAbout("one");
  await client.say("two");
  for (const _ of [1, 2]) {
    client.setMessages(client.messages.slice(0, 3));
    await client.runAgent({ runId: "again" });
    assert.deepEqual(await said(client.threadId), ["one", "1: one", "two", "3: two"]);
    assert.deepEqual(client.texts(), ["one", "1: one", "two", "3: two"]);
  }
  client.setMessages([{ ...client.messages[0], content: "uno" }]);
  await client.runAgent();
  assert.deepEqual(await said(client.threadId), ["uno", "1: uno"]);
});

test("a failure quotes nothing", async () => {
  assert.equal((await chatAbout("fail")).last().message, "Internal Server Error");
});

test("stop, through another replica", async () => {
  const client = new Client();
  const run = client.say("halt");
  await until(() => client.texts().includes("Begun "));
  assert.deepEqual(await cancel(client.threadId), { cancelled: true });
  await run;
  assert.equal(client.last().outcome.type, "cancelled");
  assert.equal((await thread(client.threadId)).status, "cancelled");
});

test("re-attaching through a second replica", async () => {
  const client = await chatAbout("pay, then halt");
  const run = client.answer({ approved: true }).catch(() => {});
  await until(() => client.texts().includes("Begun "));
  client.abortRun();
  await run;
  const page = new Client(client.threadId, second);
  const resumed = page.runAgent();
  await until(() => page.texts().includes("Begun "));
  await release(client.threadId);
  await resumed;
  assert.deepEqual(page.texts(), ["pay, then halt", "", "Paid 5", "Begun and ended."]);
});
