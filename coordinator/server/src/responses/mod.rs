//! OpenAI's Responses API. The server keeps no responses, so a request holds its whole history.

mod item;
mod request;
mod toolbox;
mod writer;

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use coli_engine::generate::Input;
use serde_json::{Value, json};

use crate::endpoint::{self, Exchange};
use crate::error::ApiError;
use crate::state::Server;
use crate::{options, tokens, unsupported};
use writer::ResponseWriter;

pub async fn create(State(server): State<Arc<Server>>, body: Body) -> Result<Response, ApiError> {
    let model = server.model_id().to_owned();
    endpoint::answer(&server, body, move |fields, scheduler| {
        unsupported::refuse(fields, unsupported::WITH_ONE_CHOICE)?;
        unsupported::refuse(fields, unsupported::WITHOUT_LOGPROBS)?;
        let (conversation, toolbox) = request::read(fields, scheduler)?;
        let defaults = scheduler.text().sampling_defaults();
        let request = options::request(Input::Chat(conversation), fields, defaults, usize::MAX)?;
        let writer = ResponseWriter::new(&model, fields, toolbox)?;
        Ok(Exchange { request, writer, streamed: fields.flag("stream")? })
    })
    .await
}

pub async fn input_tokens(
    State(server): State<Arc<Server>>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let count =
        tokens::count(&server, body, |fields, scheduler| Ok(request::read(fields, scheduler)?.0));
    Ok(Json(json!({ "object": "response.input_tokens", "input_tokens": count.await? })))
}

pub async fn stored() -> ApiError {
    let message = "this server keeps no responses; send the whole conversation to /v1/responses";
    ApiError::new(StatusCode::NOT_FOUND, message)
}
