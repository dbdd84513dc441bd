// Requests to the server, and what to do while it is unavailable.

import { byId, setText } from "./dom.js";
import { parseJson } from "./json.js";
import { currentToken, replaceToken } from "./sign-in.js";

const FIRST_RETRY_MS = 250;
const LAST_RETRY_MS = 4000;
const UNAVAILABLE_STATUSES = [502, 503, 504];

/** The server has refused a request, and would refuse it again. */
export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The server cannot be reached or is restarting. The request may or may not have taken effect. */
export class Unavailable extends Error {
  constructor() {
    super("The server cannot be reached. Try again in a moment.");
  }
}

export function sessionPath(session, rest = "") {
  return `sessions/${encodeURIComponent(session)}${rest}`;
}

/** Returns a successful response, having asked for the token if need be. A body makes it a POST. */
export async function fetchResponse(path, { body, headers, signal } = {}) {
  for (;;) {
    const token = currentToken();
    const options = { headers: { ...headers }, signal, cache: "no-store" };
    if (token) options.headers.Authorization = `Bearer ${token}`;
    if (body !== undefined) {
      options.method = "POST";
      options.headers["Content-Type"] = "application/json";
      options.body = JSON.stringify(body);
    }
    const response = await fetch(path, options).catch(throwUnavailable);
    if (response.ok) return response;
    // A read that is over a limit is waited out. A write is left to the user, who is told why.
    const mustWait = response.status === 429 && body === undefined;
    if (mustWait || UNAVAILABLE_STATUSES.includes(response.status)) throw new Unavailable();
    if (response.status !== 401) throw new Refused(response.status, await messageOf(response));
    await replaceToken(token);
  }
}

/** Returns the JSON of the response that `fetchResponse` gets. */
export async function request(path, options) {
  const response = await fetchResponse(path, options);
  return parseJson(await response.text().catch(throwUnavailable));
}

export function throwUnavailable() {
  throw new Unavailable();
}

async function messageOf(response) {
  const problem = await response.json().catch(() => null);
  return problem?.error?.message ?? `The server answered with status ${response.status}.`;
}

// The calls of `withRetries` that are waiting for the server to come back.
const stalled = new Set();

function showConnection() {
  setText(byId("connection"), stalled.size > 0 ? "The server cannot be reached. Reconnecting…" : "");
}

/** Repeats `attempt` for as long as the server is unavailable, and says so. It must be safe to repeat. */
export async function withRetries(attempt, signal) {
  const self = Symbol();
  try {
    for (let delay = FIRST_RETRY_MS; ; delay = Math.min(delay * 1.5, LAST_RETRY_MS)) {
      try {
        return await attempt();
      } catch (error) {
        signal?.throwIfAborted();
        if (!(error instanceof Unavailable)) throw error;
      }
      stalled.add(self);
      showConnection();
      // The random part keeps all of a server's clients from returning at the same instant.
      await sleep(delay * (0.5 + Math.random() / 2));
    }
  } finally {
    stalled.delete(self);
    showConnection();
  }
}

export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
