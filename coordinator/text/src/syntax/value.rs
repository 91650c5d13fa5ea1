//! Values in calls, which become compact JSON.

use serde_json::Value;

use super::cursor::{Cursor, Next};

/// JSON parsers refuse what is nested much deeper.
const MAX_DEPTH: usize = 100;

/// How a model writes values.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Notation {
    Json,
    /// Keys are bare, and strings stand without escapes between two of this marker.
    Marked(&'static str),
}

impl Notation {
    /// Writes the value that comes next as it is read. Where that is malformed, what has been
    /// written is still the beginning of some JSON.
    pub async fn copy(self, text: &mut Cursor) -> Option<()> {
        let mut closers = Vec::new();
        loop {
            if let Some(closer) = open_container(text).await {
                if text.eat(closer).await {
                    text.write(closer);
                } else {
                    (closers.len() < MAX_DEPTH).then(|| closers.push(closer))?;
                    self.copy_key(text, closer).await?;
                    continue;
                }
            } else if !self.copy_string(text).await? {
                let start = text.at;
                let word = text.before(&[",", "}", "]"]).await?;
                let Some(scalar) = JsonText::parse(from_python(word.trim())) else {
                    text.at = start;
                    return None;
                };
                text.write(&scalar.text);
            }
            loop {
                let Some(&closer) = closers.last() else { return Some(()) };
                if text.eat(",").await {
                    text.write(",");
                    self.copy_key(text, closer).await?;
                    break;
                }
                text.expect(closer).await?;
                text.write(closer);
                closers.pop();
            }
        }
    }

    /// Makes a call of `name` from the object that comes next.
    pub async fn call(self, name: &str, text: &mut Cursor) -> Option<()> {
        text.comes_next("{").await?.then_some(())?;
        text.start_call(name)?;
        self.copy(text).await?;
        text.end_call();
        Some(())
    }

    /// Copies a key and its colon, if `closer` is that of an object.
    async fn copy_key(self, text: &mut Cursor, closer: &str) -> Option<()> {
        if closer == "}" {
            if !self.copy_string(text).await? {
                (self != Self::Json).then_some(())?;
                let key = text.before(&[":"]).await?;
                text.write(&JsonText::string(key.trim()).text);
            }
            text.expect(":").await?;
            text.write(":");
        }
        Some(())
    }

    /// Copies a string, and tells whether one came next.
    async fn copy_string(self, text: &mut Cursor) -> Option<bool> {
        let ends = match self {
            Self::Marked(marker) if text.eat(marker).await => text.delimiters(&[marker]),
            _ if text.eat("\"").await => text.delimiters(&["\"", "\\"]),
            _ => return Some(false),
        };
        text.write("\"");
        loop {
            match text.next(&ends).await? {
                // This also mends a line end that the model did not escape.
                Next::Text(plain) => text.write_escaped(&plain),
                Next::Delimiter(0) => break,
                Next::Delimiter(_) => copy_escape(text).await?,
            }
        }
        text.write("\"");
        Some(true)
    }
}

/// Copies an opening bracket, if one is next, and returns the one that closes it.
async fn open_container(text: &mut Cursor) -> Option<&'static str> {
    for (opener, closer) in [("{", "}"), ("[", "]")] {
        if text.eat(opener).await {
            text.write(opener);
            return Some(closer);
        }
    }
    None
}

/// Copies the escape whose backslash was just read.
async fn copy_escape(text: &mut Cursor) -> Option<()> {
    let start = text.at - 1;
    loop {
        text.next(&[]).await?;
        let escape = text.since(start);
        match serde_json::from_str::<String>(&format!("\"{escape}\"")) {
            Ok(_) if escape.len() > 1 => {
                text.write(&escape);
                return Some(());
            }
            // The longest escape is a pair of surrogates.
            _ if escape.starts_with("\\u") && escape.len() < 12 && !escape.ends_with('"') => {}
            _ => {
                text.at = start;
                return None;
            }
        }
    }
}

/// Templates print scalars as Python does, and models copy that.
pub(super) fn from_python(word: &str) -> &str {
    match word {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        json => json,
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
