// What all the page's forms share: sending, waiting, errors and drafts.

import { keep, recall } from "./store.js";

export const find = (selector) => document.querySelector(selector);

// A mistake in what was typed, with the field that holds it.
export const mistake = (message, field) => Object.assign(new Error(message), { field });

export function dismiss() {
  find("#problem").hidden = true;
  for (const field of document.querySelectorAll("[aria-invalid]")) field.ariaInvalid = null;
}

// The message goes beside the field or the button that caused it, and onto the screen.
export function complain(error, form) {
  const [problem, unlock] = [find("#problem"), find("#unlock")];
  if (error.status === 401) {
    const wasOpen = !unlock.hidden;
    unlock.hidden = false;
    unlock.elements.key.focus();
    if (wasOpen && form === unlock) complain(mistake("That is not the key.", unlock.elements.key), unlock);
    return;
  }
  const details = error.field?.closest("details");
  if (details) details.open = true;
  (details ?? form.querySelector(".row")).insertAdjacentElement(details ? "beforeend" : "afterend", problem);
  Object.assign(problem, { hidden: false, textContent: error.message });
  if (error.field) {
    error.field.ariaInvalid = "true";
    error.field.focus();
  }
  problem.scrollIntoView({ block: "nearest" });
}

// Runs one piece of work for a form at a time.
export async function attempt(form, work) {
  const [button, { status }] = [form.querySelector(".primary"), form.elements];
  if (form.ariaBusy) return;
  const waiting = "Waiting for the server…";
  [form.ariaBusy, button.ariaDisabled, status.value] = ["true", "true", waiting];
  dismiss();
  await work().catch((error) => complain(error, form));
  [form.ariaBusy, button.ariaDisabled] = [null, null];
  if (status.value === waiting) status.value = "";
}

export function onSubmit(form, act) {
  form.onsubmit = (event) => {
    event.preventDefault();
    attempt(form, () => act(form.elements));
  };
  for (const box of form.querySelectorAll("textarea")) {
    box.onkeydown = (event) => {
      // An input method's Enter confirms a word. Safari reports that only by the key code.
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
      if ("lines" in box.dataset && !event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      form.requestSubmit();
    };
  }
}

const storedAs = (field) => `${field.closest("section").id}.${field.name}`;

export function setField(field, value) {
  field.value = value;
  keep(storedAs(field), value);
}

export function keepFields() {
  for (const field of document.querySelectorAll("section textarea, section input")) {
    field.value = recall(storedAs(field)) ?? "";
    field.addEventListener("input", () => keep(storedAs(field), field.value));
  }
}

export const linesOf = (field) => field.value.split("\n").map((line) => line.trim()).filter(Boolean);
