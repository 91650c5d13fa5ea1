//! Anthropic's Messages API.

mod request;
mod toolbox;
mod writer;

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use coli_engine::generate::Input;
use serde_json::{Value, json};

use crate::endpoint::{self, Exchange};
use crate::error::ApiError;
use crate::state::Server;
use crate::{options, tokens, unsupported};
use writer::MessageWriter;

pub async fn messages(State(server): State<Arc<Server>>, body: Body) -> Result<Response, ApiError> {
    let model = server.model_id().to_owned();
    endpoint::answer(&server, body, |fields, scheduler| {
        unsupported::refuse(fields, unsupported::WITH_ONE_CHOICE)?;
        unsupported::refuse(fields, unsupported::WITHOUT_LOGPROBS)?;
        let conversation = options::conversation(fields, scheduler, request::draft)?;
        let writer = MessageWriter::new(model, conversation.thinking != Some(false));
        let input = Input::Chat(conversation);
        let defaults = scheduler.text().sampling_defaults();
        let request = options::request(input, fields, defaults, usize::MAX)?;
        Ok(Exchange { request, writer, streamed: fields.flag("stream")? })
    })
    .await
}

pub async fn count_tokens(
    State(server): State<Arc<Server>>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let count = tokens::count(&server, body, |fields, scheduler| {
        options::conversation(fields, scheduler, request::draft)
    });
    Ok(Json(json!({ "input_tokens": count.await? })))
}
