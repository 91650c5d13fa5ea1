//! The HTTP server: OpenAI's, Anthropic's and Ollama's APIs, metrics and the dashboard.
//!
//! A protocol is a reader, which turns a body's fields into the engine's `generate::Request`, and
//! a `Writer`, which turns the engine's updates into a response. `endpoint` joins the two. JSON
//! goes no further in than the readers, and this crate knows nothing of chat templates, sampling
//! or where experts run.

mod anthropic;
mod body;
mod cache;
mod census;
mod connections;
mod content;
mod endpoint;
mod error;
mod fields;
mod guard;
mod ids;
mod lazy_json;
mod limits;
mod memory;
mod observe;
mod ollama;
mod openai;
mod options;
mod pace;
mod respond;
mod responses;
mod state;
mod status;
mod tokens;
mod tools;
mod unsupported;

use std::sync::Arc;

use axum::http::{Method, StatusCode, Uri};
use axum::routing::{any, delete, get, post};
use axum::{Router, middleware};
use tokio::net::TcpListener;

use error::ApiError;

pub use guard::Access;
pub use limits::Limits;
pub use observe::Observer;
pub use state::{Config, Server};

/// Serves until `shutdown` completes and the open replies have ended.
pub async fn serve(
    listener: TcpListener,
    server: Arc<Server>,
    observer: Arc<Observer>,
    shutdown: impl Future<Output = ()>,
) {
    let limits = server.config.limits;
    connections::serve(listener, router(server, &observer), limits, shutdown).await
}

fn router(server: Arc<Server>, observer: &Arc<Observer>) -> Router {
    let keyed = Router::new()
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/completions", post(openai::completions))
        .route("/v1/responses", post(responses::create))
        .route("/v1/responses/input_tokens", post(responses::input_tokens))
        .route("/v1/responses/{*id}", any(responses::stored))
        .route("/v1/messages", post(anthropic::messages))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/cache/{label}", delete(cache::delete))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*id}", get(status::model))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/tokenizer_info", get(tokens::info))
        .route("/v1/embeddings", any(async || no_embeddings(StatusCode::NOT_FOUND)))
        // To Ollama's clients, a 404 says that the model must be pulled.
        .route("/api/embed", any(async || no_embeddings(StatusCode::BAD_REQUEST)))
        .route("/api/embeddings", any(async || no_embeddings(StatusCode::BAD_REQUEST)))
        .merge(ollama::routes())
        .merge(observer.routes())
        .route_layer(middleware::from_fn(guard::require_key));
    let access = Arc::new(server.config.access.clone());
    Router::new()
        .route("/health", get(status::health))
        .route("/ready", get(status::ready))
        // The page is open to all, so that it can ask for the key that its data needs.
        .merge(observe::page())
        .merge(keyed)
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(access.clone(), guard::screen))
        .layer(middleware::from_fn(ollama::restate_errors))
        .layer(access.cors())
        .with_state(server)
}

fn no_embeddings(status: StatusCode) -> ApiError {
    let message =
        "embeddings are not offered: coli only generates text; use another server for them";
    ApiError::new(status, message).code("embeddings_not_offered")
}

async fn unknown_route(uri: Uri) -> ApiError {
    let message = format!(
        "there is no route {}; this server has /v1/chat/completions, /v1/completions, \
         /v1/responses, /v1/messages, /v1/models, /api/chat, /api/generate and /api/tags",
        uri.path()
    );
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}; see the Allow header", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
}
