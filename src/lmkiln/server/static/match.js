// The Match view: a sheet's answer, the questions that may be meant, or word that there is none.

import { ask } from "./client.js";
import { element } from "./inspect.js";

const line = (className, ...words) => element("div", { className, dir: "auto" }, ...words);

function answerCard({ question, answer, source }, score) {
  // A passage has no question: it is named by its heading, which its source has too, or by its first words.
  const named = !source.includes(question) && !question.endsWith("...");
  const sure = score === undefined ? "" : `. ${Math.round(100 * score)}% likely to be the right answer.`;
  const cited = line("faint", "From ", element("cite", { dir: "auto" }, source), sure);
  return element("article", { className: "best" }, ...(named ? [line("question", question)] : []), line("answer", answer), cited);
}

function offers(matches, pick) {
  const button = (match) =>
    element("button", { type: "button", onclick: () => pick(match) }, line("", match.question), line("faint", match.source));
  return element("div", { className: "offers" }, ...matches.map(button));
}

export async function match({ text }) {
  const { query, outcome, matches } = await ask("/v1/match", { query: text.value });
  const shown = element("div");
  const pick = (chosen) => {
    shown.replaceChildren(answerCard(chosen));
    shown.scrollIntoView({ block: "nearest" });
  };
  const parts = {
    answer: () => {
      shown.append(answerCard(matches[0], matches[0].score));
      const others = element("details", {}, element("summary", {}, "Not what you asked?"), offers(matches.slice(1), pick));
      return matches.length > 1 ? [shown, others] : [shown];
    },
    unsure: () => [element("p", {}, "Not sure. Do you mean one of these?"), offers(matches, pick), shown],
    none: () => [element("p", {}, "There is no answer to that. Try other words.")],
  }[outcome]();
  const { sheet } = await ask("/health").catch(() => ({}));
  const stale = sheet ? [line("faint", "The sheet cannot be read just now, so this is from its last good version.")] : [];
  return [element("div", { className: `outcome-${outcome}` }, line("faint asked", query), ...parts), ...stale];
}
