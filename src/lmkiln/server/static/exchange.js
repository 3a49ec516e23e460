// One entry of the log, as data and on the screen: what was said, and what the model wrote after it.
//
// { said, reply, reasoning, chat, json, ending, tokens, dropped, forgotten, markdown: { length, nodes } }
// `ending` is "writing", "stop", "length", "stopped" by the user, or "failed".

import { ask } from "./client.js";
import { element } from "./inspect.js";
import { build, codeBlock } from "./markdown.js";

const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function notes({ chat, json, reply, ending, tokens, dropped, forgotten }) {
  const ended = {
    length: `Cut off after ${plural(tokens, "token")}.${json ? " Raise Most tokens for the whole of it." : ""}`,
    stopped: "Stopped.",
    failed: reply ? "This reply broke off." : "There was no reply.",
    stop: chat ? !reply && "The model wrote nothing." : "The model ended the text here.",
  };
  return [
    ended[ending],
    dropped && `The model did not read ${plural(dropped, "earlier message")}.`,
    forgotten && `The context filled up, so the model forgot the oldest ${plural(forgotten, "token")}.`,
  ].filter(Boolean);
}

function written({ said, reply, chat, json, markdown = { length: 0, nodes: [] } }) {
  const start = chat ? [] : [element("b", {}, said)];
  if (json) return [...start, ...(reply ? [codeBlock(reply)] : [])];
  const rest = reply.slice(markdown.length); // what has come since it was last rendered
  return [...start, ...markdown.nodes.map(build), ...(rest ? [element("span", { className: "plain" }, rest)] : [])];
}

// Without the server, a reply stays as plain text.
export async function renderMarkdown(exchange) {
  const text = exchange.reply;
  if (!exchange.chat || exchange.json || text.length === (exchange.markdown?.length ?? 0)) return;
  const rendered = await ask("/v1/markdown", { text }, AbortSignal.timeout(5000)).catch(() => null);
  const current = exchange.reply.startsWith(text) && text.length > (exchange.markdown?.length ?? 0);
  if (rendered && current) exchange.markdown = { length: text.length, nodes: rendered.nodes };
}

// `update` shows the exchange as it now is. Its `actions` are buttons' names, each with what it does.
export function exchangeView(exchange) {
  const question = element("div", { className: "user", dir: "auto" }, exchange.said);
  const thought = element("span", { className: "plain", dir: "auto" });
  const thinking = element("details", { className: "faint" }, element("summary", {}, "Reasoning"), thought);
  const answer = element("div", { className: "model", dir: "auto" });
  const footer = element("p", { className: "ending faint" });

  function update(actions = {}) {
    thought.textContent = exchange.reasoning;
    thinking.hidden = !exchange.reasoning;
    answer.replaceChildren(...written(exchange));
    answer.ariaBusy = exchange.ending === "writing" ? "true" : null;
    const buttons = Object.entries(actions).map(([name, onclick]) => element("button", { className: "small", onclick }, name));
    footer.replaceChildren(element("span", {}, notes(exchange).join(" ")), ...buttons);
    footer.hidden = !footer.textContent;
  }

  update();
  return { nodes: [...(exchange.chat ? [question] : []), thinking, answer, footer], update };
}
