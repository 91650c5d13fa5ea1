//! The prompts that a text completion repeats in front of its choices.

use anyhow::Result;
use coli_engine::generate::{Input, Request};
use coli_text::TextModel;

/// Each prompt is kept once, however many choices it has.
pub struct Echo {
    prompts: Vec<Prompt>,
    choices_each: usize,
    pub has_logprobs: bool,
    /// The characters of the start token that the tokenizer adds, which the echoed text lacks.
    pub added_characters: usize,
}

/// Token ids stay ids until they are sent, since their text may be far larger.
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

impl Echo {
    /// Makes `request` score its prompts, if it asks for logprobs or for nothing else.
    pub fn ask(request: &mut Request, text: &TextModel) -> Result<Self> {
        let logprobs = request.params.logprobs;
        request.prompt_logprobs = logprobs.or((request.max_tokens == 0).then_some(0));
        let (prompts, added) = match &request.input {
            Input::Texts(texts) => {
                (texts.iter().cloned().map(Prompt::Text).collect(), text.encode("")?)
            }
            Input::Tokens(ids) => (ids.iter().cloned().map(Prompt::Tokens).collect(), Vec::new()),
            _ => anyhow::bail!("only a raw prompt can be echoed"),
        };
        Ok(Self {
            prompts,
            choices_each: request.n,
            has_logprobs: logprobs.is_some(),
            added_characters: text.decode(&added).chars().count(),
        })
    }

    pub fn text(&self, choice: usize, text: &TextModel) -> String {
        match &self.prompts[choice / self.choices_each] {
            Prompt::Text(prompt) => prompt.clone(),
            Prompt::Tokens(prompt) => text.decode(prompt),
        }
    }

    pub fn bytes(&self) -> usize {
        let bytes = self.prompts.iter().map(|prompt| match prompt {
            Prompt::Text(prompt) => prompt.len(),
            Prompt::Tokens(prompt) => size_of_val(&**prompt),
        });
        bytes.sum()
    }
}
