// Building elements and formatting numbers. Strings only ever become text nodes.

/** @typedef {Node | string} Child */

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} type
 * @returns {T}
 */
export function byId(id, type) {
  const found = document.getElementById(id);
  if (found instanceof type) return found;
  throw new Error(`the page has no #${id}`);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {Child[]} children
 */
export function element(tag, className = "", children = []) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children) made.append(child);
  return made;
}

/**
 * Leaves equal children alone, so that a poll costs no layout and clears no selection.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function update(parent, children) {
  children.forEach((child, index) => {
    const fresh = typeof child === "string" ? new Text(child) : child;
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (!old.isEqualNode(fresh)) old.replaceWith(fresh);
  });
  while (parent.childNodes.length > children.length) parent.lastChild?.remove();
}

/** @param {string} colour */
export function swatch(colour) {
  const made = element("span", "swatch");
  made.style.background = colour;
  return made;
}

/**
 * @param {string} colour
 * @param {string} text
 */
export function legendEntry(colour, text) {
  return element("li", "", [swatch(colour), text]);
}

/**
 * @param {{colour: string, size: number, label: string}[]} parts
 * @param {number} whole
 */
export function bar(parts, whole) {
  const made = element("div", "bar");
  for (const { colour, size, label } of parts) {
    const part = made.appendChild(element("span"));
    part.style.background = colour;
    part.style.width = `${whole > 0 ? ((100 * size) / whole).toFixed(1) : 0}%`;
    part.title = label;
  }
  made.role = "img";
  made.ariaLabel = parts.map((part) => part.label).join(", ");
  return made;
}

/** @param {number} value */
export function short(value) {
  return value >= 100 ? value.toFixed(0) : String(Number(value.toPrecision(value >= 10 ? 3 : 2)));
}

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, count)) / 3));
  return `${short(count / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 1) return `${short(seconds * 1000)} ms`;
  return seconds < 120 ? `${short(seconds)} s` : `${short(seconds / 60)} min`;
}

/** @param {number | null} share */
export function percent(share) {
  return share === null || !Number.isFinite(share) ? "–" : `${Math.round(100 * share)}%`;
}

/** @param {number} milliseconds */
export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
