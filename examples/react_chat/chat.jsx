import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  getToolName,
  isToolUIPart,
  lastAssistantMessageIsCompleteWithApprovalResponses,
} from "ai";
import { useState } from "react";
import { createRoot } from "react-dom/client";

// The chat's id is its thread's. It is kept in the address, so that a reload finds the thread.
location.hash ||= crypto.randomUUID();
const id = location.hash.slice(1);
addEventListener("hashchange", () => location.hash.slice(1) !== id && location.reload());

function Chat({ saved }) {
  const [draft, setDraft] = useState("");
  const { messages, status, error, sendMessage, regenerate, addToolApprovalResponse } = useChat({
    id,
    messages: saved.messages,
    resume: saved.turn !== null,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
    transport: new DefaultChatTransport({
      api: "ai-sdk?version=7",
      // Naming the turn gets its reply even if it has ended since the messages were read.
      prepareReconnectToStreamRequest: () => ({
        api: `ai-sdk/${id}/stream?version=7&turn=${saved.turn}`,
      }),
    }),
  });
  const isBusy = status === "submitted" || status === "streaming";

  function submit(event) {
    event.preventDefault();
    if (isBusy || !draft.trim()) return;
    sendMessage({ text: draft });
    setDraft("");
  }

  // The `stop` of `useChat` only closes the connection, and the run would go on.
  const stop = () => fetch(`threads/${id}/cancel`, { method: "POST" });

  return (
    <>
      {messages.map((message) => (
        <article key={message.id} className={message.role}>
          {message.parts.map((part, number) => (
            <Part key={number} part={part} answer={addToolApprovalResponse} />
          ))}
        </article>
      ))}
      {error && <p role="alert">{error.message}</p>}
      <form onSubmit={submit}>
        <input aria-label="Message" value={draft} onChange={(e) => setDraft(e.target.value)} />
        <button disabled={isBusy}>Send</button>
        <button type="button" disabled={!isBusy} onClick={stop}>
          Stop
        </button>
        <button type="button" disabled={isBusy || !messages.length} onClick={() => regenerate()}>
          Regenerate
        </button>
      </form>
    </>
  );
}

function Part({ part, answer }) {
  if (part.type === "text") return <div>{part.text}</div>;
  if (!isToolUIPart(part)) return null;
  const decide = (approved) => () => answer({ id: part.approval.id, approved });
  return (
    <div className="call">
      <code>
        {getToolName(part)} {JSON.stringify(part.input)}
      </code>
      {part.state === "approval-requested" && (
        <div>
          <button onClick={decide(true)}>Approve</button>{" "}
          <button onClick={decide(false)}>Reject</button>
        </div>
      )}
      {part.state === "output-available" && <div>{String(part.output)}</div>}
      {part.state === "output-denied" && <div>Rejected.</div>}
      {part.state === "output-error" && <div>{part.errorText}</div>}
    </div>
  );
}

fetch(`ai-sdk/${id}`)
  .then((response) => response.json())
  .then((saved) => createRoot(document.getElementById("chat")).render(<Chat saved={saved} />));
