// Where each turn's time went.

import { bar, byId, duration, element, legendEntry, percent, short, update } from "./dom.js";

/** @import { State, Turn } from "./types.d.ts" */

/** @type {Record<string, string>} */
const COLOURS = {
  attention: "var(--dense)",
  experts: "var(--ram)",
  "disk wait": "var(--disk)",
  "network wait": "var(--network)",
  head: "var(--other)",
};

update(
  byId("profile-legend", HTMLElement),
  Object.entries(COLOURS).map(([name, colour]) => legendEntry(colour, name)),
);

/** @param {Turn} turn */
function draw(turn) {
  const total = turn.phases.reduce((sum, [, seconds]) => sum + seconds, 0);
  const parts = turn.phases.map(([name, size]) => ({
    colour: COLOURS[name] ?? "var(--other)",
    size,
    label: `${name} ${duration(size)} (${percent(size / total)})`,
  }));
  const figures = [
    `Turn ${turn.id}`,
    `${turn.prompt_tokens} tok in, ${turn.generated_tokens} out`,
    duration(turn.queue_s + turn.prefill_s + turn.decode_s),
    turn.decode_tok_s && `${short(turn.decode_tok_s)} tok/s`,
    ["cancelled", "failed"].includes(turn.finish) && turn.finish,
  ];
  return element("li", "", [
    element("p", "note", [figures.filter(Boolean).join(" · ")]),
    bar(parts, total),
    element("p", "", [turn.bottleneck ?? "Nothing was computed."]),
  ]);
}

let shown = "";

/** @param {State} state */
export function showProfile({ turns, bottleneck }) {
  const isOfNoTurn = bottleneck && !turns.some((turn) => turn.bottleneck);
  update(byId("profile-note", HTMLElement), isOfNoTurn ? [`So far: ${bottleneck}`] : []);
  const newest = JSON.stringify(turns.slice(0, 1));
  if (newest !== shown) update(byId("turns", HTMLElement), turns.map(draw));
  shown = newest;
}
