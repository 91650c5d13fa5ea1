// Every expert as one pixel of a canvas that the browser scales up: experts across, layers down.

import { request } from "./api.js";
import { byId, legendEntry, percent, update } from "./dom.js";

/** @import { State } from "./types.d.ts" */
/** @typedef {[number, number, number]} Rgb */

/** @type {{name: string, rgb: Rgb}[]} In the order of the server's codes. */
const TIERS = [
  { name: "on disk", rgb: [240, 163, 58] },
  { name: "in RAM", rgb: [44, 208, 180] },
  { name: "missing", rgb: [255, 72, 72] },
  { name: "on the GPU", rgb: [164, 214, 72] },
];
const MISSING = 2;
/** @type {Rgb[]} */
const MACHINES = [
  [44, 208, 180],
  [116, 148, 255],
  [240, 163, 58],
  [232, 120, 196],
  [164, 214, 72],
  [176, 128, 255],
  [84, 200, 255],
  [236, 220, 96],
];
const HEAT_BITS = 6;
const HOTTEST = 2 ** HEAT_BITS - 1;
const COLDEST_ALPHA = 56;
const FLASH_ALPHA = 215;
const LEAST_RULED_PX = 5;
/** @type {Record<string, [number, number] | undefined>} */
const MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const grid = byId("grid", HTMLElement);
const cells = byId("cells", HTMLCanvasElement);
const flashes = byId("flashes", HTMLCanvasElement);
const cursor = byId("cursor", HTMLElement);
const colour = byId("colour", HTMLSelectElement);
const zoom = byId("zoom", HTMLSelectElement);
const calm = matchMedia("(prefers-reduced-motion: reduce)");

/** @type {[number, number][]} */
let layers = [];
/** @type {string[]} */
let machines = [];
/** For each cell, its machine, then its tier and heat. */
let experts = new Uint8Array();
let seenCalls = 0n;
let isFlashing = false;
/** @type {[number, number] | null} Column and row. */
let chosen = null;

