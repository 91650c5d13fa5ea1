//! The HTTP API: OpenAI's and Anthropic's routes over the scheduler.
//!
//! A protocol reads a body into an `order::Order` and writes `reply::Update`s back out. JSON goes
//! no further in than that, and everything between is common to the protocols.

mod anthropic;
mod body;
mod error;
mod guard;
pub mod observe;
mod openai;
mod order;
mod reply;
mod respond;

use std::sync::{Arc, OnceLock};

use axum::extract::{Extension, Path, State};
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router, middleware};
use coli_engine::scheduler::{Rejected, Scheduler};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use error::ApiError;
use guard::Authorised;

pub use guard::Access;

/// Bodies parsed and tokenised at once. Each can take many times its size in memory.
const PREPARERS: usize = 2;

pub struct Config {
    /// The name that the API gives the model. Requests may name any.
    pub model_id: String,
    /// The longest reply, whatever a request asks.
    pub max_tokens: usize,
    pub access: Access,
}

/// A caller's own routes, served behind the same host and origin checks as the API.
#[derive(Default)]
pub struct ExtraRoutes {
    /// Need no API key, like a page that asks for one.
    pub open: Router<Arc<Server>>,
    pub keyed: Router<Arc<Server>>,
}

/// The state behind the routes. It answers from the start, and generates once it has a scheduler.
pub struct Server {
    config: Config,
    scheduler: OnceLock<Arc<Scheduler>>,
    started: i64,
    preparers: Arc<Semaphore>,
}

impl Server {
    pub fn new(config: Config) -> Arc<Self> {
        let preparers = Arc::new(Semaphore::new(PREPARERS));
        Arc::new(Self { config, scheduler: OnceLock::new(), started: now(), preparers })
    }

    /// Ends the loading phase. A server keeps the first scheduler that it is given.
    pub fn set_ready(&self, scheduler: Arc<Scheduler>) {
        self.scheduler.get_or_init(|| scheduler);
    }

    /// `None` while the model loads.
    pub fn scheduler(&self) -> Option<&Arc<Scheduler>> {
        self.scheduler.get()
    }

    pub fn model_id(&self) -> &str {
        &self.config.model_id
    }

    pub fn router(self: &Arc<Self>, extra: ExtraRoutes) -> Router {
        let keyed = Router::new()
            .route("/v1/chat/completions", post(openai::chat))
            .route("/v1/completions", post(openai::completions))
            .route("/v1/messages", post(anthropic::messages))
            .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
            .route("/v1/models", get(models))
            .route("/v1/models/{*id}", get(model))
            .merge(extra.keyed)
            .route_layer(middleware::from_fn(guard::require_key));
        Router::new()
            .route("/health", get(health))
            .route("/ready", get(ready))
            .merge(extra.open)
            .merge(keyed)
            .fallback(unknown_route)
            .method_not_allowed_fallback(wrong_method)
            .layer(middleware::from_fn_with_state(self.clone(), guard::screen))
            .layer(self.config.access.cors())
            .with_state(self.clone())
    }

    fn ready_scheduler(&self) -> Result<&Arc<Scheduler>, ApiError> {
        match self.scheduler() {
            Some(scheduler) if scheduler.is_running() => Ok(scheduler),
            Some(_) => Err(Rejected::Stopped.into()),
            None => {
                let message = "the model is still loading; /health shows how far it has come";
                Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message).code("model_loading"))
            }
        }
    }

    fn model_card(&self) -> Value {
        json!({
            "id": self.model_id(),
            "object": "model",
            "created": self.started,
            "owned_by": "coli",
            "max_model_len": self.scheduler().map(|scheduler| scheduler.engine().context()),
        })
    }
}

/// Serves `router` until `shutdown` completes and the open replies have ended.
pub async fn serve(
    listener: TcpListener,
    router: Router,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> std::io::Result<()> {
    // Each token is a small write, which Nagle's algorithm would hold back.
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    axum::serve(listener, router).with_graceful_shutdown(shutdown).await
}

async fn health(
    State(server): State<Arc<Server>>,
    Extension(Authorised(authorised)): Extension<Authorised>,
) -> Result<Json<Value>, ApiError> {
    if server.scheduler().is_none() {
        let progress = coli_host::progress::current();
        return Ok(Json(json!({ "status": "ok", "phase": "loading", "progress": progress })));
    }
    let scheduler = server.ready_scheduler()?;
    let mut health = json!({ "status": "ok", "phase": "ready" });
    if authorised {
        health["scheduler"] = json!(scheduler.status());
    }
    Ok(Json(health))
}

async fn ready(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    server.ready_scheduler().map(|_| Json(json!({ "status": "ok" })))
}

async fn models(State(server): State<Arc<Server>>) -> Json<Value> {
    Json(json!({ "object": "list", "data": [server.model_card()] }))
}

async fn model(
    State(server): State<Arc<Server>>,
    Path(id): Path<String>,
) -> Result<Json<Value>, ApiError> {
    if id == server.model_id() {
        return Ok(Json(server.model_card()));
    }
    let message = format!("there is no model {id:?}; this server has {:?}", server.model_id());
    Err(ApiError::new(StatusCode::NOT_FOUND, message).code("model_not_found"))
}

async fn unknown_route(uri: Uri) -> ApiError {
    let message = format!(
        "there is no route {}; this server has /v1/chat/completions, /v1/completions, \
         /v1/messages and /v1/models",
        uri.path()
    );
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}; see the Allow header", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
}

fn now() -> i64 {
    chrono::Utc::now().timestamp()
}

fn fresh_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", rand::random::<u128>() >> 32)
}
