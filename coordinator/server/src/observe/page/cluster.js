// A card for each machine, and the latest joins and failures.

import { machineColour } from "./brain.js";
import { bar, byId, bytes, duration, element, percent, swatch, update } from "./dom.js";

/** @import { Engine, State, Worker } from "./types.d.ts" */

const EVENTS_KEPT = 4;
/** @type {Record<Worker["state"], {tone: string, news: string}>} */
const STATES = {
  joined: { tone: "", news: "joined" },
  fetching: { tone: "", news: "is fetching its share" },
  ready: { tone: "good", news: "is ready" },
  silent: { tone: "bad", news: "stopped answering" },
  leaving: { tone: "", news: "is leaving" },
  absent: { tone: "bad", news: "is gone" },
};

const events = byId("events", HTMLElement);

/** @type {Map<string, Worker["state"]> | null} */
let known = null;

/**
 * @typedef {object} Card
 * @property {string} name
 * @property {string} role
 * @property {[string, string]} badge Its text and its tone.
 * @property {number} ram Bytes of weights in RAM.
 * @property {number} disk Bytes of weights on disk alone.
 * @property {number} due Bytes yet to be fetched.
 * @property {Record<string, string>} figures
 * @property {string | null} [trouble]
 */

/**
 * @param {Card} card
 * @param {number} machine
 */
function draw({ name, role, badge, ram, disk, due, figures, trouble }, machine) {
  const title = Object.assign(element("h3", "", [name]), { title: name });
  const state = element("span", `badge ${badge[1]}`, [badge[0]]);
  const parts = [
    { colour: "var(--ram)", size: ram, label: `RAM ${bytes(ram)}` },
    { colour: "var(--disk)", size: disk, label: `disk ${bytes(disk)}` },
  ];
  const pairs = Object.entries(figures).map(([term, value]) =>
    element("div", "", [element("dt", "", [term]), element("dd", "", [value])]),
  );
  return element("li", "machine", [
    element("header", "", [swatch(machineColour(machine)), title, state]),
    element("p", "note", [role]),
    bar(parts, ram + disk + due),
    element("p", "note", [parts.map((part) => part.label).join(" · ")]),
    element("dl", "", pairs),
    trouble ? element("p", "note error", [trouble]) : "",
  ]);
}

/**
 * @param {State} state
 * @returns {Card}
 */
function coordinator({ host, engine, cluster }) {
  const role = cluster ? "coordinator" : "this machine";
  const empty = { name: host, role, ram: 0, disk: 0, due: 0, figures: {} };
  if (!engine) return { ...empty, badge: ["loading", ""] };
  const sliced = cluster?.dense_remote_share ?? 0;
  return {
    ...empty,
    badge: ["ready", "good"],
    ram: engine.dense_bytes + engine.resident_bytes,
    disk: Math.max(0, engine.stored_bytes - engine.resident_bytes),
    figures: {
      work: percent(1 - engine.remote_uses / engine.uses),
      [cluster ? "hits, all" : "hits"]: percent(engine.hit_rate),
      process: bytes(engine.rss_bytes),
      ...(sliced > 0 && { "dense work": percent(1 - sliced) }),
    },
  };
}

/**
 * @param {Worker} worker
 * @param {number} experts
 * @param {Engine | null} engine
 * @returns {Card}
 */
function member(worker, experts, engine) {
  const fetched =
    worker.state === "fetching" ? ` ${percent(worker.held_bytes / worker.share_bytes)}` : "";
  const failovers = worker.failovers ? ` · failovers: ${worker.failovers}` : "";
  return {
    name: worker.name,
    role: `${worker.address.replace(/:\d+$/, "")} · ${worker.transport}${failovers}`,
    badge: [worker.state + fetched, STATES[worker.state].tone],
    ram: worker.resident_bytes + worker.held_slice_bytes,
    disk: Math.max(0, worker.held_bytes - worker.resident_bytes),
    due: worker.share_bytes - worker.held_bytes + worker.slice_bytes - worker.held_slice_bytes,
    figures: {
      share: percent(worker.share_experts / experts),
      work: percent(engine && worker.expert_calls / engine.uses),
      hits: percent(worker.hit_rate),
      latency: duration(worker.round_trip_seconds),
      ...(worker.slice_bytes > 0 && { slices: bytes(worker.held_slice_bytes) }),
    },
    trouble: worker.trouble,
  };
}

/** @param {Worker[]} workers */
function announce(workers) {
  const states = new Map(workers.map((worker) => [worker.name, worker.state]));
  for (const [name, state] of states) {
    if (!known || known.get(name) === state) continue;
    const joined = known.has(name) || state === "joined" ? "" : "joined and ";
    const time = new Date().toLocaleTimeString();
    events.prepend(element("li", "", [`${time} · ${name} ${joined}${STATES[state].news}`]));
    events.children[EVENTS_KEPT]?.remove();
  }
  known = states;
}

/** @param {State} state */
export function showCluster(state) {
  const { cluster, engine } = state;
  const workers = cluster?.workers.map((worker) => member(worker, cluster.experts, engine)) ?? [];
  update(byId("machines", HTMLElement), [coordinator(state), ...workers].map(draw));
  let note = engine ? "Start with --cluster-listen to let other machines lend RAM and disks." : "";
  if (cluster) {
    const bottleneck = state.bottleneck ?? "Nothing has been computed yet.";
    note = workers.length ? `Bottleneck: ${bottleneck}` : "No worker has joined.";
  }
  update(byId("cluster-note", HTMLElement), [note]);
  announce(cluster?.workers ?? []);
}
