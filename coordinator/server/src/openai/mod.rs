//! OpenAI's chat and text completions.

mod echo;
mod logprobs;
mod request;
mod writer;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use coli_engine::generate::Request;
use coli_engine::scheduler::Scheduler;

use crate::endpoint::{self, Exchange};
use crate::error::ApiError;
use crate::fields::Fields;
use crate::state::Server;
use echo::Echo;
use writer::{Completion, Kind};

pub use logprobs::logprob_entries;
pub use request::{chat_logprobs, draft, message, tools};

pub async fn chat(State(server): State<Arc<Server>>, body: Body) -> Result<Response, ApiError> {
    complete(&server, body, |fields, scheduler| Ok((request::chat(fields, scheduler)?, Kind::Chat)))
        .await
}

pub async fn completions(
    State(server): State<Arc<Server>>,
    body: Body,
) -> Result<Response, ApiError> {
    complete(&server, body, |fields, scheduler| {
        let mut request = request::completion(fields, scheduler.text())?;
        let echo = fields.flag("echo")?.then(|| Echo::ask(&mut request, scheduler.text()));
        let echo = echo.transpose()?;
        Ok((request, Kind::Text(echo)))
    })
    .await
}

async fn complete(
    server: &Server,
    body: Body,
    read: impl FnOnce(&Fields, &Scheduler) -> Result<(Request, Kind), ApiError> + Send + 'static,
) -> Result<Response, ApiError> {
    let model = server.model_id().to_owned();
    endpoint::answer(server, body, move |fields, scheduler| {
        let (request, kind) = read(fields, scheduler)?;
        let include_usage = fields.value("stream_options")?["include_usage"] == true;
        let writer = Completion::new(kind, model, scheduler.text().clone(), include_usage);
        Ok(Exchange { request, writer, streamed: fields.flag("stream")? })
    })
    .await
}
