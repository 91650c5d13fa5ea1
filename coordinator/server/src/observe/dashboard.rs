//! The dashboard's files, and the state that it polls.

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::routing::get;
use coli_engine::Engine;
use coli_engine::scheduler::Turn;
use coli_host::progress;
use serde_json::{Value, json};

use super::{Model, Observer, profile};
use crate::state::Server;

/// Nothing is loaded from elsewhere, and only the server's rendered Markdown may become markup.
const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; \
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
    assets!("text/javascript": "main.js", "api.js", "dom.js", "chat.js", "brain.js",
        "cluster.js", "profile.js"),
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
    json!({
        "model": server.model_id(),
        "host": coli_host::name(),
        "progress": progress::current(),
        "engine": loaded.map(|(model, scheduler)| engine(model, scheduler.engine())),
        "scheduler": loaded.map(|(_, scheduler)| scheduler.status()),
        "cluster": observer.cluster().map(|cluster| cluster.status()),
        "turns": turns,
    })
}

fn engine(model: &Model, engine: &Engine) -> Value {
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
    })
}

fn turn(turn: &Turn) -> Value {
    let mut value = json!(turn);
    value["decode_tok_s"] = json!(turn.decode_tok_s());
    value["phases"] = json!(turn.work.phases().map(|(name, time)| (name, time.as_secs_f64())));
    value["bottleneck"] = json!(profile::bottleneck(&turn.work));
    value
}
