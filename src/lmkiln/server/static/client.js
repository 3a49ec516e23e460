// The server's API, as the page uses it.

import { apiKey } from "./store.js";

export const isKey = (text) => /^[\x20-\x7e]+$/.test(text ?? ""); // a header can hold nothing else

const UNREACHABLE = "The server cannot be reached. Is it still running?";
export const BROKEN_OFF = "The connection to the server was lost in the middle of the reply.";

// A browser reports any failure of the network as a TypeError, in words of its own.
const inPlainWords = (message) => (error) => Promise.reject(error instanceof TypeError ? new Error(message) : error);

// What stands between the browser and the server answers in its own form, as a rule with a page of HTML.
async function refusal(response) {
  const { status } = response;
  const own = (await response.json().catch(() => null))?.error?.message;
  const other = status >= 502 && status <= 504 ? "The server did not answer the proxy before it" : "The request was refused";
  return Object.assign(new Error(own ?? `${other} (HTTP ${status}). Try again in a moment.`), { status });
}

export async function call(path, body, signal) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(isKey(apiKey()) && { Authorization: `Bearer ${apiKey()}` }) },
    body: body && JSON.stringify(body),
    cache: "no-store",
    signal,
  }).catch(inPlainWords(UNREACHABLE));
  if (!response.ok) throw await refusal(response);
  return response;
}

export async function ask(path, body, signal) {
  const text = await (await call(path, body, signal)).text().catch(inPlainWords(BROKEN_OFF));
  try {
    return JSON.parse(text);
  } catch {
    throw new Error("Something other than the server answered. Reload the page.");
  }
}

// Server-sent events, however the network cuts them up.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let waiting = "";
  const read = () => reader.read().catch(inPlainWords(BROKEN_OFF));
  for (let part = await read(); !part.done; part = await read()) {
    const lines = (waiting + part.value).split("\n\n");
    waiting = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
