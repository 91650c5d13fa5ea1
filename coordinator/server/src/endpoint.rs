//! A request's way from its body to its response, whatever the protocol.
//!
//! Parsing, rendering and tokenizing run on a thread of the request's own, so that no request
//! waits for another. They come in stages. A client that leaves drops the future, and so no
//! further stage begins.

use std::sync::Arc;

use anyhow::Context;
use axum::body::Body;
use axum::response::Response;
use coli_engine::generate::{Input, Request, generate};
use coli_engine::scheduler::Scheduler;
use coli_text::{Message, ResponseFormat};

use crate::body;
use crate::census::{COST_PER_FILE_BYTE, Census, upload_cost};
use crate::error::ApiError;
use crate::fields::Fields;
use crate::memory::Lease;
use crate::respond::{Writer, respond};
use crate::state::Server;

/// What the smallest request takes, its thread included.
const BASE_BYTES: usize = 128 << 10;
/// The tokenizer takes a hundred times its input, which it is given in pieces of 64 KiB.
const TOKENIZER_COST: usize = 100;
const TOKENIZER_PIECE: usize = 64 << 10;
/// What compiling a large grammar takes.
const GRAMMAR_BYTES: usize = 24_000_000;
/// After a request that took this much, what the allocator has kept is worth returning.
const TRIM_BYTES: usize = 8_000_000;

/// What a protocol's reader makes of a body.
pub struct Exchange<W> {
    pub request: Request,
    pub writer: W,
    pub streamed: bool,
}

pub async fn answer<W: Writer>(
    server: &Server,
    body: Body,
    read: impl FnOnce(&Fields, &Scheduler) -> Result<Exchange<W>, ApiError> + Send + 'static,
) -> Result<Response, ApiError> {
    let (exchange, stage) = parse(server, body, read).await?;
    stage.answer(server, exchange).await
}

/// A request whose body has been parsed.
pub struct Stage {
    scheduler: Arc<Scheduler>,
    pub lease: Arc<Lease>,
    census: Census,
    body_bytes: usize,
}

/// Receives a body and hands its fields to `read`.
pub async fn parse<T: Send + 'static>(
    server: &Server,
    body: Body,
    read: impl FnOnce(&Fields, &Scheduler) -> Result<T, ApiError> + Send + 'static,
) -> Result<(T, Stage), ApiError> {
    let lease = server.memory.lease();
    let bytes = body::read(body, &lease, upload_cost, server.config.limits).await?;
    let (scheduler, body_bytes) = (server.running_scheduler()?.clone(), bytes.len());
    let mut stage = Stage { scheduler, lease, census: Census::default(), body_bytes };
    let (census, mut bytes) = stage.run(|_| Ok((Census::of(&bytes), bytes))).await?;
    body::check_text(body_bytes - census.file_bytes)?;
    let tokenizer = TOKENIZER_COST * body_bytes.min(TOKENIZER_PIECE);
    stage.lease.resize(BASE_BYTES + census.prompt + census.settings + tokenizer).await?;
    stage.census = census;
    let parsed = stage.run(move |scheduler| read(&Fields::parse(&mut bytes)?, scheduler)).await?;
    Ok((parsed, stage))
}

impl Stage {
    pub async fn answer(
        self,
        server: &Server,
        Exchange { mut request, writer, streamed }: Exchange<impl Writer>,
    ) -> Result<Response, ApiError> {
        // A stream's status cannot change once it has begun, so this is asked beforehand.
        let context = server.ready_scheduler()?.engine().context();
        request.max_tokens = request.max_tokens.min(server.config.max_tokens);
        let jobs = job_bytes(&request, self.body_bytes, context);
        // Small ceilings must leave room for the usual grammars, which take a fraction of the worst.
        let grammar = GRAMMAR_BYTES.min(server.config.limits.request_bytes / 3);
        let grammar = if has_grammar(&request) { grammar } else { 0 };
        // Of the copies of each file, only the decoded one is left.
        let (files, images) = (COST_PER_FILE_BYTE * self.census.file_bytes, image_bytes(&request));
        self.lease.resize(self.lease.bytes() - files + images + jobs + grammar).await?;
        let replies = self.run(|scheduler| Ok(generate(scheduler, request)?)).await?;
        let kept = self.census.settings + replies.grammar_bytes() + writer.held_bytes();
        self.lease.resize(BASE_BYTES + images + jobs + kept).await?;
        respond(replies, writer, streamed, self.lease).await
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Scheduler) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (scheduler, lease) = (self.scheduler.clone(), self.lease.clone());
        let span = tracing::Span::current();
        let done = tokio::task::spawn_blocking(move || {
            let outcome = span.in_scope(|| work(&scheduler));
            if lease.bytes() > TRIM_BYTES {
                coli_host::release_free_memory();
            }
            outcome
        });
        done.await.context("reading the request failed")?
    }
}

fn has_grammar(request: &Request) -> bool {
    match &request.input {
        Input::Chat(chat) => {
            chat.response_format != ResponseFormat::Text
                || chat.must_call()
                || chat.has_strict_tool()
        }
        _ => request.raw_format != ResponseFormat::Text,
    }
}

/// The jobs keep the images' files, to decode them when the model comes to them.
fn image_bytes(request: &Request) -> usize {
    let Input::Chat(chat) = &request.input else { return 0 };
    chat.messages.iter().flat_map(Message::images).map(|image| image.bytes().len()).sum()
}

/// What the scheduler's jobs hold: each has its own copy of the prompt, the stops and the biases.
fn job_bytes(request: &Request, body_bytes: usize, context: usize) -> usize {
    let prompts = request.input.prompts();
    let tokens = match &request.input {
        Input::Tokens(prompts) => prompts.iter().map(Vec::len).sum(),
        _ => body_bytes,
    };
    let each = request.stops.iter().map(String::len).sum::<usize>()
        + size_of_val(&*request.params.logit_bias);
    request.n * (size_of::<u32>() * tokens.min(prompts * context) + prompts * each)
}

#[cfg(test)]
mod tests {
    use coli_text::sampling::Params;
    use coli_text::{ConversationDraft, Role, Tool};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_strict_tool_counts_as_a_grammar_even_if_the_call_is_optional() {
        for strict in [false, true] {
            let draft = ConversationDraft {
                messages: vec![Message::new(Role::User, "Hi")],
                tools: vec![Tool::new(json!({ "name": "f", "strict": strict })).unwrap()],
                ..ConversationDraft::default()
            };
            let input = Input::Chat(Box::new(draft.check().unwrap()));
            assert_eq!(has_grammar(&Request::new(input, Params::default(), 1)), strict);
        }
    }
}
