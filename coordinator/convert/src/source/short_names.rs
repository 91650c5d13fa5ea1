//! The names by which well-known models go, among them those of `plan`'s shapes.

const SHORT_NAMES: &[(&str, &str)] = &[
    ("deepseek-v3", "deepseek-ai/DeepSeek-V3"),
    ("deepseek-v4-flash", "deepseek-ai/DeepSeek-V4-Flash-0731"),
    ("deepseek-v4.1-flash", "deepseek-ai/DeepSeek-V4.1-Flash"),
    ("gemma-4", "google/gemma-4-26B-A4B-it"),
    ("glm-4.5-air", "zai-org/GLM-4.5-Air"),
    ("glm-4.7", "zai-org/GLM-4.7"),
    ("glm-5.2", "mastouri/GLM-5.2-colibri-int4-g64-with-int8-mtp"),
    ("glm-5.3-flash", "zai-org/GLM-5.3-Flash"),
    ("gpt-oss-120b", "openai/gpt-oss-120b"),
    ("gpt-oss-20b", "openai/gpt-oss-20b"),
    ("granite-1b", "ibm-granite/granite-3.1-1b-a400m-instruct"),
    ("inkling", "thinkingmachines/Inkling-NVFP4"),
    ("kimi-k2", "moonshotai/Kimi-K2-Instruct"),
    ("kimi-k3", "moonshotai/Kimi-K3"),
    ("mimo-v2.6", "XiaomiMiMo/MiMo-V2.6-Flash-RL"),
    ("minimax-m2", "MiniMaxAI/MiniMax-M2.7"),
    ("mixtral-8x7b", "mistralai/Mixtral-8x7B-Instruct-v0.1"),
    ("olmoe", "allenai/OLMoE-1B-7B-0125-Instruct"),
    ("qwen3-30b", "Qwen/Qwen3-30B-A3B"),
    ("qwen3-next", "Qwen/Qwen3-Next-80B-A3B-Instruct"),
    ("qwen3.6", "Qwen/Qwen3.6-35B-A3B"),
    ("qwen3.8-flash-next", "Qwen/Qwen3.8-Flash-Next-FP8"),
    ("qwen4", "Qwen/Qwen4-35B-A3B"),
];

/// The hub id that a short name stands for.
pub(super) fn expand(name: &str) -> Option<&'static str> {
    SHORT_NAMES.iter().find(|(short, _)| short.eq_ignore_ascii_case(name)).map(|(_, id)| *id)
}
