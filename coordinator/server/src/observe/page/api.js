// Requests to the server, and the key that they may need.

import { byId } from "./dom.js";

const STORED_KEY = "coli-api-key";
const POLL_TIMEOUT_MS = 15_000;

const dialog = byId("key-dialog", HTMLDialogElement);
const field = byId("key", HTMLInputElement);

/** @type {Promise<void> | null} */
let asking = null;

/** @returns {Promise<void>} */
function askForKey() {
  asking ??= new Promise((resolve) => {
    byId("key-refused", HTMLElement).hidden = !sessionStorage.getItem(STORED_KEY);
    field.value = "";
    dialog.showModal();
    dialog.onclose = () => {
      asking = null;
      resolve();
    };
  });
  return asking;
}

byId("key-form", HTMLFormElement).onsubmit = (event) => {
  event.preventDefault();
  // A header holds bytes, one to a character.
  const utf8 = new TextEncoder().encode(field.value.trim());
  sessionStorage.setItem(STORED_KEY, String.fromCharCode(...utf8));
  dialog.close();
};

/**
 * Asks for the key until the server takes it, and throws the server's message on other errors.
 * @param {string} path
 * @param {RequestInit} [options] Without a signal, the request has a deadline.
 */
export async function request(path, options) {
  for (;;) {
    const key = sessionStorage.getItem(STORED_KEY);
    const headers = new Headers(key ? { authorization: `Bearer ${key}` } : {});
    const signal = options?.signal ?? AbortSignal.timeout(POLL_TIMEOUT_MS);
    const response = await fetch(path, { ...options, headers, signal, cache: "no-store" });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `the server answered ${response.status}`);
    }
    await askForKey();
  }
}

/**
 * The JSON of each server-sent event, up to the closing `[DONE]`.
 * @param {Response} response
 */
export async function* events(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader?.read(); read && !read.done; read = await reader?.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop() ?? "";
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("the connection closed before the reply ended");
}
