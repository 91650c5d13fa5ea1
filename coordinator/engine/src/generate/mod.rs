//! The one way to generate text: [`generate`] takes a [`Request`] and returns its [`Replies`].
//!
//! Every API and the command line come through here, so they render prompts, check lengths and
//! parse replies alike. Nothing here knows a wire format or a terminal.

mod reply;
mod turn;
mod update;

use anyhow::Result;
use coli_image::Image;
use coli_text::sampling::Params;
use coli_text::{Constraint, Conversation, Prompt, ResponseFormat, TooLong};

use crate::Images;
use crate::scheduler::{Caching, Job, Rejected, Scheduler};
use reply::Reading;

pub use reply::{PartialReply, Replies};
pub use update::{End, FinishReason, Logprob, PromptToken, TokenLogprobs, Update, Usage};

/// What the model is asked to go on from.
pub enum Input {
    /// A conversation, which the model's chat format renders.
    Chat(Box<Conversation>),
    /// Raw prompts, in which a marker's spelling is the marker.
    Texts(Vec<String>),
    /// A raw prompt with a placeholder for each image.
    Illustrated(String, Vec<Image>),
    Tokens(Vec<Vec<u32>>),
    /// A reply that was cut, to be taken further token for token. It gives one choice.
    Resume(Box<PartialReply>),
}

impl Input {
    /// The number of prompts, each of which gets [`Request::n`] replies.
    pub fn prompts(&self) -> usize {
        match self {
            Self::Chat(_) | Self::Illustrated(..) | Self::Resume(_) => 1,
            Self::Texts(prompts) => prompts.len(),
            Self::Tokens(prompts) => prompts.len(),
        }
    }
}

pub struct Request {
    pub input: Input,
    pub params: Params,
    pub stops: Vec<String>,
    /// Tokens that end a reply as the model's own stop tokens do.
    pub stop_tokens: Vec<u32>,
    /// The most tokens in each reply, if the context has room for them.
    pub max_tokens: usize,
    /// The number of replies to each prompt. Reply `i` is sampled with the seed plus `i`.
    pub n: usize,
    /// Whether to go on past the model's stop tokens.
    pub ignore_eos: bool,
    /// Asks for [`Update::prompt`], with so many alternatives to each token. `max_tokens` may then
    /// be 0.
    pub prompt_logprobs: Option<usize>,
    /// The format of replies to raw prompts. A conversation has its own.
    pub raw_format: ResponseFormat,
    /// Whether the model's reasoning is left out of the updates.
    pub hide_reasoning: bool,
    /// Whether a reply that is cut can be had from [`Replies::into_partial`]. Text that its parser
    /// holds back, such as half a character, then waits for the rest instead of being released.
    pub resumable: bool,
    pub caching: Caching,
}

impl Request {
    /// A request for one reply, which ends at a stop token.
    pub fn new(input: Input, params: Params, max_tokens: usize) -> Self {
        Self {
            input,
            params,
            stops: Vec::new(),
            stop_tokens: Vec::new(),
            max_tokens,
            n: 1,
            ignore_eos: false,
            prompt_logprobs: None,
            raw_format: ResponseFormat::Text,
            hide_reasoning: false,
            resumable: false,
            caching: Caching::default(),
        }
    }
}

