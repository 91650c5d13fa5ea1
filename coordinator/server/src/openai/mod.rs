//! OpenAI's chat and text completions.

mod logprobs;
mod request;
mod writer;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use coli_engine::generate::Request;
use coli_text::TextModel;

use crate::endpoint::{self, Exchange};
use crate::error::ApiError;
use crate::fields::Fields;
use crate::state::Server;
use writer::{Completion, Echo, Kind};

pub async fn chat(State(server): State<Arc<Server>>, body: Body) -> Result<Response, ApiError> {
    complete(&server, body, |fields, text| Ok((request::chat(fields, text)?, Kind::Chat))).await
}

pub async fn completions(
    State(server): State<Arc<Server>>,
    body: Body,
) -> Result<Response, ApiError> {
    complete(&server, body, |fields, text| {
        let request = request::completion(fields, text)?;
        let echo = fields.flag("echo")?.then(|| Echo::of(&request)).flatten();
        Ok((request, Kind::Text(echo)))
    })
    .await
}

async fn complete(
    server: &Server,
    body: Body,
    read: impl FnOnce(&Fields, &TextModel) -> Result<(Request, Kind), ApiError> + Send + 'static,
) -> Result<Response, ApiError> {
    let model = server.model_id().to_owned();
    endpoint::answer(server, body, move |fields, scheduler| {
        let (request, kind) = read(fields, scheduler.text())?;
        let include_usage = fields.value("stream_options")?["include_usage"] == true;
        let writer = Completion::new(kind, model, scheduler.text().clone(), include_usage);
        Ok(Exchange { request, writer, streamed: fields.flag("stream")? })
    })
    .await
}
