// One reply: its text as it streams, its figures, and its buttons.

import { events, request } from "./api.js";
import { byId, duration, element, short, sleep, update } from "./dom.js";

/** @import { SavedAnswer } from "./types.d.ts" */

/** The page often shares its cores with the model, so it does not paint every token. */
export const PAINT_MS = 150;
const FOLLOW_MARGIN_PX = 48;
const COPIED_MS = 1500;

const log = byId("messages", HTMLElement);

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

export class Answer {
  aborter = new AbortController();
  content = new Markdown();
  reasoning = new Markdown();
  fold = element("details", "", [element("summary", "", ["Reasoning"]), this.reasoning.view]);
  footer = element("p", "note");
  copy = element("button", "", ["Copy"]);
  retry = element("button", "retry", ["Retry"]);
  buttons = element("div", "buttons", [this.copy, this.retry]);
  view = element("article", "answer", [this.fold, this.content.view, this.footer, this.buttons]);
  /** What the server is doing before the first token. */
  waiting = "waiting";
  ending = "";
  /** An estimate from the deltas, until the server's count comes. */
  tokens = 0;
  askedAt = performance.now();
  firstAt = 0;
  lastAt = 0;

  /** @param {() => void} retry */
  constructor(retry) {
    this.retry.onclick = retry;
    this.copy.onclick = () => this.#copy();
  }

  get hasText() {
    return Boolean(this.content.text || this.reasoning.text);
  }

  /** @returns {SavedAnswer} */
  get saved() {
    return { content: this.content.text, reasoning: this.reasoning.text, figures: this.figures() };
  }

  /** @param {SavedAnswer} saved */
  restore({ content, reasoning, figures }) {
    this.content.text = content;
    this.reasoning.text = reasoning;
    this.ending = figures;
    this.paint();
  }

  async #copy() {
    // A page that is reached over plain HTTP has no clipboard, and can only copy a selection.
    const copySelection = () => {
      getSelection()?.selectAllChildren(this.content.view);
      return document.execCommand("copy");
    };
    const written = navigator.clipboard?.writeText(this.content.text).then(() => true);
    const isCopied = (await written?.catch(() => false)) || copySelection();
    update(this.copy, [isCopied ? "Copied" : "Not copied"]);
    await sleep(COPIED_MS);
    update(this.copy, ["Copy"]);
  }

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
      this.copy.hidden = !this.content.text;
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
