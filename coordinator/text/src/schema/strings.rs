//! The patterns and formats of strings.

use anyhow::{Result, anyhow, bail, ensure};
use llguidance::derivre::{RegexAst, RegexBuilder};
use llguidance::regex_to_lark;
use serde_json::Value;

use super::{Purpose, Schema, Variant};

/// Compiling a regex counts as this many steps, beside one for each byte of it.
const REGEX_STEPS: usize = 100;
/// The work that llguidance allows itself to prove that a string's rules can be met together.
const REGEX_FUEL: u64 = 10_000;

/// Refuses a regex that llguidance cannot follow.
pub(crate) fn check_pattern(pattern: &str) -> Result<()> {
    let unpaired = pattern.bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1;
    ensure!(!unpaired, "the regex ends with a lone backslash; double it");
    RegexBuilder::new().mk_regex(&regex_to_lark(pattern, "dw")).map(drop).map_err(|error| {
        let text = error.to_string();
        let cause = text.lines().last().unwrap_or_default().trim_start_matches("error: ");
        anyhow!("the regex `{pattern:.100}` cannot be used: {cause}; rewrite it")
    })
}

fn search(pattern: &str) -> RegexAst {
    RegexAst::SearchRegex(regex_to_lark(pattern, "dw"))
}

impl<'a> Schema<'a> {
    /// Whether `pattern` matches somewhere in `text`, unless it is one that is ignored.
    pub(super) fn finds(&self, pattern: &str, text: &str) -> Result<Option<bool>> {
        self.spend(REGEX_STEPS + pattern.len())?;
        let mut builder = RegexBuilder::new();
        let regex = builder.mk(&search(pattern));
        let regex = regex.and_then(|regex| builder.into_regex_limited(regex, REGEX_FUEL));
        Ok(regex.ok().map(|mut regex| regex.is_match(text)))
    }

    /// Whether `pattern` can be enforced. For a response it is an error if not.
    pub(super) fn usable(&self, pattern: &str) -> Result<bool> {
        self.spend(REGEX_STEPS + pattern.len())?;
        match check_pattern(pattern) {
            Err(error) if self.purpose == Purpose::Response => Err(error),
            checked => Ok(checked.is_ok()),
        }
    }

    /// The regexes that must each match somewhere in a `string`.
    pub fn patterns(&self, string: &Variant<'a>) -> Result<Vec<String>> {
        let mut patterns = Vec::new();
        for pattern in string.stated("pattern").filter_map(Value::as_str) {
            if self.usable(pattern)? {
                patterns.push(pattern.to_owned());
            }
        }
        for format in string.stated("format").filter_map(Value::as_str) {
            self.spend(REGEX_STEPS)?;
            match format_pattern(format) {
                Some(pattern) => patterns.push(pattern),
                None if self.purpose == Purpose::Tool => {}
                None => bail!("the format {format:.100} is not supported; use a pattern"),
            }
        }
        // The last rules give way if a tool has more of them than can be shown to agree.
        while self.purpose == Purpose::Tool && !patterns.is_empty() && !agree(&patterns, string) {
            patterns.pop();
        }
        Ok(patterns)
    }
}

fn agree(patterns: &[String], string: &Variant) -> bool {
    let mut all: Vec<_> = patterns.iter().map(|pattern| search(pattern)).collect();
    all.extend(string.length_pattern().map(RegexAst::Regex));
    let mut builder = RegexBuilder::new();
    let regex = builder.mk(&RegexAst::And(all));
    regex.and_then(|regex| builder.into_regex_limited(regex, REGEX_FUEL)).is_ok()
}

impl Variant<'_> {
    /// A regex for the whole of a string that has an allowed length, if not every length is.
    pub fn length_pattern(&self) -> Option<String> {
        let (least, most) = self.count_range("Length").into_inner();
        let most = i32::try_from(most).map_or_else(|_| String::new(), |most| most.to_string());
        (least > 0 || !most.is_empty()).then(|| format!("(?s:.{{{least},{most}}})"))
    }
}

/// The regex of a `format`. llguidance has its own, but only for strings in quotes.
pub(super) fn format_pattern(format: &str) -> Option<String> {
    let year = r"(\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)";
    let leap_year = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)";
    let day = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
    let date = format!("({year}-{day}|{leap_year}-02-29)");
    let minute = r"([01]\d|2[0-3]):[0-5]\d";
    let time = format!(r"{minute}:[0-5]\d(\.\d+)?(Z|[+-]{minute})");
    let label = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
    let (byte, hex) = (r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[0-9a-fA-F]");
    let in_uri = format!(r"([\w.~!$&'()*+,;=-]|%{hex}{hex})");
    let whole = match format {
        "date" => date,
        "time" => time,
        "date-time" => format!("{date}T{time}"),
        "duration" => {
            let clock = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)";
            format!(r"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({clock})?|{clock}|\d+W)")
        }
        "hostname" => format!(r"{label}(\.{label})*"),
        "email" => format!(r"[\w%'+-]+(\.[\w%'+-]+)*@{label}(\.{label})+"),
        "ipv4" => format!(r"{byte}(\.{byte}){{3}}"),
        "ipv6" => {
            let groups = |most: usize| match most {
                0 => String::new(),
                _ => format!("({hex}{{1,4}}(:{hex}{{1,4}}){{0,{}}})?", most - 1),
            };
            let shortened = (0..8).map(|left| format!("|{}::{}", groups(left), groups(7 - left)));
            format!("{hex}{{1,4}}(:{hex}{{1,4}}){{7}}{}", shortened.collect::<String>())
        }
        "uuid" => format!("{hex}{{8}}(-{hex}{{4}}){{3}}-{hex}{{12}}"),
        "uri" => {
            let (step, tail) = (format!("({in_uri}|[:@])"), format!("({in_uri}|[:@/?])*"));
            let host = format!(r"//(({in_uri}|:)*@)?({in_uri}*|\[[0-9a-fA-F:.]+\])(:\d*)?");
            let path = format!("({host}(/{step}*)*|/?({step}+(/{step}*)*)?)");
            format!(r"[a-zA-Z][a-zA-Z0-9+.-]*:{path}(\?{tail})?(#{tail})?")
        }
        _ => return None,
    };
    Some(format!("^({whole})$"))
}
