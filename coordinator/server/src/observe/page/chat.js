// The conversation, over the server's own OpenAI route.

import { events, request } from "./api.js";
import { byId, duration, element, percent, short, sleep, update } from "./dom.js";

/** @import { State } from "./types.d.ts" */

/** The page often shares its cores with the model, so it does not paint every token. */
const PAINT_MS = 150;
const FOLLOW_MARGIN_PX = 48;

const log = byId("messages", HTMLElement);
const form = byId("composer", HTMLFormElement);
const prompt = byId("prompt", HTMLTextAreaElement);
const send = byId("send", HTMLButtonElement);
const stop = byId("stop", HTMLButtonElement);

/** @type {{role: string, content: string, reasoning_content?: string}[]} */
let history = [];
/** @type {Answer | null} */
let current = null;

/** The page's content policy lets no other string become markup. */
const policy = window.trustedTypes?.createPolicy("markdown", { createHTML: (html) => html });

/** Text that grows, shown as the server renders it. HTML in the text stays text. */
class Markdown {
  view = element("div", "markdown");
  text = "";
  #shown = "";
  #isRendering = false;

  /** Catches up with the text, with one request at a time. */
  async render() {
    if (this.#isRendering) return;
    this.#isRendering = true;
    while (this.#shown !== this.text) {
      this.#shown = this.text;
      const blocks = await blocksOf(this.text).catch(() => [element("p", "", [this.#shown])]);
      followingTheEnd(() => update(this.view, blocks));
      await sleep(PAINT_MS);
    }
    this.#isRendering = false;
  }
}

/** @param {string} text */
async function blocksOf(text) {
  const html = await (await request("dashboard/markdown", { method: "POST", body: text })).text();
  const holder = element("div");
  holder.innerHTML = policy?.createHTML(html) ?? html;
  for (const link of holder.querySelectorAll("a")) {
    Object.assign(link, { title: link.href, target: "_blank", rel: "noreferrer" });
  }
  for (const block of holder.querySelectorAll("pre")) {
    const language = block.firstElementChild?.className.replace("language-", "");
    if (language) block.dataset.language = language;
  }
  return [...holder.children];
}

/**
 * Makes a change to the log, and keeps its end in view unless the reader has scrolled away.
 * @param {() => void} change
 */
function followingTheEnd(change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_MARGIN_PX;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

class Answer {
  aborter = new AbortController();
  content = new Markdown();
  reasoning = new Markdown();
  fold = element("details", "", [element("summary", "", ["Reasoning"]), this.reasoning.view]);
  footer = element("p", "note");
  view = element("article", "answer", [this.fold, this.content.view, this.footer]);
  /** What the server is doing before the first token. */
  waiting = "waiting";
  ending = "";
  /** An estimate from the deltas, until the server's count comes. */
  tokens = 0;
  askedAt = performance.now();
  firstAt = 0;
  lastAt = 0;

  /** @param {Response} response */
  async read(response) {
    for await (const event of events(response)) {
      if (event.error) throw new Error(event.error.message);
      const { delta, finish_reason } = event.choices[0] ?? {};
      if (delta?.content || delta?.reasoning_content) {
        this.content.text += delta.content ?? "";
        this.reasoning.text += delta.reasoning_content ?? "";
        this.tokens++;
        this.lastAt = performance.now();
        this.firstAt ||= this.lastAt;
      }
      if (finish_reason === "length") this.ending = "cut off at the length limit";
      this.tokens = event.usage?.completion_tokens ?? this.tokens;
    }
  }

  paint() {
    this.reasoning.render();
    this.content.render();
    followingTheEnd(() => {
      this.fold.hidden = !this.reasoning.text;
      update(this.footer, [this.figures()]);
    });
  }

  figures() {
    if (!this.firstAt) return this.ending || this.waiting;
    const seconds = (this.lastAt - this.firstAt) / 1000;
    const speed = seconds > 0 && `${short((this.tokens - 1) / seconds)} tok/s`;
    const first = `first token ${duration((this.firstAt - this.askedAt) / 1000)}`;
    return [`${this.tokens} tok`, speed, first, this.ending].filter(Boolean).join(" · ");
  }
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

/** @param {string} text */
async function ask(text) {
  const [answer, conversation, question] = [new Answer(), history, { role: "user", content: text }];
  log.append(element("p", "question", [text]), answer.view);
  answer.paint();
  log.scrollTop = log.scrollHeight;
  setCurrent(answer);
  const painting = setInterval(() => answer.paint(), PAINT_MS);
  const body = JSON.stringify({
    messages: [...conversation, question],
    enable_thinking: byId("think", HTMLInputElement).checked,
    stream: true,
    stream_options: { include_usage: true },
  });
  const { signal } = answer.aborter;
  try {
    await answer.read(await request("v1/chat/completions", { method: "POST", body, signal }));
    answer.waiting = "the model wrote nothing";
  } catch (error) {
    answer.ending = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted && error instanceof Error) {
      answer.footer.before(element("p", "error", [error.message]));
    }
  }
  clearInterval(painting);
  answer.paint();
  const [content, reasoning] = [answer.content.text, answer.reasoning.text];
  if (content || reasoning) {
    const reply = { role: "assistant", content, reasoning_content: reasoning || undefined };
    conversation.push(question, reply);
  } else if (conversation === history) {
    // A question that got no answer is not part of the conversation, and can be sent again.
    prompt.value ||= text;
  }
  setCurrent(null);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const text = prompt.value;
  if (current || send.disabled || !text.trim()) return;
  prompt.value = "";
  ask(text);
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
  history = [];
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
