//! The dashboard's files, and the state that it polls.

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::routing::get;
use coli_cluster::Status;
use coli_engine::scheduler::Scheduler;
use coli_host::progress;
use serde_json::{Value, json};

use super::ledger::Ended;
use super::{Model, Observer};
use crate::state::Server;

/// Nothing is loaded from elsewhere, and only the server's rendered Markdown may become markup.
const POLICY: &str = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'; \
                      trusted-types markdown";

macro_rules! assets {
    ($kind:literal: $($name:literal),+) => {
        &[$((concat!("/dashboard/", $name), $kind, include_str!(concat!("page/", $name)))),+]
    };
}

/// Each file's path, type and text.
const FILES: [&[(&str, &str, &str)]; 4] = [
    &[("/", "text/html", include_str!("page/index.html"))],
    assets!("image/svg+xml": "icon.svg"),
    assets!("text/css": "base.css", "panels.css"),
    assets!("text/javascript": "main.js", "api.js", "dom.js", "chat.js", "answer.js",
        "attachments.js", "saved.js", "settings.js", "brain.js", "cluster.js", "profile.js"),
];

pub fn page() -> Router<Arc<Server>> {
    FILES.into_iter().flatten().fold(Router::new(), |router, &(path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, format!("{kind}; charset=utf-8")),
            (header::CONTENT_SECURITY_POLICY, POLICY.into()),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
            (header::CACHE_CONTROL, "no-cache".into()),
        ];
        router.route(path, get(move || async move { (headers, text) }))
    })
}

/// `page/types.d.ts` describes this. `engine` is null while the model loads.
pub fn state(observer: &Observer, server: &Server) -> Value {
    let loaded = observer.model.get().zip(server.scheduler());
    let turns: Vec<Value> = observer.ledger.lock().recent.iter().map(turn).collect();
    // Until the first reply has ended, all of the engine's work is that reply's.
    let so_far = || observer.bottleneck(&loaded?.1.engine().stats());
    let latest = turns.iter().find_map(|turn| turn["bottleneck"].as_str().map(String::from));
    let bottleneck = latest.or_else(so_far);
    let cluster = observer.cluster().map(|cluster| {
        let status = cluster.status();
        Status { bottleneck: bottleneck.clone().unwrap_or(status.bottleneck), ..status }
    });
    json!({
        "model": server.model_id(),
        "host": coli_host::name(),
        "progress": progress::current(),
        "engine": loaded.map(|(model, scheduler)| engine(model, scheduler)),
        "scheduler": loaded.map(|(_, scheduler)| scheduler.status()),
        "cluster": cluster,
        "bottleneck": bottleneck,
        "turns": turns,
    })
}

fn engine(model: &Model, scheduler: &Scheduler) -> Value {
    let (engine, defaults) = (scheduler.engine(), scheduler.text().sampling_defaults());
    let layers = model.catalog.layers.iter().map(|layer| [layer.layer, layer.count]);
    let experts = engine.stats().experts;
    json!({
        "layers": layers.collect::<Vec<_>>(),
        "dense_bytes": engine.blueprint().dense_bytes(None),
        "resident_bytes": model.bytes(engine.experts().resident().into_iter()),
        "stored_bytes": model.stored_bytes,
        "rss_bytes": coli_host::rss_bytes(),
        "uses": experts.uses,
        "remote_uses": experts.remote_uses,
        "hit_rate": experts.hit_rate(),
        "cannot_see": engine.sees().err().map(|reason| format!("{reason:#}")),
        "sampling": {
            "temperature": defaults.temperature,
            "top_p": defaults.top_p,
            "top_k": defaults.top_k,
            "min_p": defaults.min_p,
            "repetition_penalty": defaults.repetition_penalty,
            "presence_penalty": defaults.presence_penalty,
        },
    })
}

fn turn(Ended { turn, bottleneck }: &Ended) -> Value {
    let mut value = json!(turn);
    value["decode_tok_s"] = json!(turn.decode_tok_s());
    value["phases"] = json!(turn.work.phases().map(|(name, time)| (name, time.as_secs_f64())));
    value["bottleneck"] = json!(bottleneck);
    value
}
