// The views that put one request to a model: Extract, Classify, Rank and Similarity. Each returns what to show.

import { ask } from "./client.js";
import { linesOf, mistake } from "./forms.js";
import { element } from "./inspect.js";
import { codeBlock } from "./markdown.js";

const MOST_LABELS = 8;
const MOST_PAIRS = 10;
const MOST_SENTENCES = 200;
const EXTRACTED_TOKENS = 4096;

const faint = (words) => element("p", { className: "faint" }, words);
const own = (text) => element("div", { dir: "auto" }, text);

// Each row is some texts, a value from 0 to 1, and how that is written.
function bars(rows) {
  const row = ([texts, value, words]) =>
    element("li", {}, element("div", {}, ...texts.map(own)), element("meter", { value, ariaLabel: words }), element("span", {}, words));
  return element("ol", { className: "bars" }, ...rows.map(row));
}

// The values within an answer, each with its path.
function leaves(value, path = "") {
  if (value === null || typeof value !== "object") return [[path, value]];
  const inner = (key) => (Array.isArray(value) ? `${path} ${Number(key) + 1}`.trim() : [path, key].filter(Boolean).join(": "));
  return Object.entries(value).flatMap(([key, each]) => leaves(each, inner(key)));
}

export async function extract({ text }) {
  const body = { messages: [{ role: "user", content: text.value }], faq: false, max_tokens: EXTRACTED_TOKENS };
  const [{ message, finish_reason: ending, tokens_forgotten: forgotten }] = (await ask("/v1/chat/completions", body)).choices;
  if (ending === "length") throw new Error(`The model had not finished its answer after ${EXTRACTED_TOKENS} tokens.`);
  const rows = leaves(JSON.parse(message.content)).flatMap(([path, value]) => [
    element("dt", { dir: "auto" }, path),
    element("dd", { dir: "auto" }, String(value ?? "none")),
  ]);
  const unread = forgotten ? [faint(`The context filled up, so the model forgot the oldest ${forgotten} tokens.`)] : [];
  return [element("dl", {}, ...rows), codeBlock(message.content), ...unread];
}

export async function classify({ text }) {
  const { label, probabilities, unsure } = await ask("/v1/classify", { input: text.value });
  // An object lists keys such as "1" and "2" by their number, whatever order they came in.
  const ranked = Object.entries(probabilities).sort((a, b) => b[1] - a[1]);
  const rows = ranked.slice(0, MOST_LABELS).map(([name, chance]) => [[name], chance, `${(100 * chance).toFixed(1)}%`]);
  const more = ranked.length > MOST_LABELS ? [faint(`And ${ranked.length - MOST_LABELS} less likely labels.`)] : [];
  return [element("p", {}, unsure ? "Not sure. The likeliest label is " : "The label is ", element("b", { dir: "auto" }, label)), bars(rows), ...more];
}

export async function rank({ query, text }) {
  const documents = linesOf(text);
  if (!documents.length) throw mistake("Write some texts, one on each line.", text);
  const { results } = await ask("/v1/rerank", { query: query.value, documents });
  const scores = results.map((each) => each.relevance_score);
  const [low, high] = [Math.min(0, ...scores), Math.max(1, ...scores)];
  const rows = results.map(({ index }, place) => [[documents[index]], (scores[place] - low) / (high - low), scores[place].toFixed(3)]);
  return [bars(rows), faint("The higher its score, the better a text answers the query.")];
}

export async function similarity({ text }, { embedder }) {
  const input = linesOf(text);
  if (input.length < 2 || input.length > MOST_SENTENCES) throw mistake(`Write 2 to ${MOST_SENTENCES} sentences, one on each line.`, text);
  const foreign = embedder.english_only && input.some((each) => /[^\P{L}\p{ASCII}]/u.test(each));
  const model = (foreign && embedder.for_other_languages) || embedder.name;
  // To an English model, all texts in another script are alike.
  if (model === embedder.name && foreign && input.some((each) => /[^\P{L}\p{Script=Latin}]/u.test(each))) {
    throw mistake(`${model} knows only English. For this script, start the server with a multilingual --embedder.`, text);
  }
  const vectors = (await ask("/v1/embeddings", { input, model })).data.map((item) => item.embedding);
  const cosine = (a, b) => vectors[a].reduce((sum, value, index) => sum + value * vectors[b][index], 0);
  const pairs = input.flatMap((_, b) => [...Array(b).keys()].map((a) => ({ a, b, value: cosine(a, b) })));
  pairs.sort((one, other) => other.value - one.value);
  // Each sentence is shown at least with its nearest.
  const nearest = new Set(input.map((_, own) => pairs.find(({ a, b }) => a === own || b === own)));
  const shown = pairs.filter((pair, place) => place < MOST_PAIRS || nearest.has(pair));
  const some = shown.length < pairs.length ? ` Of ${pairs.length} pairs, these are the most alike, and each sentence's nearest.` : "";
  return [
    bars(shown.map(({ a, b, value }) => [[input[a], input[b]], value, value.toFixed(3)])),
    faint(`By ${model}: the cosine of two sentences' vectors, which is 1 for the same text and near 0 for unrelated ones.${some}`),
  ];
}
