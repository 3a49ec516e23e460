// Builds the tree that the server makes of a reply's Markdown.

import { element } from "./inspect.js";

const TAGS = new Set("p br hr a em strong s code ul ol li blockquote table thead tbody tr th td".split(" "));

async function copy(code, button) {
  try {
    await navigator.clipboard.writeText(code.textContent.replace(/\n$/, ""));
    button.textContent = "Copied";
  } catch {
    // A page that is not on localhost or HTTPS has no clipboard of its own.
    getSelection().selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

export function codeBlock(text) {
  const code = element("code", {}, text);
  const button = element("button", { type: "button", className: "small", onclick: () => copy(code, button) }, "Copy");
  return element("div", { className: "code-block", dir: "ltr" }, button, element("pre", {}, code));
}

export function build(node) {
  if (typeof node === "string") return node;
  const { tag, children, href, start } = node;
  if (tag === "pre") return codeBlock(children[0]);
  const name = /^h\d$/.test(tag) ? "h3" : TAGS.has(tag) ? tag : "span";
  const link = href && { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  const block = ["p", "h3", "ul", "ol"].includes(name) && { dir: "auto" };
  return element(name, { ...link, ...block, ...(start !== undefined && { start }) }, ...children.map(build));
}
