//! What `/metrics` reports.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use coli_cluster::{WorkerState, WorkerStatus};
use coli_engine::Engine;
use coli_engine::card::CardStats;
use coli_engine::scheduler::{self, Turn};
use prometheus_client::encoding::text;
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;

use super::Observer;
use super::ledger::Ledger;
use super::readings::{Readings, distinct};
use crate::state::Server;

pub fn scrape(observer: &Observer, server: &Server) -> Response {
    let (mut registry, mut readings) = (Registry::with_prefix("coli"), Readings::default());
    let is_ready = server.ready_scheduler().is_ok();
    readings.add(Gauge, "ready", "Whether requests can be served", f64::from(is_ready));
    readings.add(Gauge, "resident_memory_bytes", "RAM in use", coli_host::rss_bytes() as f64);
    if let Some(scheduler) = server.scheduler() {
        readings.engine(scheduler.engine());
        readings.requests(&scheduler.status(), &mut observer.ledger.lock());
    }
    if let Some(cluster) = observer.cluster() {
        readings.cluster(&cluster.status());
    }
    registry.register_collector(Box::new(readings));

    let ledger = observer.ledger.lock();
    for (name, help, histogram) in [
        ("queue_wait_seconds", "Time in the queue", &ledger.queue_wait),
        ("first_token_seconds", "Time to the first token, queue included", &ledger.first_token),
        ("token_interval_seconds", "A reply's mean time between tokens", &ledger.token_interval),
    ] {
        registry.register(name, help, histogram.clone());
    }
    drop(ledger);

    let mut body = String::new();
    match text::encode_registry(&mut body, &registry) {
        Ok(()) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], body).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

type WorkerReading = (MetricType, &'static str, &'static str, fn(&WorkerStatus) -> Option<f64>);

#[rustfmt::skip]
const WORKER_READINGS: [WorkerReading; 14] = [
    (Gauge, "worker_ready", "Whether it holds its share and answers heartbeats", |w| Some(f64::from(w.state == WorkerState::Ready))),
    (Gauge, "worker_round_trip_seconds", "Latency of its link", |w| Some(w.round_trip_seconds)),
    (Gauge, "worker_share_bytes", "Size of the experts assigned to it", |w| Some(w.share_bytes as f64)),
    (Gauge, "worker_held_bytes", "The part of its share that it has fetched", |w| Some(w.held_bytes as f64)),
    (Gauge, "worker_resident_bytes", "Size of the experts in its RAM", |w| Some(w.resident_bytes as f64)),
    (Gauge, "worker_slice_bytes", "Size of the dense slices in its RAM", |w| Some(w.held_slice_bytes as f64)),
    (Counter, "worker_dense_bytes_total", "Dense weights that it multiplied", |w| Some(w.counters.dense_bytes as f64)),
    (Gauge, "worker_hit_ratio", "Share of its expert uses that needed no disk read", |w| w.hit_rate),
    (Counter, "worker_expert_uses_total", "Experts that it computed", |w| Some(w.counters.expert_calls as f64)),
    (Counter, "worker_wait_seconds_total", "Time spent idle, waiting for it", |w| Some(w.counters.waited_seconds)),
    (Counter, "worker_failovers_total", "Calls to it that were sent again to another machine", |w| Some(w.counters.failovers as f64)),
    (Counter, "worker_disk_read_bytes_total", "Expert bytes that it read from disk", |w| Some(w.counters.disk_bytes as f64)),
    (Counter, "worker_sent_bytes_total", "Bytes of calls sent to it", |w| Some(w.counters.sent_bytes as f64)),
    (Counter, "worker_received_bytes_total", "Bytes of answers received from it", |w| Some(w.counters.received_bytes as f64)),
];

