//! A request once its protocol is left behind, and its way into the scheduler.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use axum::body::Body;
use coli_engine::scheduler::{Job, Scheduler};
use coli_text::sampling::Params;
use coli_text::{Conversation, ConversationDraft, Prompt, TextModel};
use serde_json::Value;

use super::body::{self, Fields, fault};
use super::reply::{Replies, Reply};
use super::{ApiError, Server};

const MAX_CHOICES: usize = 64;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

pub enum Input {
    Chat(ConversationDraft),
    Texts(Vec<String>),
    Tokens(Vec<Vec<u32>>),
}

pub struct Order {
    pub input: Input,
    pub params: Params,
    pub stops: Vec<String>,
    pub max_tokens: Option<usize>,
    /// Replies to each prompt.
    pub n: usize,
    pub ignore_eos: bool,
}

impl Order {
    /// Reads what the protocols spell alike, over the model's own defaults.
    pub fn new(
        input: Input,
        fields: &Fields,
        stop_field: &'static str,
        text: &TextModel,
    ) -> Result<Self, ApiError> {
        let defaults = text.sampling_defaults();
        let number = |name, default| Ok::<_, ApiError>(fields.get(name)?.unwrap_or(default));
        let params = Params {
            temperature: number("temperature", defaults.temperature)?,
            top_p: number("top_p", defaults.top_p)?,
            min_p: number("min_p", defaults.min_p)?,
            // Both 0 and -1 mean "off".
            top_k: fields.get::<f64>("top_k")?.map_or(defaults.top_k, |top_k| top_k as usize),
            repetition_penalty: number("repetition_penalty", defaults.repetition_penalty)?,
            presence_penalty: number("presence_penalty", defaults.presence_penalty)?,
            frequency_penalty: number("frequency_penalty", defaults.frequency_penalty)?,
            logit_bias: logit_bias(fields)?,
            seed: fields.get::<i128>("seed")?.map(|seed| seed as u64),
            logprobs: None,
        };
        Ok(Self {
            input,
            params,
            stops: fields.convert(stop_field, stops)?,
            max_tokens: fields.count("max_tokens")?,
            n: 1,
            ignore_eos: fields.flag("ignore_eos")?,
        })
    }

    /// Asks for `n` replies to each prompt.
    pub fn times(self, n: usize) -> Result<Self, ApiError> {
        let prompts = match &self.input {
            Input::Chat(_) => 1,
            Input::Texts(texts) => texts.len(),
            Input::Tokens(prompts) => prompts.len(),
        };
        if !(1..=MAX_CHOICES).contains(&prompts.saturating_mul(n)) {
            return Err(fault("n", format!("n times the prompts must be 1 to {MAX_CHOICES}")));
        }
        Ok(Self { n, ..self })
    }

    /// Submits a job for each choice. If one is refused, those before it are cancelled.
    pub fn submit(self, scheduler: &Scheduler, ceiling: usize) -> Result<Replies, ApiError> {
        let text = scheduler.text();
        let mut chat = None;
        let prompts = match self.input {
            Input::Chat(draft) => vec![chat.insert(render(draft, scheduler)?).1.tokens.clone()],
            Input::Texts(texts) => {
                texts.iter().map(|prompt| encode(prompt, scheduler)).collect::<Result<_, _>>()?
            }
            Input::Tokens(prompts) => prompts,
        };

        let routes_before = scheduler.engine().route_counts();
        let mut replies = Vec::new();
        for (prompt, choice) in prompts.iter().flat_map(|p| (0..self.n).map(move |i| (p, i))) {
            let stops = self.stops.clone();
            let (parser, constraint, turn_start) = match &chat {
                Some((conversation, rendered)) => (
                    text.reply_parser(conversation, rendered, stops),
                    text.constraint(conversation, rendered).map_err(ApiError::invalid)?,
                    rendered.assistant_start,
                ),
                None => (text.raw_parser(stops), None, prompt.len()),
            };
            let seed = self.params.seed.map(|seed| seed.wrapping_add(choice as u64));
            let generation = scheduler.submit(Job {
                prompt: prompt.clone(),
                turn_start,
                params: Params { seed, ..self.params.clone() },
                constraint,
                max_tokens: self.max_tokens.unwrap_or(ceiling).min(ceiling),
                ignore_eos: self.ignore_eos,
            })?;
            replies.push(Reply::new(generation, parser, choice == 0));
        }
        Ok(Replies::new(replies, prompts.iter().map(Vec::len).sum(), scheduler, routes_before))
    }
}

impl Server {
    /// Reads a body and hands its fields to `work`, off the async threads: templates, tokenizers
    /// and grammars take real time.
    pub(super) async fn prepare<T: Send + 'static>(
        self: Arc<Self>,
        body: Body,
        work: impl FnOnce(&Fields, &Self, &Scheduler) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let bytes = body::read(body).await?;
        let scheduler = self.ready_scheduler()?.clone();
        let permit = self.preparers.clone().acquire_owned().await.map_err(|e| anyhow!(e))?;
        let span = tracing::Span::current();
        let prepared = tokio::task::spawn_blocking(move || {
            let _held = (permit, span.enter());
            work(&Fields::parse(&bytes)?, &self, &scheduler)
        });
        prepared.await.context("reading the request failed")?
    }
}

pub fn render(
    draft: ConversationDraft,
    scheduler: &Scheduler,
) -> Result<(Conversation, Prompt), ApiError> {
    let conversation = draft.check().map_err(ApiError::invalid)?;
    refuse_vast(&conversation.texts(), scheduler)?;
    let prompt = scheduler.text().render(&conversation).map_err(ApiError::invalid)?;
    Ok((conversation, prompt))
}

fn encode(prompt: &str, scheduler: &Scheduler) -> Result<Vec<u32>, ApiError> {
    refuse_vast(&[prompt], scheduler)?;
    scheduler.text().encode(prompt).map_err(ApiError::invalid)
}

/// Refuses text far past the context without tokenising all of it.
fn refuse_vast(texts: &[&str], scheduler: &Scheduler) -> Result<(), ApiError> {
    let context = scheduler.engine().context();
    let Some(estimate) = scheduler.text().far_too_long(texts, context) else { return Ok(()) };
    Err(ApiError::too_long(format!(
        "the prompt has about {estimate} tokens, but the context holds {context}; shorten it or \
         raise --ctx"
    )))
}

fn stops(value: Value) -> anyhow::Result<Vec<String>> {
    let mut stops: Vec<String> = match value {
        Value::Null => Vec::new(),
        Value::String(stop) => vec![stop],
        Value::Array(_) => serde_json::from_value(value)?,
        _ => bail!("it must be a string or an array of strings"),
    };
    stops.retain(|stop| !stop.is_empty());
    ensure!(
        stops.len() <= MAX_STOPS && stops.iter().all(|stop| stop.len() <= MAX_STOP_BYTES),
        "give at most {MAX_STOPS} strings, of up to {MAX_STOP_BYTES} bytes each"
    );
    Ok(stops)
}

fn logit_bias(fields: &Fields) -> Result<Vec<(u32, f32)>, ApiError> {
    let biases = fields.get::<BTreeMap<String, f32>>("logit_bias")?.unwrap_or_default();
    let not_id = |key: &str| fault("logit_bias", format!("the key {key:?} is not a token id"));
    biases.iter().map(|(key, &bias)| Ok((key.parse().map_err(|_| not_id(key))?, bias))).collect()
}
