//! Deleting the prefixes that requests with a `cache_label` have left.

use std::sync::Arc;

use anyhow::Context;
use axum::Json;
use axum::extract::{Path, State};
use coli_engine::scheduler;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::state::Server;

/// The answer is the same whether or not anything had the label, so it confirms no guess.
pub async fn delete(
    State(server): State<Arc<Server>>,
    Path(label): Path<String>,
) -> Result<Json<Value>, ApiError> {
    let running = server.running_scheduler()?.clone();
    let deleted = tokio::task::spawn_blocking(move || {
        running.forget(&label);
        // The server may have had another model when the label was used.
        scheduler::forget(&server.config.state_dir, &label)
    });
    deleted.await.context("deleting the prefixes failed")??;
    Ok(Json(json!({ "status": "ok" })))
}
