//! Fields of OpenAI, Anthropic, Ollama, llama.cpp and vLLM that would change the answer, and are
//! refused.
//!
//! Many clients send every setting that they know, so a field is accepted at a value that
//! changes nothing. Fields that only tune one of these, such as `mirostat_tau`, need no entry.

use serde_json::Value;
use serde_json::value::RawValue;

use crate::error::ApiError;
use crate::fields::{Fields, fault};

/// No neutral value is longer. A longer one is not parsed, since the census takes the numbers under
/// `prompt` for token ids, which are far smaller than values.
const MAX_NEUTRAL_BYTES: usize = 4096;

pub struct Unsupported {
    name: &'static str,
    /// A JSON array of the values that change nothing. Null is always one.
    neutral: &'static str,
    remedy: &'static str,
}

const fn field(name: &'static str, neutral: &'static str, remedy: &'static str) -> Unsupported {
    Unsupported { name, neutral, remedy }
}

const OMIT: &str = "leave it out";
const TRUNCATE: &str = "use top_p, top_k or min_p";
const PENALISE: &str = "use repetition_penalty or frequency_penalty";
const BIAS: &str = "use logit_bias or a grammar";
const CHOOSE: &str = "ask for n choices with logprobs";
const DECLARE: &str = "declare functions in tools";
const RESEND: &str = "this server keeps no responses, so send the whole conversation";
const USE_OPENAI: &str = "use /v1/chat/completions";
const USE_CHAT: &str = "a raw prompt has no chat template, so use /v1/chat/completions";
const LLAMA_CPP_SAMPLERS: &str = r#"[[],
    ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]]"#;

