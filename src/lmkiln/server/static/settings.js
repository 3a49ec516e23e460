// The sampling settings and the format of a reply.

import { mistake, setField } from "./forms.js";

// The fields are text: in one for numbers, a browser drops the comma of 0,5 or hides why it will not send.
function number(field) {
  const [least, most] = [Number(field.dataset.least), Number(field.dataset.most)];
  const whole = field.inputMode === "numeric";
  const typed = field.value.normalize("NFKC").trim();
  const value = (whole ? /^\d+$/ : /^(\d+[.,]?\d*|[.,]\d+)$/).test(typed) ? Number(typed.replace(",", ".")) : NaN;
  if (value >= least && value <= most) return value;
  const name = field.labels[0].textContent.trim();
  throw mistake(`${name} must be a ${whole ? "whole " : ""}number from ${least} to ${most}, not ${typed}.`, field);
}

function schema(field) {
  let parsed;
  try {
    parsed = JSON.parse(field.value);
  } catch (error) {
    throw mistake(`The schema is not JSON. ${error.message}`, field);
  }
  if (parsed?.constructor !== Object) throw mistake("A schema is a JSON object, in braces.", field);
  return parsed;
}

// As the API takes them. An empty field leaves the choice to the model.
export function readSettings(form) {
  const filled = [...form.querySelectorAll("details [name]")].filter((field) => field.value.trim());
  return Object.fromEntries(filled.map((field) => [field.name, field.name === "json_schema" ? schema(field) : number(field)]));
}

export function resetSettings(form, defaults) {
  for (const field of form.querySelectorAll("details input")) setField(field, String(defaults[field.name] ?? ""));
}
