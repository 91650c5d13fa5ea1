//! JSON as Python's `json.dumps` writes it, which is what the models were trained on.

use std::fmt::Write;

use serde_json::Value;

use crate::vocabulary::BREAK;

/// The options of `json.dumps`. The default keeps key order and non-ASCII characters.
#[derive(Default)]
pub(super) struct Style {
    pub indent: Option<String>,
    pub item_separator: Option<String>,
    pub key_separator: Option<String>,
    pub sort_keys: bool,
    pub ensure_ascii: bool,
}

pub(super) fn dumps(value: &Value) -> String {
    Style::default().dumps(value)
}

/// An argument of a call in the formats that write strings bare.
pub(super) fn bare(value: &Value) -> String {
    value.as_str().map_or_else(|| dumps(value), str::to_owned)
}

/// Python turns to an exponent where Rust does, but gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}

impl Style {
    pub fn dumps(&self, value: &Value) -> String {
        let mut out = String::new();
        self.write(value, 0, &mut out);
        out
    }

    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        let ([open, close], mut items): (_, Vec<_>) = match value {
            Value::Array(items) => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
            Value::Object(map) => (['{', '}'], map.iter().map(|(k, v)| (Some(k), v)).collect()),
            Value::String(text) => return self.write_string(text, out),
            Value::Number(number) if number.is_f64() => {
                return out.extend(number.as_f64().map(float));
            }
            scalar => return out.push_str(&scalar.to_string()),
        };
        if self.sort_keys {
            items.sort_by_key(|&(key, _)| key);
        }
        let usual_comma = if self.indent.is_some() { "," } else { ", " };
        let comma = self.item_separator.as_deref().unwrap_or(usual_comma);
        let colon = self.key_separator.as_deref().unwrap_or(": ");
        out.push(open);
        for (index, (key, item)) in items.iter().enumerate() {
            if index > 0 {
                out.push_str(comma);
            }
            self.new_line(depth + 1, out);
            if let Some(key) = key {
                self.write_string(key, out);
                out.push_str(colon);
            }
            self.write(item, depth + 1, out);
        }
        if !items.is_empty() {
            self.new_line(depth, out);
        }
        out.push(close);
    }

    fn new_line(&self, depth: usize, out: &mut String) {
        if let Some(indent) = &self.indent {
            out.push('\n');
            out.push_str(&indent.repeat(depth));
        }
    }

    fn write_string(&self, text: &str, out: &mut String) {
        for character in Value::from(text).to_string().chars() {
            // A break must reach the tokenizer as it is, to be removed there.
            if !self.ensure_ascii || character.is_ascii() || character == BREAK {
                out.push(character);
                continue;
            }
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(out, "\\u{unit:04x}");
            }
        }
    }
}
