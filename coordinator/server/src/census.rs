//! Estimates from a JSON body's bytes what parsing, rendering and tokenizing it will allocate.
//!
//! Size alone says little: two bytes of `0,` become a value of 72, which is then copied.

/// How many copies of a text are alive at once, between the body and the prompt.
pub const COST_PER_BYTE: usize = 6;
/// A parsed value or key, with its copies.
const COST_PER_VALUE: usize = 192;
/// The fields that are needed only until the prompt is tokenized.
const PROMPT_KEYS: [&[u8]; 3] = [b"\"messages\"", b"\"system\"", b"\"prompt\""];

/// The bytes that each part of a request is expected to allocate.
#[derive(Debug, Default, PartialEq)]
pub struct Census {
    pub prompt: usize,
    /// The other fields, such as tools and schemas, which a reply may keep until it ends.
    pub settings: usize,
}

impl Census {
    /// Takes one pass and allocates nothing. The body need not be valid.
    pub fn of(body: &[u8]) -> Self {
        let mut census = Self::default();
        let (mut depth, mut in_string, mut escaped) = (0_isize, false, false);
        let (mut in_prompt, mut in_token_ids) = (false, false);
        for (at, &byte) in body.iter().enumerate() {
            let mut starts_value = false;
            match byte {
                _ if escaped => escaped = false,
                b'\\' if in_string => escaped = true,
                b'"' => {
                    in_string = !in_string;
                    // Among token ids no comma is counted, so a string counts itself.
                    starts_value = in_string && in_token_ids && depth > 1;
                }
                _ if in_string => {}
                b'[' | b'{' => (depth, starts_value) = (depth + 1, true),
                b']' | b'}' => depth -= 1,
                b':' if depth == 1 => {
                    let key = body[..at].trim_ascii_end();
                    in_prompt = PROMPT_KEYS.iter().any(|name| key.ends_with(name));
                    in_token_ids = key.ends_with(b"\"prompt\"");
                }
                // Token ids are read as plain integers, which their bytes pay for.
                b',' | b':' => starts_value = depth == 1 || !in_token_ids,
                _ => {}
            }
            let cost = COST_PER_BYTE + if starts_value { COST_PER_VALUE } else { 0 };
            *if in_prompt { &mut census.prompt } else { &mut census.settings } += cost;
        }
        census
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(body: &str) -> usize {
        let Census { prompt, settings } = Census::of(body.as_bytes());
        (prompt + settings - COST_PER_BYTE * body.len()) / COST_PER_VALUE
    }

    #[test]
    fn values_are_counted_but_not_text_or_token_ids() {
        assert_eq!(values(r#"{"tools":[0,0,0,{"a":0}]}"#), 7);
        assert_eq!(values(r#"{"system":"[0,0,\",{:\\"}"#), 1);
        assert_eq!(values(r#"{"prompt" :[0,0,0,0],"stop":[0,0]}"#), 5);
        assert_eq!(values(r#"{"prompt":["","",""]}"#), 5);
    }

    #[test]
    fn messages_are_counted_apart_from_tools() {
        let text = "x".repeat(10_000);
        let census = |key| Census::of(format!(r#"{{"{key}":"{text}"}}"#).as_bytes());
        assert!(census("messages").prompt > 60_000 && census("messages").settings < 1000);
        assert_eq!(census("tools").prompt, 0);
    }
}
