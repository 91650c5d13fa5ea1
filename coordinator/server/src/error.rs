//! Errors as API clients expect them.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use coli_engine::scheduler::Rejected;
use coli_store::Unavailable;
use coli_text::{TooLong, Unenforceable};
use serde_json::{Value, json};

const RETRY_AFTER_SECONDS: u16 = 5;
const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    pub code: Option<&'static str>,
    param: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl AsRef<str>) -> Self {
        Self { status, message: shortened(message.as_ref()), code: None, param: None }
    }

    /// An error that is the client's fault. An `anyhow` error is given with its causes.
    pub fn invalid(cause: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, format!("{cause:#}"))
    }

    /// Claude Code knows an overflow by the first sentence and LiteLLM by the second, and each then
    /// shortens its history.
    fn too_long(about: &str, tokens: usize, context: usize) -> Self {
        let message = format!(
            "prompt is too long: {about}{tokens} tokens > {} maximum. This model's maximum context \
             length is {context} tokens, reply included; shorten the prompt or raise --ctx",
            context.saturating_sub(1)
        );
        Self::invalid(message).code("context_length_exceeded")
    }

    /// A request that may well succeed once others have ended.
    pub fn busy(cause: &str) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, format!("{cause}; retry later"))
            .code("server_busy")
    }

    pub fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn param(self, param: &'static str) -> Self {
        Self { param: Some(param), ..self }
    }

    /// The body is in OpenAI's shape. With the outer `type` and these kinds it is Anthropic's too.
    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        let Self { message, param, code, .. } = self;
        let error = json!({ "message": message, "type": kind, "param": param, "code": code });
        json!({ "type": "error", "error": error })
    }
}

/// A message may quote megabytes of a request. Its two ends hold the cause and the remedy.
fn shortened(message: &str) -> String {
    if message.len() <= MAX_MESSAGE_BYTES {
        return message.to_owned();
    }
    let head = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2);
    let tail = message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
    format!("{} … {}", &message[..head], &message[tail..])
}

impl From<Unavailable> for ApiError {
    fn from(Unavailable(cause): Unavailable) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, cause).code("experts_unavailable")
    }
}

impl From<Rejected> for ApiError {
    fn from(rejected: Rejected) -> Self {
        let with = |status| Self::new(status, rejected.to_string());
        match rejected {
            Rejected::Invalid(_) => Self::invalid(rejected),
            Rejected::TooLong { tokens, context } => Self::too_long("", tokens, context),
            Rejected::QueueFull => with(StatusCode::TOO_MANY_REQUESTS).code("queue_full"),
            Rejected::QueueTimeout => with(StatusCode::TOO_MANY_REQUESTS).code("queue_timeout"),
            Rejected::Stopped => with(StatusCode::SERVICE_UNAVAILABLE).code("engine_stopped"),
        }
    }
}

/// A failure of generation, which is the server's fault unless the scheduler says otherwise.
impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        if let Some(rejected) = error.downcast_ref::<Rejected>() {
            return rejected.clone().into();
        }
        if let Some(&TooLong { tokens, context }) = error.downcast_ref() {
            return Self::too_long("about ", tokens, context);
        }
        if error.is::<Unenforceable>() {
            return Self::invalid(error);
        }
        tracing::error!("a request failed: {error:#}");
        match error.downcast_ref::<Unavailable>() {
            Some(unavailable) => unavailable.clone().into(),
            None => Self::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let headers = response.headers_mut();
        match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                headers.insert(header::RETRY_AFTER, RETRY_AFTER_SECONDS.into());
            }
            StatusCode::UNAUTHORIZED => {
                headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            _ => {}
        }
        // A protocol whose errors have another shape writes the body again.
        response.extensions_mut().insert(self);
        response
    }
}
