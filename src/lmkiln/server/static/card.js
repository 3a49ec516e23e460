// The model's facts and its training curve.

import { element } from "./inspect.js";

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function chart(curves) {
  const points = Object.values(curves).flat();
  const end = Math.max(...points.map(([tokens]) => tokens));
  const late = points.filter(([tokens]) => tokens >= end / 25); // the first steps' fall would flatten the rest
  const losses = late.map(([, loss]) => loss);
  const [low, high] = [Math.min(...losses), Math.max(...losses) + 1e-6];
  const place = ([tokens, loss]) => `${48 + (422 * tokens) / end},${210 - (200 * (loss - low)) / (high - low)}`;
  const lines = Object.entries(curves).map(([name, curve]) =>
    shape("polyline", { class: name, points: curve.filter((point) => late.includes(point)).map(place).join(" ") }),
  );
  const text = (x, y, words) => shape("text", { x, y, "text-anchor": "end" }, words);
  const read = `${new Intl.NumberFormat("en", { notation: "compact" }).format(end)} tokens read`;
  const axes = shape("polyline", { points: "48,10 48,210 470,210" });
  const labels = [text(42, 16, high.toFixed(2)), text(42, 212, low.toFixed(2)), text(470, 230, read)];
  return shape("svg", { viewBox: "0 0 480 240", role: "img", "aria-label": "Loss during training" }, axes, ...lines, ...labels);
}

export function showCard(root, { facts, curves }) {
  const rows = Object.entries(facts).flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
  root.replaceChildren(element("dl", {}, ...rows));
  if (!curves.loss.length) return;
  const caption = `Loss on the training data (blue)${curves.val_loss.length ? " and on held-out data (orange)" : ""}.`;
  root.append(element("figure", {}, chart(curves), element("figcaption", {}, caption)));
}