/** @param {number} machine 0 is the coordinator. */
export function machineColour(machine) {
  return `rgb(${MACHINES[machine % MACHINES.length]})`;
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {(cell: number, pixels: Uint8ClampedArray, at: number) => void} shade
 */
function paint(canvas, shade) {
  const image = new ImageData(canvas.width, canvas.height);
  const pixels = image.data;
  let cell = 0;
  layers.forEach(([, count], row) => {
    const start = 4 * row * canvas.width;
    for (let column = 0; column < count; column++) shade(cell++, pixels, start + 4 * column);
  });
  canvas.getContext("2d")?.putImageData(image, 0, 0);
}

function paintCells() {
  if (!experts.length) return;
  const byOwner = colour.value === "owner";
  const [inTier, owned] = [TIERS.map(() => 0), machines.map(() => 0)];
  paint(cells, (cell, pixels, at) => {
    const machine = experts[2 * cell];
    const tier = experts[2 * cell + 1] >> HEAT_BITS;
    const heat = tier === MISSING ? 1 : (experts[2 * cell + 1] & HOTTEST) / HOTTEST;
    const rgb = byOwner && tier !== MISSING ? MACHINES[machine % MACHINES.length] : TIERS[tier].rgb;
    pixels[at] = rgb[0];
    pixels[at + 1] = rgb[1];
    pixels[at + 2] = rgb[2];
    pixels[at + 3] = COLDEST_ALPHA + (255 - COLDEST_ALPHA) * heat;
    inTier[tier]++;
    if (tier !== MISSING) owned[machine]++;
  });
  const tiers = TIERS.map(({ name, rgb }, tier) => ({ name, css: `rgb(${rgb})`, n: inTier[tier] }));
  const owners = machines.map((name, at) => ({ name, css: machineColour(at), n: owned[at] }));
  const kinds = (byOwner ? [...owners, tiers[MISSING]] : tiers).filter(({ n }) => n > 0);
  const entries = kinds.map(({ name, css, n }) =>
    legendEntry(css, `${name}: ${n.toLocaleString()}`),
  );
  update(byId("brain-legend", HTMLElement), entries);
  describe();
}

function describe() {
  let text = `${layers.length} layers × ${cells.width} experts · brighter is used more`;
  cursor.hidden = chosen === null;
  if (chosen) {
    const [column, row] = chosen;
    const cell = layers.slice(0, row).reduce((sum, [, count]) => sum + count, column);
    const [machine, code] = experts.subarray(2 * cell);
    const tier = code >> HEAT_BITS;
    const owner = tier === MISSING ? "" : `, ${machines[machine] ?? "a worker"}`;
    const heat = percent(((code & HOTTEST) / HOTTEST) ** 2);
    text = `layer ${layers[row][0]}, expert ${column}: ${TIERS[tier].name}${owner}, heat ${heat}`;
    cursor.style.left = `${(100 * column) / cells.width}%`;
    cursor.style.top = `${(100 * row) / cells.height}%`;
  }
  update(byId("reading", HTMLElement), [text]);
}

/** @param {[number, number] | null} place Moved onto the grid if it is beyond it. */
function choose(place) {
  if (!experts.length) return;
  const within = (/** @type {number} */ value, /** @type {number} */ count) =>
    Math.max(0, Math.min(count - 1, Math.floor(value)));
  const row = within(place?.[1] ?? 0, layers.length);
  chosen = place && [within(place[0], layers[row][1]), row];
  describe();
}

function rule() {
  const least = Math.min(grid.clientWidth / cells.width, grid.clientHeight / cells.height);
  grid.classList.toggle("ruled", least >= LEAST_RULED_PX);
}

/** @param {State} state */
export function showBrain({ engine, cluster, host }) {
  machines = [host, ...(cluster?.workers ?? []).map((worker) => worker.name)];
  if (!engine?.layers.length || String(engine.layers) === String(layers)) return;
  [layers, experts, chosen] = [engine.layers, new Uint8Array(), null];
  for (const canvas of [cells, flashes]) {
    canvas.width = Math.max(...layers.map(([, count]) => count));
    canvas.height = layers.length;
  }
  grid.style.setProperty("--columns", String(cells.width));
  grid.style.setProperty("--rows", String(cells.height));
  rule();
}

function isShown() {
  return layers.length > 0 && grid.offsetParent !== null;
}

export async function refreshExperts() {
  if (!isShown()) return;
  const fresh = new Uint8Array(await (await request("dashboard/experts")).arrayBuffer());
  // The server may have come back with another model since the state was read.
  if (fresh.length !== layers.reduce((sum, [, count]) => sum + 2 * count, 0)) return;
  experts = fresh;
  paintCells();
}

/** @param {boolean} isBusy Whether the engine is computing. */
export async function refreshFlashes(isBusy) {
  if (isBusy && isShown() && !calm.matches) {
    const body = await (await request(`dashboard/routed?after=${seenCalls}`)).arrayBuffer();
    const routed = new Uint8Array(body, 8);
    seenCalls = new DataView(body).getBigUint64(0, true);
    paint(flashes, (cell, pixels, at) => {
      if (routed[cell >> 3] & (1 << (cell & 7))) {
        pixels[at] = pixels[at + 1] = pixels[at + 2] = 255;
        pixels[at + 3] = FLASH_ALPHA;
      }
    });
    isFlashing = true;
  } else if (isFlashing) {
    paint(flashes, () => {});
    isFlashing = false;
  }
}

colour.onchange = paintCells;
zoom.onchange = () => grid.style.setProperty("--zoom", zoom.value);
new ResizeObserver(rule).observe(grid);

/** @param {PointerEvent} event */
function point({ clientX, clientY }) {
  const { left, top, width, height } = grid.getBoundingClientRect();
  choose([((clientX - left) / width) * cells.width, ((clientY - top) / height) * cells.height]);
}

grid.onpointermove = grid.onpointerdown = point;
grid.onmouseleave = grid.onblur = () => choose(null);
grid.addEventListener("keydown", (event) => {
  const move = MOVES[event.key];
  if (!move) return;
  event.preventDefault();
  choose(chosen ? [chosen[0] + move[0], chosen[1] + move[1]] : [0, 0]);
  cursor.scrollIntoView({ block: "nearest", inline: "nearest" });
});
