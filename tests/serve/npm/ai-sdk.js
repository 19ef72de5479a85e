import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";
import { cancel, first, locate, release, said, second, thread, until } from "./server.js";

const version = Number(process.env.AI_VERSION);
const ai = await import(`ai${version}`);

/** What `useChat` wraps, with its state in plain fields. */
class Chat extends ai.AbstractChat {
  constructor({ id = randomUUID(), base = first, messages = [], body, ...options } = {}) {
    const state = {
      status: "ready",
      messages,
      snapshot: (one) => structuredClone(one),
      pushMessage: (one) => (state.messages = [...state.messages, structuredClone(one)]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (n, one) => (state.messages = state.messages.with(n, structuredClone(one))),
    };
    super({
      id,
      state,
      transport: new ai.DefaultChatTransport({ api: `${base}/ai-sdk?version=${version}`, body }),
      sendAutomaticallyWhen: (chat) =>
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) ||
        ai.lastAssistantMessageIsCompleteWithToolCalls(chat),
      ...options,
    });
  }

  static async load(id) {
    const { messages } = await (await fetch(`${second}/ai-sdk/${id}`)).json();
    await ai.validateUIMessages({ messages });
    return new Chat({ id, base: second, messages });
  }

  parts = (type) => this.lastMessage.parts.filter((part) => part.type === type);
  text = () => this.parts("text").map((part) => part.text).join("");

  async reaches(text) {
    await until(() => this.error || (this.status === "ready" && this.text().includes(text)));
    assert.ifError(this.error);
  }

  async decide(approved, reason) {
    const [part] = this.parts("tool-pay");
    assert.equal(part.state, "approval-requested");
    await this.addToolApprovalResponse({ id: part.approval.id, approved, reason });
  }
}

async function chatAbout(text, options) {
  const chat = new Chat(options);
  await chat.sendMessage({ text });
  assert.ifError(chat.error);
  return chat;
}

test("a chat with a tool", async () => {
  const data = [];
  const onToolCall = () => assert.fail("The server runs its own tools.");
  const chat = await chatAbout("weather", { onToolCall, onData: (part) => data.push(part) });
  const [call] = chat.parts("tool-weather");
  assert.deepEqual([call.input, call.output], [{ city: "Oslo" }, { sky: "rain" }]);
  assert.equal(chat.parts("reasoning")[0].text, "Look it up.");
  assert.deepEqual(data.map((part) => part.data), ["asking"]);
  await chat.sendMessage({ text: "thanks" });
  assert.equal(chat.text(), "5: thanks");
  const shape = ({ messages }) => messages.map((one) => [one.id, one.parts.map((p) => p.type)]);
  assert.deepEqual(shape(await Chat.load(chat.id)), shape(chat));
});

test("approve, also in a second tab", async () => {
  const chat = await chatAbout("pay");
  const tab = await Chat.load(chat.id);
  for (const one of [chat, tab]) {
    await one.decide(true);
    await one.reaches("Result");
    assert.equal(one.text(), "Result: Paid 5");
    assert.equal(one.parts("tool-pay")[0].output, "Paid 5");
    assert.equal(one.messages.length, 2);
  }
  assert.equal((await said(chat.id)).length, 4);
});

test("reject", async () => {
  const chat = await chatAbout("pay");
  await chat.decide(false, "Too much.");
  await chat.reaches("Too much.");
  for (const one of [chat, await Chat.load(chat.id)]) {
    assert.equal(one.parts("tool-pay")[0].state, "output-denied");
  }
});

test("a new message passes an approval by", async () => {
  const chat = await chatAbout("pay");
  await chat.sendMessage({ text: "never mind" });
  assert.equal(chat.text(), "4: never mind");
  assert.ok(!(await said(chat.id)).includes("Paid 5"));
});

test("a subagent's approval", async () => {
  const data = [];
  const chat = await chatAbout("delegate", { onData: (part) => data.push(part.type) });
  await chat.decide(true);
  await chat.reaches("Result: Result: Paid 5");
  assert.ok(data.includes("data-subagent"));
  assert.equal(chat.parts("tool-clerk")[0].output, "Result: Paid 5");
  assert.equal(chat.parts("tool-pay")[0].state, "output-available");
});

test("a question of a tool", async () => {
  const chat = await chatAbout("ask");
  const [{ data }] = chat.parts("data-question");
  assert.equal(data.payload, "Which size?");
  await chat.sendMessage(undefined, { body: { answers: { [data.id]: "large" } } });
  await chat.reaches("Result: large");
});

test("a client's tool", async () => {
  const inputs = [];
  const onToolCall = ({ toolCall: { toolCallId, input } }) => {
    inputs.push(input);
    chat.addToolOutput({ tool: "locate", toolCallId, output: { city: "Oslo" } });
  };
  const chat = new Chat({ body: { tools: { locate } }, onToolCall });
  for (const _ of [1, 2]) {
    await chat.sendMessage({ text: "locate" });
    await chat.reaches('Result: {"city":"Oslo"}');
  }
  assert.deepEqual(inputs, [{ run: "fast" }, { run: "fast" }]);
});

test("a retry withdraws text", async () => {
  const chat = await chatAbout("flaky");
  const notice = "Wrong. \n\n[The text above was withdrawn.]\n\n";
  assert.equal(chat.text(), version >= 7 ? "Right." : `${notice}Right.`);
});

test("files go both ways", async () => {
  const chat = new Chat();
  const file = { type: "file", mediaType: "text/plain", url: "data:text/plain;base64,aGk=" };
  await chat.sendMessage({ text: "draw", files: [{ ...file, filename: "a.txt" }] });
  assert.equal(chat.parts("file")[0].url, "data:image/png;base64,cG5n");
  assert.deepEqual((await Chat.load(chat.id)).messages[0].parts[0], { ...file, filename: "a.txt" });
});

test("editing and regenerating", async () => {
  const chat = await chatAbout("one");
  await chat.sendMessage({ text: "two" });
  await chat.regenerate();
  assert.deepEqual(await said(chat.id), ["one", "1: one", "two", "3: two"]);
  await chat.sendMessage({ text: "uno", messageId: chat.messages[0].id });
  assert.deepEqual(await said(chat.id), ["uno", "1: uno"]);
  assert.deepEqual([chat.messages.length, chat.text()], [2, "1: uno"]);
});

test("a failure quotes nothing", async () => {
  const chat = new Chat();
  await chat.sendMessage({ text: "fail" });
  assert.equal(chat.error.message, "Internal Server Error");
});

test("stop, through another replica", async () => {
  const chat = await chatAbout("pay, then halt");
  await chat.decide(true);
  await until(() => chat.text() === "Begun ");
  assert.deepEqual(await cancel(chat.id), { cancelled: true });
  await chat.reaches("Begun");
  assert.equal(chat.lastMessage.metadata.status, "cancelled");
  assert.equal((await thread(chat.id)).status, "cancelled");
});

test("re-attaching through a second replica", async () => {
  const chat = await chatAbout("pay, then halt");
  await chat.decide(true);
  await until(() => chat.text() === "Begun ");
  await chat.stop();
  const page = await Chat.load(chat.id);
  const resumed = page.resumeStream();
  await until(() => page.text() === "Begun ");
  await release(chat.id);
  await resumed;
  assert.ifError(page.error);
  assert.deepEqual([page.messages.length, page.text()], [2, "Begun and ended."]);
  assert.equal(page.parts("tool-pay")[0].output, "Paid 5");
  await page.resumeStream();
  assert.deepEqual([page.status, page.messages.length], ["ready", 2]);
});
