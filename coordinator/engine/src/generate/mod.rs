//! The one way to generate text: [`generate`] takes a [`Request`] and returns its [`Replies`].
//!
//! Every API and the command line come through here, so they render prompts, check lengths and
//! parse replies alike. Nothing here knows a wire format or a terminal.

mod reply;
mod update;

use coli_text::sampling::Params;
use coli_text::{Conversation, Prompt};

use crate::scheduler::{Caching, Job, Rejected, Scheduler};
use reply::Reply;

pub use reply::{PartialReply, Replies};
pub use update::{End, FinishReason, Logprob, TokenLogprobs, Update, Usage};

/// What the model is asked to go on from.
pub enum Input {
    /// A conversation, which the model's chat format renders.
    Chat(Box<Conversation>),
    /// Raw prompts, in which a marker's spelling is the marker.
    Texts(Vec<String>),
    Tokens(Vec<Vec<u32>>),
    /// A reply that was cut, to be taken further token for token. It gives one choice.
    Resume(Box<PartialReply>),
}

pub struct Request {
    pub input: Input,
    pub params: Params,
    pub stops: Vec<String>,
    /// The most tokens in each reply, if the context has room for them.
    pub max_tokens: usize,
    /// The number of replies to each prompt. Reply `i` is sampled with the seed plus `i`.
    pub n: usize,
    /// Whether to go on past the model's stop tokens.
    pub ignore_eos: bool,
    /// Whether a reply that is cut can be had from [`Replies::into_partial`]. Text that its parser
    /// holds back, such as half a character, then waits for the rest instead of being released.
    pub resumable: bool,
    pub caching: Caching,
}

impl Request {
    /// A request for one reply, which ends at a stop token.
    pub fn new(input: Input, params: Params, max_tokens: usize) -> Self {
        let (stops, ignore_eos, resumable, caching) = Default::default();
        Self { input, params, stops, max_tokens, n: 1, ignore_eos, resumable, caching }
    }
}

/// Submits a job for each choice of `request`. If one is refused, those before it are cancelled.
///
/// Templates, tokenizers and grammars take real time, so asynchronous callers run this on a
/// thread that may block.
pub fn generate(scheduler: &Scheduler, request: Request) -> Result<Replies, Rejected> {
    let Request { input, params, stops, max_tokens, n, ignore_eos, resumable, caching } = request;
    let text = scheduler.text();
    let mut replies = Replies::new(scheduler, resumable);
    let mut submit = |choice: usize, partial: PartialReply, constraint| {
        let seed = params.seed.map(|seed| seed.wrapping_add(choice as u64));
        let job = Job {
            prompt: partial.tokens.clone(),
            turn_start: partial.turn_start,
            params: Params { seed, ..params.clone() },
            constraint,
            max_tokens,
            ignore_eos,
        };
        let generation = scheduler.submit_with(job, caching.clone())?;
        replies.push(Reply::new(generation, partial, choice == 0));
        Ok::<_, Rejected>(())
    };
    let mut submit_raw = |prompt: Vec<u32>| {
        (0..n).try_for_each(|choice| {
            let parser = text.raw_parser(stops.clone());
            let partial = PartialReply { tokens: prompt.clone(), turn_start: prompt.len(), parser };
            submit(choice, partial, None)
        })
    };
    match input {
        Input::Chat(conversation) => {
            let prompt = render(scheduler, &conversation)?;
            for choice in 0..n {
                let partial = PartialReply {
                    tokens: prompt.tokens.clone(),
                    turn_start: prompt.assistant_start,
                    parser: text.reply_parser(&conversation, &prompt, stops.clone()),
                };
                submit(choice, partial, text.constraint(&conversation, &prompt).map_err(invalid)?)?;
            }
        }
        Input::Texts(prompts) => {
            for prompt in prompts {
                refuse_far_too_long(scheduler, &[&prompt])?;
                submit_raw(text.encode(&prompt).map_err(invalid)?)?;
            }
        }
        Input::Tokens(prompts) => prompts.into_iter().try_for_each(submit_raw)?,
        Input::Resume(partial) => submit(0, *partial, None)?,
    }
    Ok(replies)
}

/// The prompt that [`generate`] would run for `conversation`.
pub fn render(scheduler: &Scheduler, conversation: &Conversation) -> Result<Prompt, Rejected> {
    refuse_far_too_long(scheduler, &conversation.texts())?;
    scheduler.text().render(conversation).map_err(invalid)
}

/// Refuses text that is far past the context without tokenizing all of it, which would take a
/// hundred times its size in memory. The count in the error is an estimate.
fn refuse_far_too_long(scheduler: &Scheduler, texts: &[&str]) -> Result<(), Rejected> {
    let context = scheduler.engine().context();
    match scheduler.text().far_too_long(texts, context) {
        Some(tokens) => Err(Rejected::TooLong { tokens, context }),
        None => Ok(()),
    }
}

fn invalid(error: anyhow::Error) -> Rejected {
    Rejected::Invalid(format!("{error:#}"))
}
