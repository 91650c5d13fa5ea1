//! The options that every route takes, in each spelling that OpenAI, Anthropic, Ollama,
//! llama.cpp or vLLM has for them. Clients mix these freely, so no route keeps to its own
//! protocol's.

mod chat;
mod format;

use anyhow::{Context, Result, bail, ensure};
use coli_engine::generate::{Input, Request};
use coli_engine::scheduler::Caching;
use coli_text::sampling::Params;
use serde_json::Value;

use crate::error::ApiError;
use crate::fields::{Fields, fault};
use crate::unsupported;

pub use chat::{conversation, ends_with_a_begun_reply};
pub use format::{format_within, response_format};

const MAX_CHOICES: usize = 64;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
/// The bias that keeps a token from being chosen.
const BANNED: f32 = -100.0;

/// A request for `input`. Its sampling starts from the model's `defaults`, and its replies run to
/// `max_tokens` unless the body sets a length.
pub fn request(
    input: Input,
    fields: &Fields,
    defaults: Params,
    max_tokens: usize,
) -> Result<Request, ApiError> {
    unsupported::refuse(fields, unsupported::EVERYWHERE)?;
    let n = fields.count(fields.spelling(&["n", "n_cmpl"]))?.unwrap_or(1);
    if !(1..=MAX_CHOICES).contains(&input.prompts().saturating_mul(n)) {
        return Err(fault("n", format!("n times the prompts must be 1 to {MAX_CHOICES}")));
    }
    if fields.count("best_of")?.is_some_and(|best_of| best_of > n) {
        return Err(fault("best_of", "it is not supported; ask for n choices with logprobs"));
    }
    let length =
        ["max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict", "num_predict"];
    let max_tokens = fields.count(fields.spelling(&length))?.unwrap_or(max_tokens);
    Ok(Request {
        stops: [fields.convert("stop", stops)?, fields.convert("stop_sequences", stops)?].concat(),
        stop_tokens: fields.convert("stop_token_ids", stop_tokens)?,
        n,
        ignore_eos: fields.flag("ignore_eos")?,
        hide_reasoning: fields.get("include_reasoning")? == Some(false)
            || fields.value("reasoning")?["exclude"] == true,
        caching: caching(fields)?,
        ..Request::new(input, sampling(fields, defaults)?, max_tokens)
    })
}

fn caching(fields: &Fields) -> Result<Caching, ApiError> {
    Ok(Caching {
        disabled: fields.get("cache_prompt")? == Some(false),
        salt: fields.get::<String>("cache_salt")?.filter(|salt| !salt.is_empty()),
        conversation: fields.get("cache_label")?,
    })
}

fn sampling(fields: &Fields, defaults: Params) -> Result<Params, ApiError> {
    let number = |name, default| Ok::<_, ApiError>(fields.get(name)?.unwrap_or(default));
    let repetition = fields.spelling(&["repetition_penalty", "repeat_penalty"]);
    let mut params = Params {
        temperature: number("temperature", defaults.temperature)?,
        top_p: number("top_p", defaults.top_p)?,
        min_p: number("min_p", defaults.min_p)?,
        // Both 0 and -1 mean "off".
        top_k: fields.get::<f64>("top_k")?.map_or(defaults.top_k, |top_k| top_k as usize),
        repetition_penalty: number(repetition, defaults.repetition_penalty)?,
        presence_penalty: number("presence_penalty", defaults.presence_penalty)?,
        frequency_penalty: number("frequency_penalty", defaults.frequency_penalty)?,
        logit_bias: fields.convert("logit_bias", logit_bias)?,
        // To llama.cpp and vLLM, -1 asks for a fresh seed.
        seed: fields.get::<i128>("seed")?.filter(|&seed| seed != -1).map(|seed| seed as u64),
        logprobs: None,
    };
    let penalties =
        [params.repetition_penalty - 1.0, params.presence_penalty, params.frequency_penalty];
    match fields.count("repeat_last_n")? {
        Some(0) => {
            params.repetition_penalty = 1.0;
            (params.presence_penalty, params.frequency_penalty) = (0.0, 0.0);
        }
        Some(_) if penalties != [0.0; 3] => {
            return Err(fault("repeat_last_n", "penalties have no window here; use -1"));
        }
        _ => {}
    }
    Ok(params)
}

fn stops(value: Value) -> Result<Vec<String>> {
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

fn stop_tokens(value: Value) -> Result<Vec<u32>> {
    let tokens = serde_json::from_value::<Option<Vec<u32>>>(value)?.unwrap_or_default();
    ensure!(tokens.len() <= MAX_STOPS, "give at most {MAX_STOPS} token ids");
    Ok(tokens)
}

/// Reads OpenAI's object or llama.cpp's array of pairs, in which `false` bans a token.
fn logit_bias(value: Value) -> Result<Vec<(u32, f32)>> {
    let pairs: Vec<(Value, Value)> = match value {
        Value::Null => Vec::new(),
        Value::Object(biases) => biases.into_iter().map(|(id, bias)| (id.into(), bias)).collect(),
        pairs => serde_json::from_value(pairs)?,
    };
    let read = |(id, bias): (Value, Value)| {
        let id = id.as_str().map_or_else(|| id.to_string(), str::to_owned);
        let token = id.parse().ok().with_context(|| format!("{id:?} is not a token id"))?;
        Ok((token, if bias == false { BANNED } else { serde_json::from_value(bias)? }))
    };
    pairs.into_iter().map(read).collect()
}
