// The Markdown that models write, as elements. HTML stays text, and images are never loaded.

import { element } from "./dom.js";

/** @import { Child } from "./dom.js" */

const MAX_DEPTH = 8;
const FENCE = /^ {0,3}(`{3,}|~{3,})\s*([^\s`]*)/;
const HEADING = /^(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

// Spans are bounded, so that a long run of stray markers takes linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#[\]])/,
    /(?<ticks>`{1,2})(?<code>[^`].{0,500}?)\k<ticks>/,
    /\*\*(?<strong>\S.{0,500}?)\*\*(?!\*)/,
    /\*(?<em>[^\s*](?:[^*\n]{0,500}[^\s*])?)\*/,
    /\b_(?<slanted>[^_\n]{1,500})_\b/,
    /~~(?<del>.{1,500}?)~~/,
    /!?\[(?<label>[^[\]\n]{1,500})\]\((?<url>https?:\/\/[^\s)]{1,2000})\)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

/**
 * @param {string} text
 * @param {number} depth
 * @returns {Child[]}
 */
function inline(text, depth) {
  if (depth > MAX_DEPTH) return [text];
  /** @type {Child[]} */
  const children = [];
  let done = 0;
  for (const match of text.matchAll(INLINE)) {
    children.push(text.slice(done, match.index), span(match.groups ?? {}, depth + 1));
    done = match.index + match[0].length;
  }
  children.push(text.slice(done));
  return children;
}

/**
 * @param {Record<string, string>} groups
 * @param {number} depth
 * @returns {Child}
 */
function span({ escaped, code, strong, em, slanted, del, label, url }, depth) {
  if (escaped) return escaped;
  if (code) return element("code", "", [code]);
  if (strong) return element("strong", "", inline(strong, depth));
  if (del) return element("del", "", inline(del, depth));
  if (!url) return element("em", "", inline(em ?? slanted, depth));
  const link = element("a", "", inline(label, depth));
  return Object.assign(link, { href: url, title: url, target: "_blank", rel: "noreferrer" });
}

/** @param {string} line */
function startsBlock(line) {
  return [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(line));
}

/** Reads lines into blocks, one block at a time. */
class Parser {
  at = 0;

  /**
   * @param {string[]} lines
   * @param {number} depth
   */
  constructor(lines, depth) {
    this.lines = lines;
    this.depth = depth;
  }

  /** @param {(line: string) => boolean} belongs */
  take(belongs) {
    const start = this.at;
    while (this.at < this.lines.length && belongs(this.lines[this.at])) this.at++;
    return this.lines.slice(start, this.at);
  }

  /** Passes blank lines, and says whether a block follows. */
  hasMore() {
    this.take((line) => !line.trim());
    return this.at < this.lines.length;
  }

  /**
   * @param {string[]} lines
   * @returns {Child[]}
   */
  nested(lines) {
    if (this.depth >= MAX_DEPTH) return [lines.join("\n")];
    const parser = new Parser(lines, this.depth + 1);
    const blocks = [];
    while (parser.hasMore()) blocks.push(parser.block());
    return blocks;
  }

  /** @returns {HTMLElement} */
  block() {
    const line = this.lines[this.at];
    const [fence, heading] = [FENCE.exec(line), HEADING.exec(line)];
    if (fence) return this.code(fence[1], fence[2]);
    if (heading || RULE.test(line)) {
      this.at++;
      if (!heading) return element("hr");
      return element(heading[1].length <= 2 ? "h3" : "h4", "", inline(heading[2], 0));
    }
    if (QUOTE.test(line)) {
      const quoted = this.take((next) => QUOTE.test(next));
      return element("blockquote", "", this.nested(quoted.map((next) => next.replace(QUOTE, ""))));
    }
    if (ITEM.test(line)) return this.list(ITEM.exec(line)?.[1]);
    if (this.isAtTable()) return this.table();
    const prose = this.take((next) => !!next.trim() && !startsBlock(next) && !this.isAtTable());
    return element("p", "", inline(prose.join("\n"), 0));
  }

  /**
   * An open fence runs to the end, as it does while its code is still streaming.
   * @param {string} fence
   * @param {string} language
   */
  code(fence, language) {
    this.at++;
    const code = this.take((line) => !line.trim().startsWith(fence));
    this.at++;
    const block = element("pre", "", [element("code", "", [code.join("\n")])]);
    if (language) block.dataset.language = language;
    return block;
  }

  /** @param {string | undefined} firstNumber */
  list(firstNumber) {
    const list = firstNumber
      ? Object.assign(element("ol"), { start: +firstNumber })
      : element("ul");
    while (this.hasMore()) {
      const marker = ITEM.exec(this.lines[this.at]);
      if (!marker || !marker[1] !== !firstNumber) break;
      const first = this.lines[this.at++].slice(marker[0].length);
      const indent = new RegExp(`^ {0,${marker[0].length}}`);
      const margin = " ".repeat(marker[0].search(/\S/) + 2);
      const rest = this.take((line) => !line.trim() || line.startsWith(margin));
      const lines = [first, ...rest.map((line) => line.replace(indent, ""))];
      list.append(element("li", "", this.nested(lines)));
    }
    return list;
  }

  isAtTable() {
    return this.lines[this.at].includes("|") && TABLE_RULE.test(this.lines[this.at + 1] ?? "");
  }

  table() {
    const [head, , ...body] = this.take((line) => line.includes("|"));
    /**
     * @param {string} line
     * @param {"th" | "td"} tag
     */
    const row = (line, tag) => {
      const cells = line
        .trim()
        .replace(/^\||\|$/g, "")
        .split(/(?<!\\)\|/);
      return element(
        "tr",
        "",
        cells.map((cell) => element(tag, "", inline(cell.trim(), 0))),
      );
    };
    const rows = [row(head, "th"), ...body.map((line) => row(line, "td"))];
    return element("div", "table", [element("table", "", rows)]);
  }
}

/** Text that grows. Only its last two blocks can still change, so only they are parsed again. */
export class Markdown {
  view = element("div", "markdown");
  text = "";
  #shown = 0;
  #openFrom = 0;
  /** @type {HTMLElement[]} */
  #open = [];

  render() {
    if (this.#shown === this.text.length) return;
    this.#shown = this.text.length;
    const parser = new Parser(this.text.split(/\r?\n/).slice(this.#openFrom), 0);
    const [starts, blocks] = [[0], /** @type {HTMLElement[]} */ ([])];
    while (parser.hasMore()) {
      starts.push(parser.at);
      blocks.push(parser.block());
    }
    for (const block of this.#open) block.remove();
    for (const block of blocks) this.view.append(block);
    this.#open = blocks.slice(-2);
    this.#openFrom += starts.at(-2) ?? 0;
  }
}
