//! Sampling that publishers recommend on model cards, for the downloads that state none.

use crate::sampling::Params;

/// `family` is a `model_type`, or a GGUF's architecture.
pub(crate) fn sampling(family: &str) -> Option<Params> {
    let card =
        |temperature, top_p, top_k| Params { temperature, top_p, top_k, ..Params::default() };
    Some(match family {
        "kimi_k3" | "glm4_moe" | "glm4moe" => card(1.0, 0.95, 0),
        "kimi_k2" => card(0.6, 1.0, 0),
        "deepseek_v3" | "deepseek2" => card(0.6, 0.95, 0),
        "minimax_m2" | "minimax-m2" => card(1.0, 0.95, 40),
        "gpt_oss" | "gpt-oss" | "gptoss" => card(1.0, 1.0, 0),
        "gemma4" | "gemma4_text" => card(1.0, 0.95, 64),
        "deepseek_v41" | "deepseek_v41_text" | "mimo_v2" | "mimo2" => card(1.0, 0.95, 0),
        "qwen3_next" | "qwen3next" => card(0.7, 0.8, 20),
        _ => return None,
    })
}
