//! The probes and the list of models.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Extension, Path, State};
use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::guard::Authorised;
use crate::ids::rfc3339;
use crate::state::Server;

/// Missing experts do not fail this probe, since a restart would not bring their workers back.
pub async fn health(
    State(server): State<Arc<Server>>,
    Extension(Authorised(authorised)): Extension<Authorised>,
) -> Result<Json<Value>, ApiError> {
    if server.scheduler().is_none() {
        let progress = coli_host::progress::current();
        return Ok(Json(json!({ "status": "ok", "phase": "loading", "progress": progress })));
    }
    let scheduler = server.running_scheduler()?;
    let mut health = json!({ "status": "ok", "phase": "ready" });
    if authorised {
        health["scheduler"] = json!(scheduler.status());
    }
    Ok(Json(health))
}

pub async fn ready(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    server.ready_scheduler().map(|_| Json(json!({ "status": "ok" })))
}

pub async fn models(State(server): State<Arc<Server>>) -> Json<Value> {
    let (id, data) = (server.model_id(), [model_card(&server)]);
    Json(
        json!({ "object": "list", "data": data, "has_more": false, "first_id": id, "last_id": id }),
    )
}

pub async fn model(
    State(server): State<Arc<Server>>,
    Path(id): Path<String>,
) -> Result<Json<Value>, ApiError> {
    if id == server.model_id() {
        return Ok(Json(model_card(&server)));
    }
    let message = format!("there is no model {id:?}; this server has {:?}", server.model_id());
    Err(ApiError::new(StatusCode::NOT_FOUND, message).code("model_not_found"))
}

/// OpenAI's fields, then vLLM's and Anthropic's.
fn model_card(server: &Server) -> Value {
    let context = server.scheduler().map(|scheduler| scheduler.engine().context());
    json!({
        "id": server.model_id(),
        "object": "model",
        "created": server.started.timestamp(),
        "owned_by": "coli",
        "max_model_len": context,
        "type": "model",
        "display_name": server.model_id(),
        "created_at": rfc3339(server.started),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context.map(|context| context.min(server.config.max_tokens)),
    })
}
