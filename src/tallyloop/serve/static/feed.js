// Reads a session's transcript, and then its events as they come, across any number of outages.

import {
  Refused,
  Unavailable,
  fetchResponse,
  request,
  sessionPath,
  sleep,
  throwUnavailable,
  withRetries,
} from "./api.js";
import { parseJson } from "./json.js";

// The server sends a keep-alive every 45 seconds, so a stream this silent has died unnoticed.
const SILENCE_MS = 60_000;
const FIRST_REOPEN_MS = 100;
const LAST_REOPEN_MS = 2000;

/**
 * Follows a session until `signal` aborts.
 *
 * `onSnapshot` gets all that is stored, at first and whenever the history has been rewritten.
 * `onEvent` gets each event after that. A session that `isNew` is followed from its start instead,
 * since a snapshot would lack what its sub-agents have done by now. This throws `Refused` if there
 * is no such session.
 */
export async function follow(session, { isNew, onSnapshot, onEvent, signal }) {
  for (let needsSnapshot = !isNew; ; needsSnapshot = true) {
    let lastId = "";
    if (needsSnapshot) {
      const path = sessionPath(session, "?events=true");
      const snapshot = await withRetries(() => request(path, { signal }), signal);
      signal.throwIfAborted();
      onSnapshot(snapshot);
      lastId = snapshot.last_event_id;
    }
    let hasAdvanced = false;
    try {
      for await (const event of eventsAfter(session, lastId, signal)) {
        signal.throwIfAborted();
        hasAdvanced = true;
        if (event.type !== "history_changed") onEvent(event);
        else if (!event.subagent) break;
      }
    } catch (error) {
      // The server no longer knows our place, as when its store was restored from a backup.
      if (!(error instanceof Refused && error.status === 422)) throw error;
      if (!hasAdvanced) await sleep(LAST_REOPEN_MS);
    }
  }
}

async function* eventsAfter(session, lastId, signal) {
  // A server that keeps ending the stream with nothing in it is asked less and less often.
  for (let delay = FIRST_REOPEN_MS; ; delay = Math.min(delay * 2, LAST_REOPEN_MS)) {
    await untilVisible();
    // A browser has only six connections to a server, so a tab that is out of sight gives up its own.
    const connection = new AbortController();
    document.addEventListener("visibilitychange", () => connection.abort(), { signal: connection.signal });
    const options = {
      headers: { "Last-Event-ID": lastId },
      signal: AbortSignal.any([signal, connection.signal]),
    };
    try {
      const open = () => fetchResponse(sessionPath(session, "/events"), options);
      const response = await withRetries(open, options.signal);
      for await (const data of readData(response, () => connection.abort())) {
        const event = parseJson(data);
        lastId = event.id;
        delay = FIRST_REOPEN_MS;
        yield event;
      }
    } catch (error) {
      signal.throwIfAborted();
      if (!(error instanceof Unavailable || connection.signal.aborted)) throw error;
    } finally {
      connection.abort();
    }
    if (!document.hidden) await sleep(delay);
  }
}

async function untilVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/** Yields the data of each server-sent event, which this server always puts on one line. */
async function* readData(response, onSilence) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const timer = setTimeout(onSilence, SILENCE_MS);
    const { value, done } = await reader.read().catch(throwUnavailable).finally(() => clearTimeout(timer));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield line.slice("data:".length);
    }
  }
}
