//! How byte-level tokenizers cut text into words, for the files that only name the way.

use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{SplitDelimiterBehavior, Tokenizer};

const CONTRACTION: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
/// The one sign or space that a word may start with.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
const GPT_2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

#[derive(Default)]
pub(super) struct Splitting {
    /// Each cuts the pieces that those before it have left.
    patterns: Vec<String>,
    /// Whether text is brought into Unicode's NFC first.
    composes: bool,
    /// Whether a word that is a token is taken without merging.
    pub takes_whole_words: bool,
}

impl Splitting {
    /// The way that a GGUF's `tokenizer.ggml.pre` names.
    pub fn named(name: &str) -> Option<Self> {
        let one = |pattern: String| Self { patterns: vec![pattern], ..Self::default() };
        Some(match name {
            // llama.cpp cuts digits apart first for `refact`, and Granite's own tokenizer does not.
            "gpt-2" | "refact" => one(GPT_2.into()),
            "olmo" => Self { composes: true, ..one(GPT_2.into()) },
            "qwen2" => Self { composes: true, ..one(by_letters(r"\p{L}", DIGIT)) },
            "qwen35" => Self { composes: true, ..one(by_letters(r"\p{L}\p{M}", DIGIT)) },
            "glm4" | "glm5" | "llama-bpe" => {
                Self { takes_whole_words: true, ..one(by_letters(r"\p{L}", THREE_DIGITS)) }
            }
            "deepseek-v3" | "joyai-llm" => Self::deepseek(),
            "kimi-k2" => Self::kimi(),
            "gpt-4o" | "minimax-m2" | "inkling" => {
                Self { takes_whole_words: true, ..one(by_case("", r"\r\n/")) }
            }
            _ => return None,
        })
    }

    pub fn kimi() -> Self {
        let pattern = format!(r"[\p{{Han}}]+|{}", by_case(r"&&[^\p{Han}]", r"\r\n"));
        Self { patterns: vec![pattern], composes: false, takes_whole_words: true }
    }

    fn deepseek() -> Self {
        let words = [
            r"[!-/:-@\[-`{-~][A-Za-z]+",
            r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
            r" ?[\p{P}\p{S}]+[\r\n]*",
            SPACES,
        ];
        let han_and_kana = "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+";
        let patterns = vec![THREE_DIGITS.into(), han_and_kana.into(), words.join("|")];
        Self { patterns, ..Self::default() }
    }

    pub fn apply_to(self, tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
        let split = |pattern| {
            Split::new(SplitPattern::Regex(pattern), SplitDelimiterBehavior::Isolated, false)
        };
        let splits = self.patterns.into_iter().map(|pattern| Ok(split(pattern)?.into()));
        let stages = splits.chain([Ok(ByteLevel::new(false, false, false).into())]);
        tokenizer
            .with_pre_tokenizer(Some(Sequence::new(stages.collect::<tokenizers::Result<_>>()?)));
        tokenizer.with_normalizer(self.composes.then_some(NFC))?;
        Ok(())
    }
}

/// A word is a run of `letters`, whatever their case.
fn by_letters(letters: &str, digits: &str) -> String {
    format!(r"{CONTRACTION}|{LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}")
}

/// A word also ends where a capital follows a small letter. `except` narrows both classes of
/// letters, and `after_signs` may follow a run of signs.
fn by_case(except: &str, after_signs: &str) -> String {
    let upper = format!(r"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{except}]");
    let lower = format!(r"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{except}]");
    [
        &format!("{LEAD}{upper}*{lower}+{CONTRACTION}?"),
        &format!("{LEAD}{upper}+{lower}*{CONTRACTION}?"),
        THREE_DIGITS,
        &format!(r" ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*"),
        SPACES,
    ]
    .join("|")
}
