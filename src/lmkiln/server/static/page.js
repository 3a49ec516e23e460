// The page's views. Text from people and models only ever enters it as text nodes.

import { showCard } from "./card.js";
import { ask, call, events } from "./client.js";
import { element, showInspection } from "./inspect.js";

const find = (selector) => document.querySelector(selector);

function complain(error) {
  find("#problem").hidden = !error;
  find("#problem").textContent = error instanceof TypeError ? "The server cannot be reached." : error?.message;
}

function onSubmit(form, act) {
  const button = form.querySelector(".primary");
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (button.disabled) return;
    button.disabled = true;
    complain(null);
    await act(form.elements).catch(complain);
    button.disabled = false;
  };
  for (const box of form.querySelectorAll("textarea")) {
    box.onkeydown = (event) => {
      // An input method's Enter confirms a word. Safari reports that only by the key code.
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
      event.preventDefault();
      form.requestSubmit();
    };
  }
}

// What the model did not have before it as it wrote.
function unread({ messages_dropped: messages, tokens_forgotten: tokens }) {
  return [
    messages && `The model did not read ${messages} earlier message${messages > 1 ? "s" : ""}.`,
    tokens && `The context filled up, so the model forgot the oldest ${tokens} tokens.`,
  ].filter(Boolean);
}

function setUpWriting({ chats, sampling }) {
  const [form, log] = [find("#write form"), find("#log")];
  const { text, send, stop, clear, speed } = form.elements;
  let history = [];
  let running;
  log.dataset.hint = chats ? "Say something. A small model is often wrong." : "Write the start of a text, and the model goes on.";
  text.ariaLabel = text.placeholder = chats ? "Your message" : "The start of a text";
  send.textContent = chats ? "Send" : "Continue";
  const settings = [...form.querySelectorAll("input")];
  for (const input of settings) input.value = sampling[input.name] ?? input.value;
  stop.onclick = () => running?.abort();
  form.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());
  clear.onclick = () => {
    running?.abort();
    history = [];
    log.replaceChildren();
    speed.value = "";
    text.focus();
  };

  onSubmit(form, async () => {
    const [said, turns] = [text.value, history];
    const messages = [...turns, { role: "user", content: said }];
    const chosen = Object.fromEntries(settings.filter((input) => input.value).map((input) => [input.name, Number(input.value)]));
    const body = { ...chosen, ...(chats ? { messages, faq: false } : { prompt: said }), stream: true, stream_options: { include_usage: true } };
    const written = document.createTextNode("");
    const shown = chats
      ? [element("div", { className: "user", dir: "auto" }, said), element("div", { className: "model", dir: "auto" }, written)]
      : [element("div", { className: "model", dir: "auto" }, element("b", {}, said), written)];
    log.append(...shown);
    log.scrollTop = log.scrollHeight;
    [text.value, speed.value, stop.disabled, running] = ["", "", false, new AbortController()];
    text.focus();
    const started = performance.now();
    try {
      for await (const event of events(await call(chats ? "/v1/chat/completions" : "/v1/completions", body, running.signal))) {
        const following = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
        for (const choice of event.choices) {
          written.appendData(chats ? choice.delta.content : choice.text);
          for (const note of unread(choice)) shown.at(-1).append(element("div", { className: "faint" }, note));
        }
        if (following) log.scrollTop = log.scrollHeight;
        const count = event.usage?.completion_tokens;
        if (count) speed.value = `${count} tokens, ${Math.round((1000 * count) / (performance.now() - started))} a second`;
      }
    } catch (error) {
      if (error.name !== "AbortError") {
        shown.forEach((node) => node.remove());
        text.value ||= said;
        throw error;
      }
      speed.value = "Stopped";
    } finally {
      stop.disabled = true;
    }
    turns.push(messages.at(-1), { role: "assistant", content: written.data });
  });
}

function setUpMatching() {
  onSubmit(find("#match form"), async ({ text }) => {
    const { outcome, matched, matches } = await ask("/v1/match", { query: text.value });
    const cards = matches.map(({ question, answer, score, source }, rank) =>
      element(
        "article",
        { className: matched && !rank ? "best" : "", dir: "auto" },
        element("b", {}, question),
        element("div", { className: "answer" }, answer),
        element("div", { className: "faint" }, `${source}, score ${score.toFixed(2)}`),
      ),
    );
    const verdict = {
      answer: "The first of these matches.",
      unsure: "Not sure. It may be one of these:",
      none: "There is no answer to that. The nearest are:",
    }[outcome];
    find("#match .result").replaceChildren(element("p", {}, verdict), ...cards);
  });
}

function setUpSimilarity() {
  onSubmit(find("#similarity form"), async ({ first, second }) => {
    const [a, b] = (await ask("/v1/embeddings", { input: [first.value, second.value] })).data.map((item) => item.embedding);
    const cosine = a.reduce((sum, value, index) => sum + value * b[index], 0) / Math.hypot(...a) / Math.hypot(...b);
    const meaning = element("p", { className: "faint" }, "The cosine of their vectors: 1 for the same text, lower for less alike.");
    find("#similarity .result").replaceChildren(element("p", {}, element("b", {}, `Similarity ${cosine.toFixed(3)}`)), meaning);
  });
}

function setUpInside() {
  onSubmit(find("#inside form"), async ({ text }) =>
    showInspection(find("#inside .result"), await ask("/v1/attention", { text: text.value })),
  );
}

function setUpTabs(views) {
  const tabs = views.map(([id, name], index) => {
    const tab = element("button", { role: "tab", id: `${id}-tab`, onclick: () => choose(index) }, name);
    tab.setAttribute("aria-controls", id);
    find(`#${id}`).setAttribute("aria-labelledby", tab.id);
    tab.onkeydown = (event) => {
      const step = { ArrowLeft: views.length - 1, ArrowRight: 1 }[event.key];
      if (step) choose((index + step) % views.length).focus();
    };
    return tab;
  });
  function choose(chosen) {
    complain(null);
    tabs.forEach((tab, index) => {
      [tab.ariaSelected, tab.tabIndex] = [index === chosen, index === chosen ? 0 : -1];
      find(`#${views[index][0]}`).hidden = index !== chosen;
    });
    return tabs[chosen];
  }
  find("nav").replaceChildren(...tabs);
  choose(0);
  find(`#${views[0][0]} textarea`)?.focus();
}

async function start() {
  const about = await ask("/v1/about");
  find("#unlock").hidden = true;
  document.title = find("h1").textContent = about.name;
  const views = [
    ["write", about.chats ? "Chat" : "Write", about.writes, setUpWriting],
    ["match", "Match", about.questions, setUpMatching],
    ["similarity", "Similarity", about.embeds, setUpSimilarity],
    ["inside", "Inside", about.inspects, setUpInside],
    ["card", "Model", about.facts, () => showCard(find("#card"), about)],
  ].filter(([, , available]) => available);
  for (const [, , , setUp] of views) setUp(about);
  setUpTabs(views);
}

onSubmit(find("#unlock"), async ({ key }) => {
  sessionStorage.setItem("key", key.value.trim());
  await start().catch((error) => Promise.reject(error.status === 401 ? new Error("That is not the key.") : error));
});
start().catch((error) => (error.status === 401 ? (find("#unlock").hidden = false) : complain(error)));
