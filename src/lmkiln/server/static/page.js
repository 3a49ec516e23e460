// Lays the page out for whatever is served. Text from people and models only ever enters it as text nodes.

import { showCard } from "./card.js";
import { ask, isKey } from "./client.js";
import { complain, find, keepFields, mistake, onSubmit } from "./forms.js";
import { element, showInspection } from "./inspect.js";
import { classify, extract, rank, similarity } from "./jobs.js";
import { match } from "./match.js";
import { forgetAll, keep, keepApiKey, recall } from "./store.js";
import { showTabs } from "./tabs.js";
import { setUpWriting, showEndOfLog, showWriting } from "./write.js";

let about, laidOutFor;

async function inside({ text }) {
  const root = element("div");
  await showInspection(root, await ask("/v1/attention", { text: text.value }));
  return [root];
}

function layOut(isNew) {
  const writes = about.writes && !about.schema;
  document.title = find("h1").textContent = about.name;
  for (const result of document.querySelectorAll(".result")) result.replaceChildren();
  if (writes) showWriting(about, isNew);
  if (about.facts) showCard(find("#card"), about);
  find("#extract pre").textContent = JSON.stringify(about.schema, null, 2);
  const views = [
    about.schema && { id: "extract", name: "Extract" },
    writes && { id: "write", name: about.chats ? "Chat" : "Write", onOpen: showEndOfLog },
    about.classifies && { id: "classify", name: "Classify" },
    about.reranks && { id: "rank", name: "Rank" },
    about.questions !== null && { id: "match", name: "Match" },
    about.embedder && { id: "similarity", name: "Similarity" },
    about.inspects && { id: "inside", name: "Inside" },
    about.facts && { id: "card", name: about.inspects ? "Model" : "Embedder" },
  ];
  showTabs(views.filter(Boolean));
}

// The server may have been started again with another model, so this comes before each request.
async function refresh() {
  about = await ask("/v1/about");
  find("#unlock").hidden = find("#offline").hidden = true;
  const layout = JSON.stringify({ ...about, questions: about.questions !== null });
  if (layout === laidOutFor) return;
  const model = JSON.stringify([about.name, about.facts, about.sampling]);
  laidOutFor = layout;
  layOut(model !== recall("model"));
  keep("model", model);
}

async function start() {
  await refresh();
  find("[role=tabpanel]:not([hidden]) textarea")?.focus();
}

keepFields();
setUpWriting(refresh);
for (const [id, answer] of Object.entries({ extract, classify, rank, match, similarity, inside })) {
  onSubmit(find(`#${id} form`), async (fields) => {
    const result = find(`#${id} .result`);
    result.replaceChildren(); // or an error would leave the last answer under the new question
    await refresh();
    if (find(`#${id}-tab`)) result.replaceChildren(...(await answer(fields, about)));
  });
}
onSubmit(find("#offline"), start);
onSubmit(find("#unlock"), async ({ key }) => {
  if (!isKey(key.value.trim())) {
    throw mistake("That is not the key. A key has only plain letters, digits and signs: no curly quotes or accents.", key);
  }
  keepApiKey(key.value.trim());
  await start();
  key.value = "";
});
find("#forget").onclick = () => {
  forgetAll();
  location.reload();
};
addEventListener("focus", () => laidOutFor && refresh().catch(() => {})); // the next request will say what is wrong
start().catch((error) => {
  find("#offline").hidden = error.status === 401;
  complain(error, find("#offline"));
});
