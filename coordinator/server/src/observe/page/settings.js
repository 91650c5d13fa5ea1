// The system prompt and the sampling settings, which the browser keeps.

import { byId } from "./dom.js";

/** @import { State } from "./types.d.ts" */

const STORED_SETTINGS = "coli-chat-settings";

const form = byId("settings", HTMLFormElement);
const toggle = byId("settings-toggle", HTMLButtonElement);
const system = byId("system", HTMLTextAreaElement);
const think = byId("think", HTMLInputElement);
/** Each is named after its field of the request. */
const numbers = [...form.querySelectorAll("input")];

/** @param {boolean} isOpen */
function setOpen(isOpen) {
  form.hidden = !isOpen;
  toggle.ariaExpanded = String(isOpen);
}

const stored = JSON.parse(localStorage.getItem(STORED_SETTINGS) ?? "{}");
for (const field of [system, ...numbers]) field.value = stored[field.name] ?? "";
think.checked = stored.think === true;

function keep() {
  const values = { ...Object.fromEntries(new FormData(form)), think: think.checked };
  localStorage.setItem(STORED_SETTINGS, JSON.stringify(values));
}

form.oninput = keep;
think.onchange = keep;
form.addEventListener("submit", (event) => event.preventDefault());
toggle.onclick = () => setOpen(toggle.ariaExpanded !== "true");

/** Points at a setting that is out of its range, if there is one. */
export function areSettingsValid() {
  if (!form.checkValidity()) setOpen(true);
  return form.reportValidity();
}

export function systemMessages() {
  return system.value.trim() ? [{ role: "system", content: system.value }] : [];
}

/** An empty setting is left to the model. */
export function requestFields() {
  const given = numbers.filter((field) => field.value !== "");
  const sampling = Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber]));
  return { ...sampling, enable_thinking: think.checked };
}

/** @param {State} state */
export function showSettings({ engine }) {
  for (const field of numbers) {
    const value = engine?.sampling[field.name];
    if (value !== undefined) field.placeholder = String(Number(value.toPrecision(6)));
  }
}
