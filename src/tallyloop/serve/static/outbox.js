// Holds each message from when it is sent until it shows in the history.
//
// A message is saved with its key before it is posted. The server stores a key once, so the post can
// be repeated after an outage or a reload until it is acknowledged.

import { request, sessionPath, withRetries } from "./api.js";
import { load, save } from "./storage.js";

export function randomId() {
  // `crypto.randomUUID` exists only on HTTPS and localhost.
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Dispatches "change" when its entries change. */
export class Outbox extends EventTarget {
  /** Each has `session` and `message`, and later the `submission`'s id or else a `problem`. */
  #entries = load("outbox", []);
  #isPosting = false;

  of(session) {
    return this.#entries.filter((entry) => entry.session === session);
  }

  send(session, message) {
    this.#entries.push({ session, message: { ...message, key: randomId() } });
    this.#changed();
    this.post();
  }

  /** Posts a refused message again. It keeps its key, since a failing server may have stored it. */
  resend(entry) {
    entry.problem = null;
    this.#changed();
    this.post();
  }

  remove(entry) {
    this.#entries = this.#entries.filter((other) => other !== entry);
    this.#changed();
  }

  /** Posts what is unacknowledged, one at a time so that messages keep their order. */
  async post() {
    if (this.#isPosting) return;
    this.#isPosting = true;
    for (let entry = this.#next(); entry; entry = this.#next()) {
      try {
        const path = sessionPath(entry.session, "/messages");
        entry.submission = (await withRetries(() => request(path, { body: entry.message }))).id;
      } catch (error) {
        entry.problem = error.message;
      }
      this.#changed();
    }
    this.#isPosting = false;
  }

  #next() {
    return this.#entries.find((entry) => !entry.submission && !entry.problem);
  }

  #changed() {
    save("outbox", this.#entries.length > 0 ? this.#entries : null);
    this.dispatchEvent(new Event("change"));
  }
}
