// Drives the Vercel AI SDK's own Chat class, as `useChat` does, in either major version.
import * as ai6 from "ai6";
import * as ai7 from "ai7";
import { answer } from "./commands.mjs";

const VERSIONS = { 6: ai6, 7: ai7 };
// A client that posts by itself more often than this is in a loop.
const MAX_REQUESTS = 12;
const clients = new Map();

function open({ client, version, api, id, messages = [], tools = {}, options = {} }) {
  const ai = VERSIONS[version];
  const seen = { requests: 0, toolCalls: [], finishReason: null };
  const state = {
    status: "ready",
    error: undefined,
    messages,
    snapshot: (value) => structuredClone(value),
    pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
    popMessage: () => (state.messages = state.messages.slice(0, -1)),
    replaceMessage: (index, message) =>
      (state.messages = state.messages.with(index, structuredClone(message))),
  };
  const chat = new (class extends ai.AbstractChat {})({
    id,
    state,
    transport: new ai.DefaultChatTransport({
      api,
      fetch: (...request) => {
        if (++seen.requests > MAX_REQUESTS) throw new Error("The client is in a loop.");
        return fetch(...request);
      },
    }),
    sendAutomaticallyWhen: (options) =>
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(options) ||
      ai.lastAssistantMessageIsCompleteWithToolCalls(options),
    onToolCall: ({ toolCall: { toolName, toolCallId } }) => {
      seen.toolCalls.push(toolName);
      if (toolName in tools) chat.addToolOutput({ tool: toolName, toolCallId, ...tools[toolName] });
    },
    onFinish: ({ finishReason }) => (seen.finishReason = finishReason ?? null),
    ...options,
  });
  clients.set(client, { ai, chat, seen, work: null });
}

// Opens a chat with the options that `code` gives to `useChat`, in the form `const chat = ...`.
async function openAsWritten({ client, version, id, code }) {
  const names = { ...VERSIONS[version], id, messages: [], useChat: (options) => options };
  const run = new Function(...Object.keys(names), `${code}\nreturn chat;`);
  const { messages, resume, ...options } = run(...Object.values(names));
  open({ client, version, id, messages, options });
  if (resume) await clients.get(client).chat.resumeStream();
}

const tick = () => new Promise((resolve) => setTimeout(resolve, 2));
const isBusy = (chat) => chat.status === "submitted" || chat.status === "streaming";

// Calls a method of the chat, without waiting for its request to end.
function begin({ client, method, argument }) {
  const opened = clients.get(client);
  opened.work = opened.chat[method](argument ?? undefined);
}

// Waits until a stream has shown some text, or with none given, until the client is idle.
async function settle({ client, text }) {
  const { chat, seen, work } = clients.get(client);
  if (text) {
    const shows = () => chat.lastMessage?.parts.some((part) => part.text === text);
    while (!(shows() && chat.status === "streaming") && !chat.error) await tick();
  } else {
    await work;
    // An automatic request starts in a microtask, so it has begun before a timer fires.
    do await tick();
    while (isBusy(chat));
  }
  return { ...seen, status: chat.status, error: chat.error?.message ?? null, messages: chat.messages };
}

async function validate({ client, messages }) {
  await clients.get(client).ai.validateUIMessages({ messages });
}

await answer({ open, openAsWritten, begin, settle, validate });
