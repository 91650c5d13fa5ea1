//! Anthropic's Messages API.

mod request;
mod writer;

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};

use super::order::{self, Input, Order};
use super::respond::respond;
use super::{ApiError, Server};
use writer::MessageWriter;

pub async fn messages(State(server): State<Arc<Server>>, body: Body) -> Result<Response, ApiError> {
    let writer = MessageWriter::new(server.model_id());
    let prepared = server.prepare(body, |fields, server, scheduler| {
        let input = Input::Chat(request::conversation(fields)?);
        let order = Order::new(input, fields, "stop_sequences", scheduler.text())?;
        let streamed = fields.flag("stream")?;
        Ok((order.submit(scheduler, server.config.max_tokens)?, streamed))
    });
    let (replies, streamed) = prepared.await?;
    respond(replies, writer, streamed).await
}

pub async fn count_tokens(
    State(server): State<Arc<Server>>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let counted = server.prepare(body, |fields, _, scheduler| {
        let (_, prompt) = order::render(request::conversation(fields)?, scheduler)?;
        Ok(Json(json!({ "input_tokens": prompt.tokens.len() })))
    });
    counted.await
}
