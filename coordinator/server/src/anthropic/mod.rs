//! Anthropic's Messages API.

mod request;
mod writer;

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use coli_engine::generate::{Input, render};
use serde_json::{Value, json};

use crate::endpoint::{self, Exchange};
use crate::error::ApiError;
use crate::state::Server;
use crate::{options, unsupported};
use writer::MessageWriter;

pub async fn messages(State(server): State<Arc<Server>>, body: Body) -> Result<Response, ApiError> {
    let writer = MessageWriter::new(server.model_id());
    endpoint::answer(&server, body, |fields, scheduler| {
        unsupported::refuse(fields, unsupported::IN_ANTHROPIC)?;
        let input = Input::Chat(options::conversation(request::draft(fields)?, fields)?);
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
    let (conversation, stage) = endpoint::parse(&server, body, |fields, _| {
        unsupported::refuse(fields, unsupported::EVERYWHERE)?;
        options::conversation(request::draft(fields)?, fields)
    })
    .await?;
    let prompt = stage.run(move |scheduler| Ok(render(scheduler, &conversation)?)).await?;
    Ok(Json(json!({ "input_tokens": prompt.tokens.len() })))
}