impl Readings {
    fn requests(&mut self, status: &scheduler::Status, ledger: &mut Ledger) {
        let scheduler::Status { queued, running, cache, totals } = status;
        let outcomes = [
            ("completed", totals.completed),
            ("cancelled", totals.cancelled),
            ("failed", totals.failed),
            ("rejected", totals.rejected),
        ];
        let family = (Counter, "requests_total", "Replies that have ended, and those turned away");
        self.add_by("outcome", family, outcomes.map(|(outcome, count)| (outcome, count as f64)));
        let generated = ledger.generated_tokens(running);
        for (kind, name, help, value) in [
            (Gauge, "queued_requests", "Replies that wait for their turn", *queued as u64),
            (Gauge, "running_requests", "Replies being computed", running.len() as u64),
            (Counter, "preemptions_total", "Replies sent back to the queue", totals.preempted),
            (
                Counter,
                "prompt_tokens_total",
                "Prompt tokens of ended replies",
                totals.prompt_tokens,
            ),
            (Counter, "cached_tokens_total", "Those from the prefix cache", totals.cached_tokens),
            (Counter, "generated_tokens_total", "Tokens generated so far", generated),
            (Counter, "drafted_tokens_total", "Tokens guessed ahead", totals.drafted_tokens),
            (Counter, "accepted_tokens_total", "Guesses that held", totals.accepted_tokens),
            (Gauge, "prefix_cache_bytes", "RAM held by cached prefixes", cache.bytes),
        ] {
            self.add(kind, name, help, value as f64);
        }
        let latest = |speed: fn(&Turn) -> Option<f64>| {
            ledger.recent.iter().find_map(|ended| speed(&ended.turn))
        };
        let speeds =
            [("prefill", latest(Turn::prefill_tok_s)), ("decode", latest(Turn::decode_tok_s))];
        let family = (Gauge, "tokens_per_second", "Speed of the latest reply");
        self.add_by("phase", family, speeds.into_iter().filter_map(|(phase, v)| Some((phase, v?))));
    }

    fn engine(&mut self, engine: &Engine) {
        let stats = engine.stats();
        let phases =
            stats.phases().map(|(name, time)| (name.replace(' ', "_"), time.as_secs_f64()));
        self.add_by("phase", (Counter, "engine_seconds_total", "Where the time went"), phases);
        let experts = stats.experts;
        for (name, help, value) in [
            ("expert_uses_total", "Experts computed, each once a call", experts.uses),
            ("expert_hits_total", "Uses that needed no disk read", experts.hits),
            ("expert_remote_uses_total", "Uses that workers served", experts.remote_uses),
            ("disk_read_bytes_total", "Expert bytes read, by workers too", experts.bytes_read),
        ] {
            self.add(Counter, name, help, value as f64);
        }
        let capacity = engine.experts().cache_bytes() as f64;
        self.add(Gauge, "expert_cache_capacity_bytes", "RAM allowed for experts here", capacity);
        stats.gpu.into_iter().for_each(|gpu| self.gpu(gpu));
    }

    fn gpu(&mut self, CardStats { device, weight_bytes, failed, counts }: CardStats) {
        let family = (Gauge, "gpu_up", "Whether the GPU is in use, and has not failed");
        self.add_by("device", family, [(device, f64::from(!failed))]);
        for (kind, name, help, value) in [
            (Gauge, "gpu_weight_bytes", "Dense weights and experts on the GPU", weight_bytes),
            (Counter, "gpu_expert_hits_total", "Uses of experts that it had", counts.expert_hits),
            (Counter, "gpu_promotions_total", "Experts that entered its cache", counts.promotions),
            (Counter, "gpu_submissions_total", "Command buffers submitted", counts.submissions),
            (Counter, "gpu_readbacks_total", "Waits for its results", counts.readbacks),
            (Counter, "gpu_dispatches_total", "Kernels launched", counts.dispatches),
            (Counter, "gpu_upload_bytes_total", "Bytes sent to it", counts.upload_bytes),
            (Counter, "gpu_readback_bytes_total", "Bytes read from it", counts.readback_bytes),
        ] {
            self.add(kind, name, help, value as f64);
        }
        self.add(
            Counter,
            "gpu_wait_seconds_total",
            "Time spent waiting for it",
            counts.wait.as_secs_f64(),
        );
    }

    fn cluster(&mut self, status: &coli_cluster::Status) {
        let missing = status.missing_experts as f64;
        self.add(Gauge, "missing_experts", "Experts that no machine can compute", missing);
        let names = distinct(status.workers.iter().map(|worker| worker.name.as_str()));
        for (kind, name, help, read) in WORKER_READINGS {
            let samples = names.iter().zip(&status.workers);
            let samples = samples.filter_map(|(name, worker)| Some((name, read(worker)?)));
            self.add_by("worker", (kind, name, help), samples);
        }
    }
}
