// The images that go with the next question: pasted, dropped or chosen.

import { byId, element, update } from "./dom.js";

/** @import { Picture, State } from "./types.d.ts" */

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

const tray = byId("attachments", HTMLElement);
const picker = byId("picker", HTMLInputElement);
const attach = byId("attach", HTMLButtonElement);

/** @type {Picture[]} */
let pictures = [];
/** @type {string | null} */
let cannotSee = null;
/** Files are read in turn, so that they keep their order. */
let reading = Promise.resolve();

/** @param {string} text Nothing clears the notice. */
export function warn(text) {
  const notice = byId("chat-error", HTMLElement);
  notice.hidden = !text;
  update(notice, [text]);
}

/** @param {Picture} picture */
export function thumbnail({ name, url }) {
  return Object.assign(element("img", "thumbnail"), { src: url, alt: name, title: name });
}

/** @param {Picture[]} list */
export function setPictures(list) {
  pictures = list;
  const entry = (/** @type {Picture} */ picture) => {
    const remove = element("button", "", ["×"]);
    remove.ariaLabel = `Remove ${picture.name}`;
    remove.onclick = () => setPictures(pictures.filter((other) => other !== picture));
    return element("li", "", [thumbnail(picture), remove]);
  };
  tray.replaceChildren(...pictures.map(entry));
}

/** The images, once those that are still being read have come. */
export async function attached() {
  await reading;
  return pictures;
}

/** @param {File} file */
async function add(file) {
  if (cannotSee) throw new Error(cannotSee);
  if (!TYPES.includes(file.type)) {
    throw new Error(
      `it is ${file.type || "of an unknown type"}; save it as PNG, JPEG, WebP or GIF`,
    );
  }
  const reader = new FileReader();
  await new Promise((resolve) => {
    reader.onloadend = resolve;
    reader.readAsDataURL(file);
  });
  if (reader.error) throw reader.error;
  setPictures([...pictures, { name: file.name, url: String(reader.result) }]);
}

/** @param {FileList | null | undefined} files */
function addAll(files) {
  warn("");
  for (const file of files ?? []) {
    const refuse = (/** @type {Error} */ error) =>
      warn(`Cannot add ${file.name}: ${error.message}`);
    reading = reading.then(() => add(file)).catch(refuse);
  }
}

document.addEventListener("paste", (event) => {
  const data = event.clipboardData;
  // Office programs put a picture of the copied text beside it, and the text is what is meant.
  const isText = data?.types.includes("text/html") && data.getData("text/plain").trim();
  if (!data?.files.length || isText) return;
  event.preventDefault();
  addAll(data.files);
});

// Anywhere on the page, since the browser would otherwise leave it to show the file.
for (const kind of /** @type {const} */ (["dragover", "drop"])) {
  document.addEventListener(kind, (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    if (kind === "drop") addAll(event.dataTransfer.files);
  });
}

picker.accept = TYPES.join();
picker.onchange = () => {
  addAll(picker.files);
  picker.value = "";
};
attach.onclick = () => picker.click();

/** @param {State} state */
export function showAttachments({ engine }) {
  cannotSee = engine?.cannot_see ?? null;
  attach.hidden = !engine || cannotSee !== null;
}
