// What `/dashboard/state` holds, what the chat keeps, and the one browser API that TypeScript does not know.

declare global {
  interface Window {
    trustedTypes?: { createPolicy(name: string, rules: HtmlPolicy): HtmlPolicy };
  }
}

interface HtmlPolicy {
  createHTML(html: string): string;
}

export interface State {
  model: string;
  host: string;
  progress: Progress | null;
  engine: Engine | null;
  scheduler: Scheduler | null;
  cluster: Cluster | null;
  /** That of the latest turn, or of the first while it runs. */
  bottleneck: string | null;
  /** Newest first. */
  turns: Turn[];
}

export interface Progress {
  label: string;
  done: number;
  total: number;
}

export interface Engine {
  /** The number of each layer that has experts, and how many it has. */
  layers: [number, number][];
  dense_bytes: number;
  resident_bytes: number;
  stored_bytes: number;
  rss_bytes: number;
  uses: number;
  remote_uses: number;
  hit_rate: number | null;
  /** Why the model cannot be shown images, if so. */
  cannot_see: string | null;
  /** The model's own settings, by their fields of a request. */
  sampling: Record<string, number | undefined>;
}

export interface Scheduler {
  queued: number;
  running: { prompt_tokens: number; prefilled_tokens: number }[];
}

export interface Cluster {
  experts: number;
  missing_experts: number;
  dense_remote_share: number;
  workers: Worker[];
}

export interface Worker {
  name: string;
  address: string;
  transport: string;
  state: "joined" | "fetching" | "ready" | "silent" | "leaving" | "absent";
  share_experts: number;
  share_bytes: number;
  held_bytes: number;
  resident_bytes: number;
  slice_bytes: number;
  held_slice_bytes: number;
  hit_rate: number | null;
  round_trip_seconds: number;
  trouble: string | null;
  expert_calls: number;
  failovers: number;
}

export interface Turn {
  id: number;
  finish: "stop" | "length" | "cancelled" | "failed";
  prompt_tokens: number;
  generated_tokens: number;
  queue_s: number;
  prefill_s: number;
  decode_s: number;
  decode_tok_s: number | null;
  phases: [string, number][];
  bottleneck: string | null;
}

export interface Picture {
  name: string;
  /** A `data:` URL. */
  url: string;
}

export interface Question {
  text: string;
  pictures: Picture[];
}

export interface SavedAnswer {
  content: string;
  reasoning: string;
  figures: string;
}
