//! Writes random replies under the schemas on standard input, one a line, for `bench/schemas.py`.
//!
//! Usage: `babble MODEL response|tool|strict REPLIES`

use std::path::Path;

use anyhow::{Result, bail};
use coli_text::{
    Constraint, ConversationDraft, Message, ReplyEvent, ResponseFormat, Role, TextModel, Tool,
    ToolChoice,
};
use rand::prelude::*;
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

const MAX_TOKENS: usize = 600;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, purpose, count] = &arguments[..] else {
        bail!("give a model's folder, then response, tool or strict, then a number of replies");
    };
    let (model, count) = (TextModel::open(Path::new(folder))?, count.parse()?);
    for line in std::io::stdin().lines() {
        let outcome = serde_json::from_str(&line?)
            .map_err(Into::into)
            .and_then(|schema| replies(&model, request(schema, purpose)?, count));
        println!("{}", outcome.unwrap_or_else(|error| json!({ "refusal": format!("{error:#}") })));
    }
    Ok(())
}

fn request(schema: Value, purpose: &str) -> Result<ConversationDraft> {
    let messages = vec![Message::new(Role::User, "")];
    let mut draft = ConversationDraft { messages, thinking: Some(false), ..Default::default() };
    if purpose == "response" {
        draft.response_format = ResponseFormat::JsonSchema(schema);
    } else {
        let function = json!({ "name": "f", "parameters": schema, "strict": purpose == "strict" });
        (draft.tools, draft.tool_choice) =
            (vec![Tool::new(function)?], ToolChoice::Named("f".into()));
    }
    Ok(draft)
}

/// The JSON of each reply that ends in time, and the error of each that fails on its way.
fn replies(model: &TextModel, draft: ConversationDraft, count: u64) -> Result<Value> {
    let conversation = draft.check()?;
    let prompt = model.render(&conversation)?;
    let Some(constraint) = model.constraint(&conversation, &prompt)? else { bail!("no format") };
    let (mut texts, mut failures) = (Vec::new(), Vec::new());
    for seed in 0..count {
        match babble(model, constraint.clone(), seed) {
            Ok(None) => {}
            Ok(Some(tokens)) => {
                let mut parser = model.reply_parser(&conversation, &prompt, Vec::new());
                let mut events: Vec<_> = tokens.iter().flat_map(|&id| parser.push(id)).collect();
                events.extend(parser.finish());
                let pieces = events.into_iter().filter_map(|event| match event {
                    ReplyEvent::Content(text) | ReplyEvent::CallArguments(text) => Some(text),
                    _ => None,
                });
                texts.push(pieces.collect::<String>());
            }
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    Ok(json!({ "replies": texts, "failures": failures }))
}

/// Picks among the allowed tokens, with a taste for closing things that grows with the reply.
fn babble(model: &TextModel, mut constraint: Constraint, seed: u64) -> Result<Option<Vec<u32>>> {
    let ids = (0..).take_while(|&id| model.valid_tokens().allows(id));
    let spellings: Vec<_> = ids.map(|id| (id, model.token_bytes(id))).collect();
    let (mut random, mut tokens) = (ChaCha8Rng::seed_from_u64(seed), Vec::new());
    while tokens.len() < MAX_TOKENS {
        let mask = constraint.mask()?;
        let allowed: Vec<_> = spellings.iter().filter(|(id, _)| mask.allows(*id)).collect();
        let &&(token, _) = allowed.choose_weighted(&mut random, |(_, bytes)| match bytes[..] {
            [b']' | b'}'] => 10 * tokens.len() + 10,
            [b'"' | b','] | [b'<', _, ..] => 2000,
            [b' ' | b'\n' | b'\t' | 0x80.., ..] => 1,
            _ => 10,
        })?;
        if model.stop_ids().contains(&token) {
            return Ok(Some(tokens));
        }
        constraint.accept(token)?;
        tokens.push(token);
    }
    Ok(None)
}
