// Shows the payload of an Inspection. Text only ever enters the page as text nodes.

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const visible = (token) => token.replaceAll("\n", "↵").replaceAll("\t", "→") || "…";
const label = (token) => visible(token).replaceAll(" ", "·");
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
function strip(tokens, name, choose) {
  const spans = tokens.map((token, index) =>
    element("span", { onclick: () => choose(index) }, visible(token) + (token.endsWith("\n") ? "\n" : "")),
  );
  const node = element("div", { className: "strip", tabIndex: 0, role: "group", ariaLabel: name }, ...spans);
  node.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const chosen = spans.findIndex((span) => span.className);
    if (step && spans[chosen + step]) choose(chosen + step);
  };
  const mark = (chosen) => spans.forEach((span, index) => (span.className = index === chosen ? "chosen" : ""));
  return { node, spans, mark };
}

async function attentionView(data) {
  const { tokens, attention, attentionLayers } = data;
  const count = tokens.length;
  const small = await unpack(data.thumbnails.data);
  const side = data.thumbnails.size;
  const canvas = element("canvas", { role: "img", ariaLabel: "The chosen head's attention" });
  const caption = element("output");
  const readout = element("output", { className: "readout" });
  const text = strip(tokens, "Attention from the chosen token", chooseToken);
  const buttons = [];
  let bytes, latest, query = count - 1;

  function chooseToken(index) {
    query = index;
    const row = bytes.subarray(index * count, (index + 1) * count);
    text.mark(index);
    text.spans.forEach((span, key) => {
      span.style.background = shade("heat", row[key] / 255);
      span.title = percent(weightOf(row[key]));
    });
    const keys = [...row.keys()].sort((a, b) => row[b] - row[a]).slice(0, Math.min(3, data.causal ? index + 1 : count));
    const listed = keys.map((key) => `${label(tokens[key])} ${percent(weightOf(row[key]))}`);
    readout.textContent = `${label(tokens[index])} looks most at: ${listed.join(",  ")}`;
  }

  async function chooseHead(layer, head, button) {
    latest = button;
    const unpacked = await unpack(attention[layer][head]);
    if (latest !== button) return;
    paint(canvas, (bytes = unpacked), count);
    buttons.forEach((other) => (other.ariaPressed = other === button));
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
    canvas.title = `${label(tokens[row])} → ${label(tokens[key])}: ${percent(weightOf(bytes[row * count + key]))}`;
  };

  const rows = attention.map((heads, layer) => [
    `layer ${attentionLayers[layer]}`,
    heads.map((_, head) => {
      const thumbnail = paint(element("canvas"), small.subarray(buttons.length * side * side), side);
      const ariaLabel = `Layer ${attentionLayers[layer]}, head ${head}`;
      const button = element("button", { type: "button", ariaLabel }, thumbnail);
      button.onclick = () => chooseHead(layer, head, button);
      buttons.push(button);
      return element("td", {}, button);
    }),
  ]);
  const labels = (className) =>
    element("div", { className }, ...(count > 64 ? [] : tokens).map((token) => element("span", {}, label(token))));
  const map = element("div", { className: "map" }, labels("labels"), canvas, labels("labels across"));
  map.style.setProperty("--label-size", `min(13px, ${440 / count}px, ${70 / count}vw)`);
  await chooseHead(0, 0, buttons[0]);
  return [
    element("h2", {}, "Attention"),
    element("p", {}, "Choose a head, then a token. In a map, each row is a token and shows where it looks."),
    element("div", { className: "pair" }, table([...attention[0].keys()], rows, "heads"), element("div", {}, caption, map)),
    readout,
    text.node,
  ];
}

function predictionView({ tokens, surprise, predictions, probabilities, spellings }) {
  const caption = element("output");
  const holder = element("div");
  const text = strip(tokens, "Each token's surprise", choose);
  text.spans.forEach((span, index) => {
    span.style.background = shade("warm", (surprise[index] ?? 0) / 14);
    span.title = surprise[index] === null ? "" : `${surprise[index].toFixed(1)} bits`;
  });

  function choose(index) {
    text.mark(index);
    const cost = surprise[index] === null ? "" : `, which cost ${surprise[index].toFixed(1)} bits`;
    caption.textContent = `What each layer expects after ${label(tokens[index])}${cost}:`;
    const rows = predictions.map((layer, depth) => [
      depth ? `after layer ${depth - 1}` : "embedding",
      layer[index].map((token, rank) => {
        const chance = probabilities[depth][index][rank];
        return shadedCell(`\u2068${label(spellings[token])}\u2069  ${percent(chance)}`, chance);
      }),
    ]);
    holder.replaceChildren(table(predictions[0][index].map((_, rank) => rank + 1), rows.reverse()));
  }

  choose(tokens.length - 1);
  const hint = "Darker tokens surprised the model more. Choose one to see the likeliest next tokens at each layer.";
  return [element("h2", {}, "Surprise and predictions"), element("p", {}, hint), text.node, caption, holder];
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
  return [element("h2", {}, "Hidden-state size"), element("p", {}, hint), table(["smallest", "median", "largest"], rows)];
}

function depthView({ depth: { readers, sources, weights, gates } }) {
  const rows = readers.map((reader, row) => [
    gates.length ? `${reader}, gate ${gates[row].toFixed(3)}` : reader,
    weights[row].map((weight) => shadedCell(weight === null ? "" : percent(weight), weight ?? 0)),
  ]);
  const hint = "How much each sublayer takes from each earlier state, on average over the tokens.";
  return [element("h2", {}, "Weights over depth"), element("p", {}, hint), table(sources, rows)];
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
