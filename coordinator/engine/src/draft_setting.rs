//! The `--draft` setting.

use std::fmt;
use std::str::FromStr;

const MAX_FIXED_DEPTH: usize = 16;

/// How many tokens to guess ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Draft {
    /// Always up to this many.
    Depth(usize),
    /// Each step drafts the number of tokens that is expected to be fastest.
    Auto,
}

impl Draft {
    pub const OFF: Self = Self::Depth(0);
}

impl Default for Draft {
    fn default() -> Self {
        Self::OFF
    }
}

impl FromStr for Draft {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(depth @ 0..=MAX_FIXED_DEPTH) => Ok(Self::Depth(depth)),
            _ if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            _ => Err(format!("use auto, or a depth from 0 to {MAX_FIXED_DEPTH}")),
        }
    }
}

impl fmt::Display for Draft {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Depth(depth) => depth.fmt(out),
            Self::Auto => out.write_str("auto"),
        }
    }
}