pub const EVERYWHERE: &[Unsupported] = &[
    // OpenAI
    field("audio", "[]", OMIT),
    field("function_call", r#"["none", "auto"]"#, "use tool_choice"),
    field("functions", "[[]]", DECLARE),
    field("modalities", r#"[[], ["text"]]"#, "ask for text alone"),
    field("previous_response_id", r#"[""]"#, RESEND),
    field("suffix", r#"[""]"#, "write the model's own markers in the prompt"),
    field("verbosity", r#"["medium"]"#, "ask for it in the system prompt"),
    field("web_search_options", "[]", DECLARE),
    // Anthropic
    field("container", "[]", OMIT),
    field("mcp_servers", "[[]]", DECLARE),
    // llama.cpp
    field("adaptive_target", "[-1]", TRUNCATE),
    field("dry_multiplier", "[0]", PENALISE),
    field("dynatemp_range", "[0]", "use temperature"),
    field("grammar_lazy", "[false]", OMIT),
    field("grammar_triggers", "[[]]", OMIT),
    field("lora", "[[]]", "merge the adapter into the weights"),
    field("mirostat", "[0]", TRUNCATE),
    field("min_keep", "[0, 1]", OMIT),
    field("n_indent", "[0]", "use stop"),
    field("post_sampling_probs", "[false]", "use logprobs"),
    field("reasoning_budget_message", r#"[""]"#, OMIT),
    field("reasoning_format", r#"["auto", "deepseek"]"#, "read reasoning_content"),
    field("samplers", LLAMA_CPP_SAMPLERS, OMIT),
    field("t_max_predict_ms", "[0, -1]", "use max_tokens"),
    field("tfs_z", "[1]", TRUNCATE),
    field("top_n_sigma", "[0, -1]", TRUNCATE),
    field("typical_p", "[1]", TRUNCATE),
    field("typ_p", "[1]", TRUNCATE),
    field("xtc_probability", "[0]", TRUNCATE),
    // vLLM
    field("allowed_token_ids", "[[]]", BIAS),
    field("bad_words", "[[]]", BIAS),
    field("chat_template", r#"[""]"#, "put a chat_template.jinja in the model's folder"),
    field("guided_whitespace_pattern", "[]", OMIT),
    field("include_stop_str_in_output", "[false]", OMIT),
    field("length_penalty", "[1]", OMIT),
    field("logits_processors", "[[]]", BIAS),
    field("logprob_token_ids", "[[]]", "use top_logprobs"),
    field("min_tokens", "[0]", "use ignore_eos"),
    field("prompt_embeds", "[[]]", "send text or token ids"),
    field("prompt_logprobs", "[]", "use echo with logprobs"),
    field("repetition_detection", "[{}]", PENALISE),
    field("return_token_ids", "[false]", OMIT),
    field("return_tokens_as_token_ids", "[false]", OMIT),
    field("skip_special_tokens", "[true]", OMIT),
    field("structural_tag", "[]", "use a grammar"),
    field("truncate_prompt_tokens", "[]", "shorten the prompt"),
    field("use_beam_search", "[false]", CHOOSE),
    field("vllm_xargs", "[{}]", OMIT),
    field("watermarking", "[false]", OMIT),
];

pub const WITH_MESSAGES: &[Unsupported] = &[
    field("add_special_tokens", "[false]", "the chat template adds them"),
    field("echo", "[false]", "use /v1/completions"),
];

pub const WITH_RAW_PROMPT: &[Unsupported] = &[
    field("add_special_tokens", "[true]", "send token ids"),
    field("chat_template_kwargs", "[{}]", USE_CHAT),
    field("documents", "[[]]", USE_CHAT),
    field("enable_thinking", "[]", USE_CHAT),
    field("reasoning_budget", "[-1]", USE_CHAT),
    field("reasoning_budget_tokens", "[-1]", USE_CHAT),
    field("reasoning_effort", "[]", USE_CHAT),
    field("thinking", "[]", USE_CHAT),
    field("thinking_budget", "[-1]", USE_CHAT),
    field("thinking_budget_tokens", "[-1]", USE_CHAT),
    field("thinking_token_budget", "[-1]", USE_CHAT),
    field("tool_choice", r#"["none", "auto"]"#, USE_CHAT),
    field("tools", "[[]]", USE_CHAT),
];

pub const WITH_ONE_CHOICE: &[Unsupported] =
    &[field("n", "[1]", USE_OPENAI), field("n_cmpl", "[1]", USE_OPENAI)];

pub const WITHOUT_LOGPROBS: &[Unsupported] = &[
    field("logprobs", "[false]", USE_OPENAI),
    field("n_probs", "[0]", USE_OPENAI),
    field("top_logprobs", "[0]", USE_OPENAI),
];

pub const IN_RESPONSES: &[Unsupported] = &[
    field("background", "[false]", "this server keeps no responses, so wait for the reply"),
    field("conversation", "[]", RESEND),
    field("prompt", "[]", "this server keeps no prompts, so send instructions and input"),
];

pub const IN_OLLAMA_GENERATE: &[Unsupported] = &[
    field("context", "[[]]", "send the conversation to /api/chat"),
    field("template", r#"[""]"#, "write the whole prompt, and set raw"),
];

pub fn refuse(fields: &Fields, table: &[Unsupported]) -> Result<(), ApiError> {
    for Unsupported { name, neutral, remedy } in table {
        let Some(raw) = fields.get::<&RawValue>(name)? else { continue };
        let refusal = || fault(name, format!("it is not supported with this value; {remedy}"));
        if raw.get().len() > MAX_NEUTRAL_BYTES {
            return Err(refusal());
        }
        let value = fields.value(name)?;
        // Clients write a number as 1 or as 1.0.
        let is_same = |other: &Value| {
            *other == value || value.as_f64().is_some_and(|number| other.as_f64() == Some(number))
        };
        let neutral = || serde_json::from_str::<Vec<Value>>(neutral).unwrap_or_default();
        if !neutral().iter().any(is_same) {
            return Err(refusal());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_field_passes_when_neutral_and_is_otherwise_named() {
        for table in [
            EVERYWHERE,
            WITH_MESSAGES,
            WITH_RAW_PROMPT,
            WITH_ONE_CHOICE,
            WITHOUT_LOGPROBS,
            IN_RESPONSES,
            IN_OLLAMA_GENERATE,
        ] {
            for &Unsupported { name, neutral, .. } in table {
                let check = |value: Value| {
                    let mut body = json!({ name: value }).to_string().into_bytes();
                    refuse(&Fields::parse(&mut body).unwrap(), table)
                };
                for value in serde_json::from_str::<Vec<Value>>(neutral).unwrap() {
                    check(value.as_f64().map_or(value, Value::from)).unwrap();
                }
                check(Value::Null).unwrap();
                assert!(check(json!(0.5)).unwrap_err().message.starts_with(name));
            }
        }
    }
}
