// Shows the payload of an Inspection. Text only ever enters the page as text nodes.

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const visible = (token) => token.replaceAll("\n", "↵").replaceAll("\t", "→");
// Right-to-left text would otherwise turn round the numbers and signs beside it.
const isolated = (text) => `\u2068${text}\u2069`;
const label = ({ text, part, occurrence }) => [isolated(text), part, occurrence && `#${occurrence}`].filter(Boolean).join(" ");
const MOST_BITS = 14; // of surprise, that a colour tells apart
const shade = (colour, amount) => `rgb(var(--${colour}) / ${0.75 * Math.min(1, amount)})`;
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const weightOf = (byte) => (byte / 255) ** 2;

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

function paint(canvas, bytes, size) {
  canvas.width = canvas.height = size;
  const image = new ImageData(size, size);
  const pixels = new Uint32Array(image.data.buffer);
  for (let index = 0; index < size * size; index++) pixels[index] = (bytes[index] << 24) | 0xde6f2f;
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function table(columns, rows, className = "") {
  const head = element("tr", {}, ...["", ...columns].map((name) => element("th", {}, String(name))));
  const body = rows.map(([name, cells]) => element("tr", {}, element("th", {}, name), ...cells));
  return element("div", { className: "scroll" }, element("table", { className }, head, ...body));
}

function shadedCell(text, amount) {
  const cell = element("td", {}, text);
  cell.style.background = shade("heat", amount);
  return cell;
}

// The text as a row of tokens, of which one is chosen by a click or the arrow keys.
function strip({ tokens, labels }, name, choose) {
  const spans = tokens.map((token, index) => {
    const span = element("span", { onclick: () => choose(index) }, visible(token) + (token.endsWith("\n") ? "\n" : ""));
    if (labels[index].part || !token) span.dataset.part = labels[index].part || "…";
    return span;
  });
  const node = element("div", { className: "strip", dir: "auto", tabIndex: 0, role: "group", ariaLabel: name }, ...spans);
  let chosen;
  node.onkeydown = (event) => {
    const onwards = getComputedStyle(node).direction === "rtl" ? -1 : 1;
    const next = { ArrowLeft: chosen - onwards, ArrowRight: chosen + onwards, Home: 0, End: spans.length - 1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    if (!spans[next]) return;
    choose(next);
    spans[next].scrollIntoView({ block: "nearest" });
  };
  function mark(index) {
    spans[chosen]?.classList.remove("chosen");
    spans[(chosen = index)].classList.add("chosen");
  }
  return { node, spans, mark };
}

// A readout stays on the screen for as long as any of its section does.
const section = (title, hint, readout, ...parts) =>
  element("section", {}, element("h2", {}, title), element("p", {}, ...[hint].flat()), readout, ...parts);

async function attentionView(data) {
  const { attention, attentionLayers } = data;
  const names = data.labels.map(label);
  const count = names.length;
  const small = await unpack(data.thumbnails.data);
  const side = data.thumbnails.size;
  const canvas = element("canvas", { role: "img", ariaLabel: "The chosen head's attention" });
  const caption = element("output");
  const readout = element("output", { className: "readout" });
  const text = strip(data, "Attention from the chosen token", chooseToken);
  const marker = element("div", { className: "marker" });
  const buttons = [];
  let bytes, latest, query = count - 1;

  function chooseToken(index) {
    query = index;
    const row = bytes.subarray(index * count, (index + 1) * count);
    text.mark(index);
    Object.assign(marker.style, { top: `${(100 * index) / count}%`, height: `${100 / count}%` });
    text.spans.forEach((span, key) => {
      span.style.background = shade("heat", row[key] / 255);
      span.title = percent(weightOf(row[key]));
    });
    const keys = [...row.keys()].sort((a, b) => row[b] - row[a]).slice(0, Math.min(3, data.causal ? index + 1 : count));
    const listed = keys.map((key) => `${names[key]}: ${percent(weightOf(row[key]))}`);
    readout.textContent = `In ${caption.textContent.toLowerCase()}, ${names[index]} looks most at  ${listed.join(",  ")}`;
  }

  async function chooseHead(layer, head, button) {
    latest = button;
    const unpacked = await unpack(attention[layer][head]);
    if (latest !== button) return;
    paint(canvas, (bytes = unpacked), count);
    for (const other of buttons) [other.ariaPressed, other.tabIndex] = [other === button, other === button ? 0 : -1];
    caption.textContent = `Layer ${attentionLayers[layer]}, head ${head}`;
    chooseToken(query);
  }

  const under = (event) =>
    [event.offsetY / canvas.clientHeight, event.offsetX / canvas.clientWidth].map((share) =>
      Math.max(0, Math.min(count - 1, Math.floor(share * count))),
    );
  canvas.onclick = (event) => chooseToken(under(event)[0]);
  canvas.onpointermove = (event) => {
    const [row, key] = under(event);
    canvas.title = `${names[row]} → ${names[key]}: ${percent(weightOf(bytes[row * count + key]))}`;
  };

  const rows = attention.map((heads, layer) => [
    `layer ${attentionLayers[layer]}`,
    heads.map((_, head) => {
      const thumbnail = paint(element("canvas"), small.subarray(buttons.length * side * side), side);
      const ariaLabel = `Layer ${attentionLayers[layer]}, head ${head}`;
      const button = element("button", { type: "button", ariaLabel }, thumbnail);
      button.onclick = () => chooseHead(layer, head, button);
      // The heads are one stop for the Tab key, and the arrow keys move between them.
      button.onkeydown = (event) => {
        const [down, across] = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key] ?? [];
        if (down === undefined) return;
        event.preventDefault();
        const next = attention[layer + down]?.[head + across] && buttons[(layer + down) * heads.length + head + across];
        next?.focus();
        next?.click();
      };
      buttons.push(button);
      return element("td", {}, button);
    }),
  ]);
  const labels = (className) =>
    element("div", { className }, ...(count > 64 ? [] : names).map((name) => element("span", {}, name)));
  const map = element("div", { className: "map" }, labels("labels"), element("div", { className: "plot" }, canvas, marker), labels("labels across"));
  map.style.setProperty("--label-size", `min(13px, ${440 / count}px, ${70 / count}vw)`);
  await chooseHead(0, 0, buttons[0]);
  const hint = "Choose a token, and a head below. In a map, each row is a token and shows where it looks.";
  const pair = element("div", { className: "pair" }, table([...attention[0].keys()], rows, "heads"), element("div", {}, caption, map));
  return section("Attention", hint, readout, text.node, pair);
}

function predictionView(data) {
  const { labels, surprise, predictions, probabilities, spellings } = data;
  const readout = element("output", { className: "readout" });
  const holder = element("div");
  const text = strip(data, "Each token's surprise", choose);
  const spelt = (token) => isolated(visible(spellings[token]).replaceAll(" ", "·") || "…");
  text.spans.forEach((span, index) => {
    span.style.background = shade("warm", (surprise[index] ?? 0) / MOST_BITS);
    span.title = surprise[index] === null ? "" : `${surprise[index].toFixed(1)} bits`;
  });

  function choose(index) {
    text.mark(index);
    const cost = surprise[index] === null ? "" : `, which cost ${surprise[index].toFixed(1)} bits`;
    const best = `${spelt(predictions.at(-1)[index][0])}: ${percent(probabilities.at(-1)[index][0])}`;
    readout.textContent = `After ${label(labels[index])}${cost}, the model most expects  ${best}`;
    const rows = predictions.map((layer, depth) => [
      depth ? `after layer ${depth - 1}` : "embedding",
      layer[index].map((token, rank) => {
        const chance = probabilities[depth][index][rank];
        return shadedCell(`${spelt(token)}  ${percent(chance)}`, chance);
      }),
    ]);
    holder.replaceChildren(table(predictions[0][index].map((_, rank) => rank + 1), rows.reverse()));
  }

  choose(labels.length - 1);
  const scale = element("span", { className: "scale" });
  scale.style.background = `linear-gradient(to right, ${shade("warm", 0)}, ${shade("warm", 1)})`;
  const hint = [
    "The more orange a token, the more it surprised the model: ",
    element("span", { className: "legend" }, "0", scale, `${MOST_BITS} bits`),
    ". Choose one to see the likeliest next tokens at each layer.",
  ];
  return section("Surprise and predictions", hint, readout, text.node, holder);
}

function sizeView({ hiddenSizes }) {
  const sorted = hiddenSizes.map((layer) => layer.toSorted((a, b) => a - b));
  const figures = sorted.map((sizes) => [sizes[0], sizes[sizes.length >> 1], sizes.at(-1)]);
  const largest = [0, 1, 2].map((column) => Math.max(...figures.map((row) => row[column])));
  const rows = figures.map((row, depth) => [
    depth ? `after layer ${depth - 1}` : "embedding",
    row.map((size, column) => shadedCell(size?.toPrecision(3) ?? "", size / largest[column])),
  ]);
  const hint = "The root mean square of a token's state, over the text's tokens.";
  return section("Hidden-state size", hint, "", table(["smallest", "median", "largest"], rows));
}

function depthView({ depth: { readers, sources, weights, gates } }) {
  const rows = readers.map((reader, row) => [
    gates.length ? `${reader}, gate ${gates[row].toFixed(3)}` : reader,
    weights[row].map((weight) => shadedCell(weight === null ? "" : percent(weight), weight ?? 0)),
  ]);
  const hint = "How much each sublayer takes from each earlier state, on average over the tokens.";
  return section("Weights over depth", hint, "", table(sources, rows));
}

export async function showInspection(root, data) {
  const views = [
    data.attention.length ? await attentionView(data) : [],
    data.predictions.length ? predictionView(data) : [],
    sizeView(data),
    data.depth.readers.length ? depthView(data) : [],
  ];
  root.classList.add("inspect");
  root.replaceChildren(...views.flat());
}
