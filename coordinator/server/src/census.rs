//! Estimates from a JSON body's bytes what parsing, rendering and tokenizing it will allocate.
//!
//! Size alone says little: two bytes of `0,` become a value of 72, which is then copied.

/// How many copies of a text are alive at once, between the body and the prompt.
pub const COST_PER_BYTE: usize = 6;
/// An attached file is only parsed and decoded.
pub const COST_PER_FILE_BYTE: usize = 3;
/// An upload is taken for text up to this size, and past it for files.
const USUAL_TEXT_BYTES: usize = 4 << 20;
/// A parsed value or key, with its copies.
const COST_PER_VALUE: usize = 192;
/// The fields that are needed only until the prompt is tokenized.
const PROMPT_KEYS: [&str; 5] = ["messages", "system", "prompt", "input", "images"];
/// The keys under which protocols put a file, and how its data URL or its base64 begins.
const FILE_KEYS: [&str; 5] = ["url", "image_url", "data", "file_data", "images"];
const FILE_STARTS: [&str; 9] = [
    "data:image",
    "data:application/pdf",
    "data:application/octet",
    "iVBOR",
    "/9j/",
    r"\/9j",
    "UklGR",
    "R0lGOD",
    "JVBER",
];

/// The memory to lease for a body that is still arriving, and so has had no census.
pub fn upload_cost(size: usize) -> usize {
    COST_PER_FILE_BYTE * size + (COST_PER_BYTE - COST_PER_FILE_BYTE) * size.min(USUAL_TEXT_BYTES)
}

/// The bytes that each part of a request is expected to allocate.
#[derive(Debug, Default, PartialEq)]
pub struct Census {
    pub prompt: usize,
    /// The other fields, such as tools and schemas, which a reply may keep until it ends.
    pub settings: usize,
    /// The part of the body that is attached files.
    pub file_bytes: usize,
}

impl Census {
    /// Takes one pass and allocates nothing. The body need not be valid.
    pub fn of(body: &[u8]) -> Self {
        let mut census = Self::default();
        let (mut depth, mut in_string, mut escaped) = (0_isize, false, false);
        let (mut in_prompt, mut in_token_ids) = (false, false);
        let (mut under_file_key, mut in_file) = (false, false);
        for (at, &byte) in body.iter().enumerate() {
            let mut starts_value = false;
            match byte {
                _ if escaped => escaped = false,
                b'\\' if in_string => escaped = true,
                b'"' => {
                    in_string = !in_string;
                    let begins = |start: &&str| body[at + 1..].starts_with(start.as_bytes());
                    in_file = in_string && under_file_key && FILE_STARTS.iter().any(begins);
                    // Among token ids no comma is counted, so a string counts itself.
                    starts_value = in_string && in_token_ids && depth > 1;
                }
                _ if in_string => {}
                b'[' | b'{' => (depth, starts_value) = (depth + 1, true),
                b']' | b'}' => depth -= 1,
                b':' => {
                    if depth == 1 {
                        in_prompt = ends_with_key(&body[..at], &PROMPT_KEYS);
                        in_token_ids = ends_with_key(&body[..at], &["prompt", "tokens"]);
                    }
                    under_file_key = in_prompt && ends_with_key(&body[..at], &FILE_KEYS);
                    starts_value = depth != 1 && !in_token_ids;
                }
                // Token ids are read as plain integers, which their bytes pay for.
                b',' => starts_value = depth == 1 || !in_token_ids,
                _ => {}
            }
            census.file_bytes += usize::from(in_file);
            let cost = if in_file { COST_PER_FILE_BYTE } else { COST_PER_BYTE };
            let cost = cost + if starts_value { COST_PER_VALUE } else { 0 };
            *if in_prompt { &mut census.prompt } else { &mut census.settings } += cost;
        }
        census
    }
}

fn ends_with_key(text: &[u8], keys: &[&str]) -> bool {
    let Some(text) = text.trim_ascii_end().strip_suffix(b"\"") else { return false };
    keys.iter().filter_map(|key| text.strip_suffix(key.as_bytes())).any(|t| t.ends_with(b"\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(body: &str) -> usize {
        let Census { prompt, settings, .. } = Census::of(body.as_bytes());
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
    fn an_image_is_told_from_text_that_looks_like_one() {
        let file_bytes = |body: &str| Census::of(body.as_bytes()).file_bytes;
        assert_eq!(file_bytes(r#"{"images": ["iVBOR", "/9j/ab"], "prompt": "iVBOR"}"#), 6 + 7);
        assert_eq!(file_bytes(r#"{"input":[{"image_url":"data:image/png"}]}"#), 15);
        assert_eq!(file_bytes(r#"{"messages":[{"text":"iVBOR","data":"x"}]}"#), 0);
        assert_eq!(file_bytes(r#"{"input":[{"file_data":"data:application/json"}]}"#), 0);
        assert_eq!(file_bytes(r#"{"tools":[{"data":"iVBOR"}]}"#), 0);
    }

    #[test]
    fn messages_are_counted_apart_from_tools() {
        let text = "x".repeat(10_000);
        let census = |key| Census::of(format!(r#"{{"{key}":"{text}"}}"#).as_bytes());
        assert!(census("messages").prompt > 60_000 && census("messages").settings < 1000);
        assert_eq!(census("tools").prompt, 0);
    }
}
