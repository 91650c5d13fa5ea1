//! A tool call as it was read from a reply.

use serde_json::Value;

pub(crate) struct Call {
    pub name: String,
    /// The arguments, as the text of a JSON object.
    pub arguments: String,
}

impl Call {
    /// `None` if `name` cannot be a tool's. Of a key that is repeated, the last value counts.
    pub(super) fn new(
        name: &str,
        arguments: impl IntoIterator<Item = (String, JsonText)>,
    ) -> Option<Self> {
        let texts: Value = arguments.into_iter().map(|(key, json)| (key, json.text)).collect();
        let members = texts.as_object()?.iter().map(|(key, text)| {
            format!("{}:{}", Value::from(key.as_str()), text.as_str().unwrap_or_default())
        });
        Self::with_json(name, format!("{{{}}}", members.collect::<Vec<_>>().join(",")))
    }

    pub(super) fn with_json(name: &str, arguments: String) -> Option<Self> {
        let name = name.trim();
        let named = !name.is_empty() && !name.contains(char::is_whitespace);
        named.then(|| Self { name: name.to_owned(), arguments })
    }
}

/// A value with its compact text. The text keeps every digit that the model wrote, which a
/// [`Value`] would round.
pub(super) struct JsonText {
    pub value: Value,
    pub text: String,
}

impl JsonText {
    pub fn string(text: &str) -> Self {
        let value = Value::from(text);
        Self { text: value.to_string(), value }
    }

    pub fn parse(json: &str) -> Option<Self> {
        // Dropping the spaces could make JSON of what is none, such as `1 2`.
        serde_json::from_str::<&serde_json::value::RawValue>(json).ok()?;
        let (mut text, mut rest) = (String::new(), json.trim_start());
        while !rest.is_empty() {
            let (token, after) = rest.split_at(token_length(rest));
            // JSON has no largest number, but its parsers refuse one that a double cannot hold.
            text += match token.parse::<f64>() {
                Ok(number) if number > 1e308 => "1e308",
                Ok(number) if number < -1e308 => "-1e308",
                _ => token,
            };
            rest = after.trim_start();
        }
        Some(Self { value: serde_json::from_str(&text).ok()?, text })
    }
}

/// The length of the string, number, word or sign with which valid JSON begins.
fn token_length(json: &str) -> usize {
    let mut escaped = false;
    let end = if let Some(string) = json.strip_prefix('"') {
        let closes = |character| {
            let closes = character == '"' && !escaped;
            escaped = character == '\\' && !escaped;
            closes
        };
        string.find(closes).map(|at| at + 2)
    } else {
        json.find(|c: char| c.is_whitespace() || "[]{}:,".contains(c)).map(|at| at.max(1))
    };
    end.unwrap_or(json.len())
}
