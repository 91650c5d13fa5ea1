// The conversation, over the server's own OpenAI route.

import { Answer, PAINT_MS } from "./answer.js";
import { request } from "./api.js";
import { attached, setPictures, thumbnail, warn } from "./attachments.js";
import { byId, element, percent } from "./dom.js";
import { forgetTurns, loadTurns, otherTabs, saveTurn } from "./saved.js";
import { areSettingsValid, requestFields, systemMessages } from "./settings.js";

/** @import { Question, State } from "./types.d.ts" */

/** A reload in the middle of a reply loses no more than this of it. */
const SAVE_MS = 1000;

const log = byId("messages", HTMLElement);
const form = byId("composer", HTMLFormElement);
const prompt = byId("prompt", HTMLTextAreaElement);
const send = byId("send", HTMLButtonElement);
const stop = byId("stop", HTMLButtonElement);

/** @type {{question: Question, answer: Answer}[]} */
let turns = [];
/** @type {Answer | null} */
let current = null;

/** @param {Error} error */
function warnUnsaved(error) {
  warn(`This browser cannot keep the conversation, so a reload will end it: ${error.message}`);
}

/** @param {Question} question */
function addTurn(question) {
  const turn = { question, answer: new Answer(retry) };
  turns.push(turn);
  const pictures = element("span", "pictures", question.pictures.map(thumbnail));
  log.append(element("p", "question", [pictures, question.text]), turn.answer.view);
  return turn;
}

async function restore() {
  const saved = await loadTurns();
  if (current) return;
  turns = [];
  log.replaceChildren();
  for (const [question, answer] of saved) addTurn(question).answer.restore(answer);
  log.scrollTop = log.scrollHeight;
}

/** @param {Answer | null} answer */
function setCurrent(answer) {
  current = answer;
  if (document.activeElement === send || document.activeElement === stop) prompt.focus();
  send.hidden = answer !== null;
  stop.hidden = answer === null;
  // A screen reader then reads the reply once, and not at each paint.
  log.ariaBusy = String(answer !== null);
}

/** @param {Question} question */
function userMessage({ text, pictures }) {
  const images = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: images.length ? [...images, { type: "text", text }] : text };
}

/** The request for the last turn's answer. A question that got none is not in the conversation. */
function requestBody() {
  const messages = turns.flatMap(({ question, answer }, at) => {
    if (at === turns.length - 1) return [userMessage(question)];
    const { content, reasoning } = answer.saved;
    const reply = { role: "assistant", content, reasoning_content: reasoning || undefined };
    return answer.hasText ? [userMessage(question), reply] : [];
  });
  return JSON.stringify({
    messages: [...systemMessages(), ...messages],
    ...requestFields(),
    stream: true,
    stream_options: { include_usage: true },
  });
}

/** @param {Answer} [replaced] It comes back if the new answer has no text. */
async function answerLast(replaced) {
  const [conversation, at] = [turns, turns.length - 1];
  const { question, answer } = turns[at];
  answer.paint();
  log.scrollTop = log.scrollHeight;
  setCurrent(answer);
  const interrupted = () => ({ ...answer.saved, figures: "stopped when the page was left" });
  const saveSoFar = () => {
    if (answer.hasText && conversation === turns) saveTurn(at, interrupted()).catch(warnUnsaved);
  };
  if (!replaced) saveTurn(at, interrupted(), question).catch(warnUnsaved);
  const timers = [setInterval(() => answer.paint(), PAINT_MS), setInterval(saveSoFar, SAVE_MS)];
  const { signal } = answer.aborter;
  try {
    const options = { method: "POST", body: requestBody(), signal };
    await answer.read(await request("v1/chat/completions", options));
    answer.waiting = "the model wrote nothing";
  } catch (error) {
    answer.ending = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted && error instanceof Error) {
      answer.footer.before(element("p", "error", [error.message]));
    }
  }
  timers.forEach(clearInterval);
  if (!answer.hasText && replaced?.hasText) answer.restore(replaced.saved);
  if (conversation === turns) {
    // A question that got no answer is given back, so that it can be changed and sent again.
    if (!answer.hasText && !prompt.value) {
      prompt.value = question.text;
      setPictures([...new Set([...question.pictures, ...(await attached())])]);
    }
    await saveTurn(at, answer.saved, question).catch(warnUnsaved);
  }
  answer.paint();
  setCurrent(null);
}

function canAsk() {
  return !current && !send.disabled && areSettingsValid();
}

function retry() {
  const turn = turns.at(-1);
  if (!turn || !canAsk()) return;
  const replaced = turn.answer;
  if (!replaced.hasText && prompt.value === turn.question.text) {
    prompt.value = "";
    setPictures([]);
  }
  turn.answer = new Answer(retry);
  replaced.view.replaceWith(turn.answer.view);
  prompt.focus();
  answerLast(replaced);
}

const restored = restore().catch(warnUnsaved);
otherTabs.onmessage = () => restore().catch(warnUnsaved);

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  await restored;
  const question = { pictures: await attached(), text: prompt.value };
  if (!(question.text.trim() || question.pictures.length) || !canAsk()) return;
  prompt.value = "";
  setPictures([]);
  warn("");
  addTurn(question);
  answerLast();
});

prompt.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    form.requestSubmit();
  }
});

stop.onclick = () => current?.aborter.abort();

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") current?.aborter.abort();
});

byId("clear", HTMLButtonElement).onclick = () => {
  current?.aborter.abort();
  turns = [];
  forgetTurns().catch(warnUnsaved);
  log.replaceChildren();
  prompt.focus();
};

prompt.focus();

export function isAnswering() {
  return current !== null;
}

/** @param {State} state */
export function showChat({ scheduler }) {
  send.disabled = scheduler === null;
  if (!current || !scheduler) return;
  // The server does not say which of several replies is this page's.
  const [job] = scheduler.running.length + scheduler.queued === 1 ? scheduler.running : [];
  const progress = job && percent(job.prefilled_tokens / job.prompt_tokens);
  current.waiting = progress ? `reading the prompt: ${progress}` : "waiting";
}
