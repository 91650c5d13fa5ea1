//! The patterns and formats of strings.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail};
use llguidance::derivre::{Regex, RegexAst, RegexBuilder};
use serde_json::Value;

use super::automaton;
use super::pattern::{self, are_disjoint, check_pattern, matcher, not, search};
use super::variant::Derived;
use super::{Schema, Variant};

/// Compiling a regex counts as this many steps, beside one for each byte of it.
const REGEX_STEPS: usize = 100;

/// What has been worked out about patterns, which a schema often repeats.
#[derive(Default)]
pub(super) struct Known {
    /// `None` for a pattern that is ignored.
    languages: RefCell<HashMap<String, Option<Vec<RegexAst>>>>,
    matchers: RefCell<HashMap<String, Regex>>,
    /// What [`Schema::patterns`] gave, by a description of the string's rules.
    plain: RefCell<HashMap<String, Option<Vec<String>>>>,
}

/// The regexes of a subschema's `pattern` and `format`. An unknown format is only a remark.
pub(super) fn stated_patterns(part: &Value) -> impl Iterator<Item = String> {
    let pattern = part["pattern"].as_str().map(str::to_owned);
    pattern.into_iter().chain(part["format"].as_str().and_then(format_pattern))
}

/// The texts of these lengths, if that is not all of them.
pub(super) fn length_language(lengths: RangeInclusive<usize>) -> Option<RegexAst> {
    let (least, most) = lengths.into_inner();
    let most = i32::try_from(most).map_or_else(|_| String::new(), |most| most.to_string());
    (least > 0 || !most.is_empty()).then(|| RegexAst::Regex(format!("(?s:.{{{least},{most}}})")))
}

impl<'a> Schema<'a> {
    /// The languages that a text is all in if `pattern` is found in it, unless it is ignored.
    pub(super) fn languages(&self, pattern: &str) -> Result<Option<Vec<RegexAst>>> {
        self.glance(1 + pattern.len() / 16)?;
        if let Some(known) = self.patterns.languages.borrow().get(pattern) {
            return Ok(known.clone());
        }
        self.spend(REGEX_STEPS + pattern.len())?;
        let languages = match pattern::languages(pattern) {
            Err(error) if !self.is_lenient() => {
                bail!("the pattern `{pattern:.100}` cannot be enforced: {error}; rewrite it")
            }
            languages => languages.ok(),
        };
        self.patterns.languages.borrow_mut().insert(pattern.to_owned(), languages.clone());
        Ok(languages)
    }

    /// Whether `pattern` is found in `text`, unless it is one that is ignored.
    pub(super) fn finds(&self, pattern: &str, text: &str) -> Result<Option<bool>> {
        self.glance(4)?;
        let mut matchers = self.patterns.matchers.borrow_mut();
        if !matchers.contains_key(pattern) {
            let Some(languages) = self.languages(pattern)? else { return Ok(None) };
            let mut builder = RegexBuilder::new();
            let root = builder.mk(&RegexAst::And(languages))?;
            matchers.insert(pattern.to_owned(), builder.into_regex(root));
        }
        Ok(matchers.get_mut(pattern).map(|regex| regex.is_match(text)))
    }

    /// The [`stated_patterns`] that are not ignored.
    pub(super) fn exact_patterns(&self, part: &Value) -> Result<Vec<String>> {
        let mut patterns = Vec::new();
        for pattern in stated_patterns(part) {
            patterns.extend(self.languages(&pattern)?.map(|_| pattern));
        }
        Ok(patterns)
    }

    /// Whether the patterns of `string` rule out one of those of `schema`.
    pub(super) fn is_text_apart(&self, string: &Variant<'a>, schema: &Value) -> Result<bool> {
        let mut all = Vec::new();
        if stated_patterns(schema).next().is_some() {
            for pattern in
                string.parts.iter().chain([&schema]).flat_map(|part| stated_patterns(part))
            {
                all.extend(self.languages(&pattern)?.unwrap_or_default());
            }
            self.spend(REGEX_STEPS)?;
        }
        Ok(all.len() > 1 && are_disjoint(all))
    }

    /// A regex for `language` that llguidance can follow, or `None` if no text is in it.
    pub(super) fn plain_regex(&self, language: RegexAst) -> Result<Option<String>> {
        if let RegexAst::SearchRegex(plain) = language {
            return Ok(Some(plain));
        }
        self.spend(REGEX_STEPS)?;
        let outcome = automaton::to_regex(&language);
        self.glance(outcome.as_ref().map_or(automaton::MAX_WORK, |&(_, work)| work))?;
        let (regex, _) = outcome?;
        let is_usable = regex.as_deref().is_none_or(|regex| check_pattern(regex).is_ok());
        is_usable.then_some(regex).context("it takes too deep a regex to follow")
    }

