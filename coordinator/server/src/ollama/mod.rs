//! Ollama's API.

mod models;
mod request;
mod writer;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};

use crate::endpoint::{self, Exchange};
use crate::error::ApiError;
use crate::respond::Writer;
use crate::state::Server;
use writer::{Kind, LineWriter};

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/api/version", get(models::version))
        .route("/api/tags", get(models::tags))
        .route("/api/ps", get(models::loaded))
        .route("/api/show", post(models::show))
        .route("/api/chat", post(|server, body| answer(server, body, Kind::Chat)))
        .route("/api/generate", post(|server, body| answer(server, body, Kind::Generate)))
}

/// Gives errors under `/api/` the shape that Ollama's clients read, whichever layer made them.
pub async fn restate_errors(request: Request, next: Next) -> Response {
    let is_ours = request.uri().path().starts_with("/api/");
    let mut response = next.run(request).await;
    if is_ours && let Some(error) = response.extensions_mut().remove::<ApiError>() {
        *response.body_mut() = LineWriter::error_body(&error).to_string().into();
        response.headers_mut().remove(axum::http::header::CONTENT_LENGTH);
    }
    response
}

async fn answer(
    State(server): State<Arc<Server>>,
    body: Body,
    kind: Kind,
) -> Result<Response, ApiError> {
    let name = models::name(&server);
    let parsed = endpoint::parse(&server, body, move |fields, scheduler| {
        let fields = &fields.with_members_of("options")?;
        let model = fields.get("model")?.unwrap_or(name);
        let request = match kind {
            Kind::Chat => request::chat(fields, scheduler)?,
            Kind::Generate => request::generate(fields, scheduler)?,
        };
        let writer = LineWriter::new(kind, model, scheduler.text().clone());
        Ok((request, writer, fields.get("stream")?.unwrap_or(true)))
    });
    let ((request, writer, streamed), stage) = parsed.await?;
    match request {
        Some(request) => stage.answer(&server, Exchange { request, writer, streamed }).await,
        None => Ok(Json(writer.loaded()).into_response()),
    }
}
