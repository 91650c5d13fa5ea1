//! OpenAI's chat and text completions.

mod request;
mod writer;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use coli_text::TextModel;
use serde_json::Value;

use super::body::Fields;
use super::order::Order;
use super::respond::respond;
use super::{ApiError, Server};
use writer::{Completion, Kind};

pub async fn chat(State(server): State<Arc<Server>>, body: Body) -> Result<Response, ApiError> {
    complete(server, body, |fields, text| Ok((request::chat(fields, text)?, Kind::Chat))).await
}

pub async fn completions(
    State(server): State<Arc<Server>>,
    body: Body,
) -> Result<Response, ApiError> {
    complete(server, body, |fields, text| {
        let order = request::completion(fields, text)?;
        let echoes = request::echoes(fields, &order, text)?;
        Ok((order, Kind::Text { echoes }))
    })
    .await
}

async fn complete(
    server: Arc<Server>,
    body: Body,
    read: impl FnOnce(&Fields, &TextModel) -> Result<(Order, Kind), ApiError> + Send + 'static,
) -> Result<Response, ApiError> {
    let prepared = server.prepare(body, |fields, server, scheduler| {
        let (order, kind) = read(fields, scheduler.text())?;
        let streamed = fields.flag("stream")?;
        let options: Value = fields.get("stream_options")?.unwrap_or_default();
        let writer = Completion::new(kind, server.model_id(), options["include_usage"] == true);
        Ok((order.submit(scheduler, server.config.max_tokens)?, writer, streamed))
    });
    let (replies, writer, streamed) = prepared.await?;
    respond(replies, writer, streamed).await
}