    /// The plain regexes that must each be found in a `string`, or `None` if no text will do.
    pub fn patterns(&self, string: &Variant<'a>) -> Result<Option<Vec<String>>> {
        let stated: Vec<_> = string.parts.iter().flat_map(|part| stated_patterns(part)).collect();
        let mut unwanted = Vec::new();
        for rule in &string.derived {
            match rule {
                Derived::Unlike(pattern) => {
                    unwanted.extend(self.languages(pattern)?.map(RegexAst::And))
                }
                Derived::Unlisted(values) => {
                    self.spend(values.len())?;
                    let texts = values.iter().filter_map(Value::as_str);
                    unwanted.extend(texts.map(|text| RegexAst::Literal(text.to_owned())));
                }
                _ => {}
            }
        }
        if stated.is_empty() && unwanted.is_empty() {
            return Ok((!string.counts().is_empty()).then(Vec::new));
        }
        let description = format!("{stated:?} {unwanted:?} {:?}", string.counts());
        self.glance(description.len() / 16)?;
        if let Some(known) = self.patterns.plain.borrow().get(&description) {
            return Ok(known.clone());
        }
        let mut rules = Vec::new();
        for pattern in &stated {
            let name = format!("the pattern `{pattern:.100}`");
            rules.extend(
                self.languages(pattern)?.into_iter().flatten().map(|one| (name.clone(), one)),
            );
        }
        if !unwanted.is_empty() {
            rules.push(("what not, oneOf or if rules out".into(), not(RegexAst::Or(unwanted))));
        }
        let patterns = self.plain_patterns(rules, string.counts())?;
        self.patterns.plain.borrow_mut().insert(description, patterns.clone());
        Ok(patterns)
    }

    /// `rules` are languages, each with its name for an error.
    fn plain_patterns(
        &self,
        rules: Vec<(String, RegexAst)>,
        lengths: RangeInclusive<usize>,
    ) -> Result<Option<Vec<String>>> {
        let mut patterns = Vec::new();
        for (name, language) in rules {
            match self.plain_regex(language) {
                Ok(Some(plain)) => patterns.push(plain),
                Ok(None) => return Ok(None),
                Err(_) if self.is_lenient() => {}
                Err(error) => bail!("{name} cannot be enforced: {error}; simplify it"),
            }
        }
        while !patterns.is_empty() && !lengths.is_empty() {
            self.spend(REGEX_STEPS)?;
            let all =
                patterns.iter().map(|plain| search(plain)).chain(length_language(lengths.clone()));
            match matcher(&RegexAst::And(all.collect())).map(|mut regex| regex.always_empty()) {
                Some(is_empty) => return Ok((!is_empty).then_some(patterns)),
                // The last rules give way if a tool has more of them than can be shown to agree.
                None if self.is_lenient() => drop(patterns.pop()),
                None => bail!("pattern, format and length cannot be shown to agree; leave one out"),
            }
        }
        Ok((!lengths.is_empty()).then_some(patterns))
    }
}

/// The regex of a `format`. llguidance has its own, but only for strings in quotes.
fn format_pattern(format: &str) -> Option<String> {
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
        "hostname" | "idn-hostname" => format!(r"{label}(\.{label})*"),
        "email" | "idn-email" => format!(r"[\w%'+-]+(\.[\w%'+-]+)*@{label}(\.{label})+"),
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
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            let version = &format[4..];
            format!("{hex}{{8}}-{hex}{{4}}-{version}{hex}{{3}}-[89abAB]{hex}{{3}}-{hex}{{12}}")
        }
        "json-pointer" => "(/([^~/]|~[01])*)*".into(),
        "uri" | "iri" | "uri-reference" | "iri-reference" => {
            let (step, tail) = (format!("({in_uri}|[:@])"), format!("({in_uri}|[:@/?])*"));
            let host = format!(r"//(({in_uri}|:)*@)?({in_uri}*|\[[0-9a-fA-F:.]+\])(:\d*)?");
            let path = format!("({host}(/{step}*)*|/?({step}+(/{step}*)*)?)");
            let mut start = format!("[a-zA-Z][a-zA-Z0-9+.-]*:{path}");
            if format.ends_with("reference") {
                start += &format!(
                    "|{host}(/{step}*)*|/({step}+(/{step}*)*)?|(({in_uri}|@)+(/{step}*)*)?"
                );
            }
            format!(r"({start})(\?{tail})?(#{tail})?")
        }
        _ => return None,
    };
    Some(format!("^({whole})$"))
}
