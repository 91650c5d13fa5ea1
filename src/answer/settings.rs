//! The flags that shape an answer.

use std::num::NonZeroUsize;

use anyhow::Result;
use coli_text::sampling::Params;
use coli_text::{Conversation, ConversationDraft, Effort, Message, Role};

use super::typed;

#[derive(clap::Args)]
#[command(next_help_heading = "Answer")]
pub struct Settings {
    /// The most tokens in an answer [default: 1024 for run, 16384 for chat]
    #[arg(long, value_name = "N")]
    pub ngen: Option<NonZeroUsize>,
    /// A system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// Reason before answering [default: as the model's format does]
    #[arg(long, overrides_with = "no_think")]
    think: bool,
    /// Answer without reasoning
    #[arg(long)]
    no_think: bool,
    /// How much to reason: none, minimal, low, medium, high or max
    #[arg(long, value_name = "LEVEL")]
    effort: Option<Effort>,
    /// Split the time by phase
    #[arg(long)]
    pub profile: bool,
    #[command(flatten)]
    pub sampling: Sampling,
}

/// Serialises as the fields of a chat request.
#[derive(clap::Args, serde::Serialize)]
#[command(next_help_heading = "Sampling (defaults: the model's own, else --temp 0.7 --top-p 0.9)")]
pub struct Sampling {
    /// Temperature; 0 always takes the likeliest token
    #[arg(long = "temp", alias = "temperature", env = "COLI_TEMP", value_name = "T")]
    #[arg(value_parser = limited(|params| &mut params.temperature))]
    temperature: Option<f32>,
    /// Keep the fewest likeliest tokens whose probabilities add up to P
    #[arg(long, value_name = "P", value_parser = limited(|params| &mut params.top_p))]
    top_p: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Drop tokens less than P times as likely as the likeliest
    #[arg(long, value_name = "P", value_parser = limited(|params| &mut params.min_p))]
    min_p: Option<f32>,
    /// Scale down the logits of tokens already in the prompt or the answer; 1 is off
    #[arg(long, alias = "repeat-penalty", value_name = "X")]
    #[arg(value_parser = limited(|params| &mut params.repetition_penalty))]
    repetition_penalty: Option<f32>,
    /// Subtract X from the logits of tokens already in the answer
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    #[arg(value_parser = limited(|params| &mut params.presence_penalty))]
    presence_penalty: Option<f32>,
    /// Subtract X for each time that a token is in the answer
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    #[arg(value_parser = limited(|params| &mut params.frequency_penalty))]
    frequency_penalty: Option<f32>,
    /// The same seed gives the same answer; a negative one, or none, gives a new one each time
    #[arg(long, value_name = "S", allow_negative_numbers = true, value_parser = seed)]
    #[arg(default_value = "-1", hide_default_value = true)]
    seed: Seed,
}

/// `None` draws a fresh seed for each answer. The alias keeps clap from wrapping the parser's
/// result in another `Option`.
type Seed = Option<u64>;

fn seed(text: &str) -> Result<Seed> {
    if text.parse::<i64>().is_ok_and(i64::is_negative) { Ok(None) } else { Ok(Some(text.parse()?)) }
}

/// Parses a value for one field of [`Params`], so that a bad one fails before the model loads.
fn limited(field: fn(&mut Params) -> &mut f32) -> impl Fn(&str) -> Result<f32> + Clone {
    move |text| {
        let (value, mut params) = (text.parse()?, Params::default());
        *field(&mut params) = value;
        params.check(0).map(|()| value)
    }
}

impl Sampling {
    /// The model's `defaults`, with each flag that was given in place of its value.
    pub fn over(&self, defaults: Params) -> Params {
        Params {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            seed: self.seed,
            ..defaults
        }
    }
}

impl Settings {
    /// A conversation of `turns`, led by the system prompt unless they bring their own.
    pub fn conversation(&self, mut turns: Vec<Message>) -> ConversationDraft {
        if let Some(system) = &self.system
            && turns.first().is_none_or(|first| first.role != Role::System)
        {
            turns.insert(0, Message::new(Role::System, typed::normalise(system)));
        }
        ConversationDraft {
            messages: turns,
            thinking: (self.think || self.no_think).then_some(self.think),
            effort: self.effort,
            ..Default::default()
        }
    }

    /// A short conversation that any usable chat format can render.
    pub fn trial_conversation(&self) -> Result<Conversation> {
        self.conversation(vec![Message::new(Role::User, "Hello")]).check()
    }
}
