// The Chat view, and for a model with no chat template the Write view.

import { BROKEN_OFF, ask, call, events } from "./client.js";
import { exchangeView, renderMarkdown } from "./exchange.js";
import { attempt, find, mistake, onSubmit, setField } from "./forms.js";
import { readSettings, resetSettings } from "./settings.js";
import { keep, onChange, recall } from "./store.js";

const MOST_TOKENS = { chat: 1024, text: 300 }; // a text has no natural end
const RENDER_MILLISECONDS = 150;
const PROMPT_SHARE = 0.75; // of the context, that a text which is continued may take

const [form, log] = [find("#write form"), find("#log")];
const { text, send, stop, clear, status } = form.elements;
let kind, exchanges, lastView, running;

const save = () => keep(`log.${kind}`, exchanges);

// Only the last exchange can be taken further.
function actions() {
  const last = exchanges.at(-1);
  const unfinished = ["length", "stopped", "failed"].includes(last.ending);
  const again = (afresh) => () => attempt(form, () => write(last, readSettings(form), afresh));
  return {
    ...(unfinished && last.chat && last.reply && !last.json && { Continue: again(false) }),
    ...(unfinished && (last.chat || last.json || last.ending === "failed") && { Retry: again(last.chat || last.json) }),
  };
}

function showLog() {
  const views = exchanges.map(exchangeView);
  log.replaceChildren(...views.flatMap((view) => view.nodes));
  lastView = views.at(-1);
  lastView?.update(actions());
  log.scrollTop = log.scrollHeight;
}

function load() {
  exchanges = recall(`log.${kind}`) ?? [];
  for (const each of exchanges) if (each.ending === "writing") each.ending = "failed";
  showLog();
}

function chatBody(exchange) {
  const answered = exchanges.filter((each) => each.reply || each === exchange);
  const turns = answered.flatMap(({ said, reply }) => [{ role: "user", content: said }, { role: "assistant", content: reply }]);
  return { faq: false, ...(exchange.reply ? { messages: turns, continue_final_message: true } : { messages: turns.slice(0, -1) }) };
}

async function textBody(exchange, signal) {
  let prompt = exchange.said + exchange.reply;
  if (!exchange.reply) return { prompt };
  const { tokens, max_model_len: context } = await ask("/tokenize", { prompt, add_special_tokens: false }, signal);
  exchange.forgotten = Math.max(0, tokens.length - Math.floor(PROMPT_SHARE * context));
  if (exchange.forgotten) ({ prompt } = await ask("/detokenize", { tokens: tokens.slice(exchange.forgotten) }, signal));
  return { prompt };
}

function refreshLast() {
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  lastView?.update(running ? {} : actions());
  if (following) log.scrollTop = log.scrollHeight;
}

async function stream(exchange, response) {
  const started = performance.now();
  let rendering, renderedAt = 0, ending;
  for await (const event of events(response)) {
    for (const choice of event.choices) {
      exchange.reply += choice.text ?? choice.delta.content ?? "";
      exchange.reasoning += choice.delta?.reasoning_content ?? "";
      exchange.dropped = choice.messages_dropped;
      exchange.forgotten += choice.tokens_forgotten ?? 0;
      ending = choice.finish_reason;
    }
    const count = event.usage?.completion_tokens ?? 0;
    exchange.tokens += count;
    status.value = count ? `${count} tokens, ${Math.round((1000 * count) / (performance.now() - started))} a second` : "";
    if (!rendering && performance.now() - renderedAt > RENDER_MILLISECONDS + exchange.reply.length / 50) {
      rendering = renderMarkdown(exchange).then(() => ([rendering, renderedAt] = [null, performance.now()]));
      save();
    }
    refreshLast();
  }
  if (!ending) throw new Error(BROKEN_OFF);
  return ending;
}

// Has the model write the last exchange's reply `afresh`, or the rest of it.
async function write(exchange, settings, afresh) {
  const before = { ...exchange };
  const { signal } = (running = new AbortController());
  if (!afresh) delete settings.json_schema;
  const body = { max_tokens: MOST_TOKENS[kind], ...settings, stream: true, stream_options: { include_usage: true } };
  if (!afresh && exchange.ending === "stop") body.ignore_eos = true;
  if (afresh) Object.assign(exchange, { reply: "", reasoning: "", tokens: 0, markdown: undefined, json: "json_schema" in body });
  Object.assign(exchange, { ending: "writing", dropped: 0, forgotten: 0 });
  stop.disabled = false;
  save();
  showLog();
  text.focus();
  try {
    Object.assign(body, exchange.chat ? chatBody(exchange) : await textBody(exchange, signal));
    exchange.ending = await stream(exchange, await call(exchange.chat ? "/v1/chat/completions" : "/v1/completions", body, signal));
  } catch (error) {
    if (before.reply && !exchange.reply) Object.assign(exchange, before); // a retry that fails loses nothing
    exchange.ending = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) throw error;
  } finally {
    save();
    await renderMarkdown(exchange);
    [stop.disabled, running] = [true, null];
    save();
    refreshLast();
  }
}

async function submit(refresh) {
  readSettings(form); // a mistake here needs no server to be seen
  await refresh();
  const [said, last, settings] = [text.value, exchanges.at(-1), readSettings(form)];
  if (!said.trim() && kind === "text" && last) return write(last, settings, last.json);
  if (!said.trim()) throw mistake(kind === "chat" ? "Write a message first." : "Write the start of a text first.", text);
  const exchange = { said, reply: "", chat: kind === "chat" };
  exchanges.push(exchange);
  setField(text, "");
  await write(exchange, settings, true).catch((error) => {
    // What the server refuses as it stands goes back into the box, to be changed.
    if ([400, 413].includes(error.status) && !text.value && exchanges.at(-1) === exchange) {
      setField(text, exchanges.pop().said);
      save();
      showLog();
    }
    throw error;
  });
}

export function setUpWriting(refresh) {
  onSubmit(form, () => submit(refresh));
  stop.onclick = () => running?.abort();
  form.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());
  clear.onclick = () => {
    running?.abort();
    [exchanges, status.value] = [[], ""];
    save();
    showLog();
    text.focus();
  };
  for (const each of Object.keys(MOST_TOKENS)) onChange(`log.${each}`, () => each === kind && !running && load());
  addEventListener("pagehide", () => running && save());
}

// `isNew` says that this is another model than the one that the settings were for.
export function showWriting({ chats, sampling }, isNew) {
  const before = kind;
  kind = chats ? "chat" : "text";
  log.dataset.hint = chats ? "Say something. A small model is often wrong." : "Write the start of a text, and the model goes on.";
  text.ariaLabel = text.placeholder = chats ? "Your message" : "The start of a text";
  send.textContent = chats ? "Send" : "Continue";
  form.elements.max_tokens.placeholder = MOST_TOKENS[kind];
  if (isNew) resetSettings(form, sampling);
  if (kind !== before) load();
}

export const showEndOfLog = () => (log.scrollTop = log.scrollHeight);
