//! Errors as API clients expect them.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use coli_engine::scheduler::Rejected;
use serde_json::{Value, json};

const RETRY_AFTER_SECONDS: u16 = 5;

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    code: Option<&'static str>,
    param: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), code: None, param: None }
    }

    /// The client's fault. An `anyhow` error is given with its causes.
    pub fn invalid(cause: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, format!("{cause:#}"))
    }

    pub fn too_long(message: impl std::fmt::Display) -> Self {
        Self::invalid(message).code("context_length_exceeded")
    }

    pub fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn param(self, param: &'static str) -> Self {
        Self { param: Some(param), ..self }
    }

    /// OpenAI's shape. With the outer `type` and these kinds it is Anthropic's too.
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

impl From<Rejected> for ApiError {
    fn from(rejected: Rejected) -> Self {
        let with = |status| Self::new(status, rejected.to_string());
        match rejected {
            Rejected::Invalid(_) => Self::invalid(rejected),
            Rejected::TooLong { .. } => Self::too_long(rejected),
            Rejected::QueueFull => with(StatusCode::TOO_MANY_REQUESTS).code("queue_full"),
            Rejected::QueueTimeout => with(StatusCode::TOO_MANY_REQUESTS).code("queue_timeout"),
            Rejected::Stopped => with(StatusCode::SERVICE_UNAVAILABLE).code("engine_stopped"),
        }
    }
}

/// A failure of generation, which is the server's fault unless the scheduler says otherwise.
impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        error.downcast::<Rejected>().map(Self::from).unwrap_or_else(|error| {
            tracing::error!("a request failed: {error:#}");
            Self::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
        })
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
        response
    }
}