/// Submits a job for each choice of `request`. If one is refused, those before it are cancelled.
/// The error is a [`Rejected`], or a [`TooLong`] for a prompt that was not worth tokenizing.
///
/// Templates, tokenizers and grammars take real time, so asynchronous callers run this on a
/// thread that may block.
pub fn generate(scheduler: &Scheduler, request: Request) -> Result<Replies> {
    let Request { input, params, stops, stop_tokens, n, hide_reasoning, resumable, .. } = request;
    let (text, context) = (scheduler.text(), scheduler.engine().context());
    let scores_stops = request.prompt_logprobs.is_some();
    let mut replies =
        Replies::new(scheduler, Reading { stop_tokens, hide_reasoning, resumable, scores_stops });
    let mut submit = |choice: usize, partial: PartialReply, constraint: &Option<Constraint>| {
        let seed = params.seed.map(|seed| seed.wrapping_add(choice as u64));
        let job = Job {
            prompt: partial.tokens.clone(),
            images: partial.images.clone(),
            turn_start: partial.turn_start,
            params: Params { seed, ..params.clone() },
            constraint: constraint.clone(),
            max_tokens: request.max_tokens,
            ignore_eos: request.ignore_eos,
            prompt_logprobs: request.prompt_logprobs,
            caching: request.caching.clone(),
        };
        replies.grammar_bytes = constraint.as_ref().map_or(0, Constraint::shared_bytes);
        replies.push(scheduler.submit(job)?, partial, choice == 0);
        Ok::<_, Rejected>(())
    };
    let raw_constraint = text.raw_constraint(&request.raw_format).map_err(rejection)?;
    let mut submit_raw = |(prompt, images): (Vec<u32>, Images)| {
        (0..n).try_for_each(|choice| {
            let parser = text.raw_parser(stops.clone());
            let (tokens, images) = (prompt.clone(), images.clone());
            let partial = PartialReply { tokens, images, turn_start: prompt.len(), parser };
            submit(choice, partial, &raw_constraint)
        })
    };
    let show = |tokens, images: &[Image]| show(scheduler, tokens, images, &request.caching);
    match input {
        Input::Chat(conversation) => {
            let prompt = render(scheduler, &conversation)?;
            let constraint = text.constraint(&conversation, &prompt).map_err(rejection)?;
            let (tokens, images) = show(prompt.tokens.clone(), &prompt.images)?;
            let turn_start =
                turn::turn_start(text, &conversation, &prompt) + tokens.len() - prompt.tokens.len();
            for choice in 0..n {
                let partial = PartialReply {
                    tokens: tokens.clone(),
                    images: images.clone(),
                    turn_start,
                    parser: text.reply_parser(&conversation, &prompt, stops.clone()),
                };
                submit(choice, partial, &constraint)?;
            }
        }
        Input::Texts(prompts) => {
            for prompt in prompts {
                submit_raw(show(text.encode_within(&prompt, context).map_err(rejection)?, &[])?)?;
            }
        }
        Input::Illustrated(prompt, images) => {
            submit_raw(show(text.encode_within(&prompt, context).map_err(rejection)?, &images)?)?;
        }
        Input::Tokens(prompts) => {
            prompts.into_iter().try_for_each(|tokens| submit_raw((tokens, Images::default())))?
        }
        Input::Resume(partial) => submit(0, *partial, &None)?,
    }
    Ok(replies)
}

/// The prompt that [`generate`] would run for `conversation`.
pub fn render(scheduler: &Scheduler, conversation: &Conversation) -> Result<Prompt> {
    if !conversation.images().is_empty() {
        scheduler.engine().sees().map_err(rejection)?;
    }
    scheduler.text().render_within(conversation, scheduler.engine().context()).map_err(rejection)
}

/// Puts images into a prompt, once their headers show that it will fit the context.
fn show(
    scheduler: &Scheduler,
    tokens: Vec<u32>,
    images: &[Image],
    caching: &Caching,
) -> Result<(Vec<u32>, Images)> {
    let (engine, context) = (scheduler.engine(), scheduler.engine().context());
    let len = engine.shown_len(&tokens, images).map_err(rejection)?;
    if len > context {
        return Err(Rejected::TooLong { tokens: len, context }.into());
    }
    scheduler.show(tokens, images, caching).map_err(rejection)
}

/// Whatever the text side refuses is the request's fault.
fn rejection(error: anyhow::Error) -> anyhow::Error {
    if error.is::<TooLong>() { error } else { Rejected::Invalid(format!("{error:#}")).into() }
}
