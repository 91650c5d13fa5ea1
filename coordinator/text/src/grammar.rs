//! Builds a grammar in llguidance's Lark. Its expressions are plain strings.

use std::ops::RangeInclusive;
use std::sync::Arc;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::regex_to_lark;
use serde_json::{Value, json};

use crate::conversation::Tool;
use crate::schema::{Allowance, DISTINCT, Purpose, Schema};
use crate::vocabulary::{Piece, Vocabulary};

pub(crate) const ANY_TEXT: &str = r"/(.|\n)*/";

/// One of the things that [`Grammar::in_order`] lines up.
pub(crate) struct Member {
    /// `None` if it cannot be written.
    pub text: Option<String>,
    pub required: bool,
}

/// A grammar, and where in its replies the values stand that need more than a grammar.
pub(crate) struct Source {
    pub grammar: TopLevelGrammar,
    pub landmarks: Landmarks,
}

/// A *heading* is text that tells what follows it, such as the call of a certain tool.
#[derive(Default)]
pub(crate) struct Landmarks {
    /// Each text with the number of its heading, which several may share.
    pub headings: Vec<(String, usize)>,
    /// The heading that holds before the reply has any.
    pub first_heading: Option<usize>,
    pub values: Vec<DistinctValue>,
    /// The marker around strings, where those are not JSON's.
    pub quote: Option<u32>,
}

/// A value in which some members must differ.
pub(crate) struct DistinctValue {
    pub heading: usize,
    /// The text right before it. Without one, it is the first JSON after its heading.
    pub lead: String,
    pub schema: Arc<Value>,
}

/// Collects named rules while expressions that use them are put together.
pub(crate) struct Grammar<'a> {
    vocabulary: &'a Vocabulary,
    rules: Vec<String>,
    /// A client's own grammar, which keeps its own names and whitespace rules.
    embedded: Option<GrammarWithLexer>,
    allowance: Allowance,
    landmarks: Landmarks,
    /// The heading under which the expressions that are being written will stand.
    heading: usize,
}

impl<'a> Grammar<'a> {
    pub fn new(vocabulary: &'a Vocabulary) -> Self {
        Self {
            vocabulary,
            rules: Vec::new(),
            embedded: None,
            allowance: Allowance::default(),
            landmarks: Landmarks::default(),
            heading: 0,
        }
    }

    pub fn finish(self, start: &str) -> Source {
        let lark = format!("start: {start}\n{}", self.rules.join("\n"));
        let mut whole = TopLevelGrammar::from_lark(lark);
        whole.grammars.extend(self.embedded);
        Source { grammar: whole, landmarks: self.landmarks }
    }

    /// What is written from here on follows one of `texts`, or the reply's start if it `is_first`.
    pub fn head(&mut self, texts: &[&str], is_first: bool) {
        self.heading += 1;
        self.landmarks.headings.extend(texts.iter().map(|&text| (text.to_owned(), self.heading)));
        if is_first {
            self.landmarks.first_heading = Some(self.heading);
        }
    }

    /// Notes that a value which follows `lead` has the simplified `schema`.
    pub fn watch(&mut self, lead: &str, schema: &Value) {
        if schema.to_string().contains(DISTINCT) {
            let (heading, lead) = (self.heading, lead.to_owned());
            self.landmarks.values.push(DistinctValue {
                heading,
                lead,
                schema: schema.clone().into(),
            });
        }
    }

    /// Notes that strings stand between two of `marker`.
    pub fn quote_with(&mut self, marker: &str) {
        self.landmarks.quote = self.vocabulary.marker(marker);
    }

    /// Opens the schema of a tool's arguments.
    pub fn parameters<'s>(&self, tool: &'s Tool) -> Schema<'s> {
        let purpose = if tool.is_strict() { Purpose::StrictTool } else { Purpose::Tool };
        self.schema(tool.parameters(), purpose)
    }

    /// Opens a schema. All those of one grammar share one limit on their size.
    pub fn schema<'s>(&self, root: &'s Value, purpose: Purpose) -> Schema<'s> {
        Schema::new(root, purpose, self.allowance.clone())
    }

    fn define(&mut self, stem: &str, attributes: &str, body: &str) -> String {
        let name = format!("{stem}{}", self.rules.len());
        self.rules.push(format!("{name}{attributes}: {body}"));
        name
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.define("rule", "", body)
    }

    /// Names a rule whose body is given later, to [`Self::complete`].
    pub fn declare(&mut self) -> String {
        self.define("rule", "", &format!("rule{}_body", self.rules.len()))
    }

    pub fn complete(&mut self, name: &str, body: &str) {
        self.rules.push(format!("{name}_body: {body}"));
    }

    /// Any of `choices`, if there is one.
    pub fn choice(&mut self, choices: Vec<String>) -> Option<String> {
        (!choices.is_empty()).then(|| self.rule(&choices.join(" | ")))
    }

    /// As many of `members` as `counts` allows, in their order. `None` if that cannot be met.
    pub fn in_order(
        &mut self,
        members: &[Member],
        counts: RangeInclusive<usize>,
        separator: &str,
    ) -> Option<String> {
        // `rest[n]` is what may follow once `n` members are written. Counting stops where it no
        // longer matters, which for most tools is at zero or one.
        let (least, most) = counts.into_inner();
        let bounded = most < members.len();
        let top = least.max(usize::from(!separator.is_empty())).min(members.len());
        let top = if bounded { most } else { top };
        let mut rest: Vec<_> = (0..=top).map(|n| (n >= least).then(|| text(""))).collect();
        for member in members.iter().rev() {
            let from_here = |n: usize| {
                let after = if n == top && bounded { &None } else { &rest[top.min(n + 1)] };
                let lead = text(if n > 0 { separator } else { "" });
                let written = member.text.as_ref().zip(after.as_ref());
                let written = written.map(|(member, after)| format!("{lead} {member} {after}"));
                let skipped = rest[n].clone().filter(|_| !member.required);
                self.choice(written.into_iter().chain(skipped).collect())
            };
            rest = (0..=top).map(from_here).collect();
        }
        rest.swap_remove(0)
    }

    /// A rule that the lexer matches as one regex. It cannot hold markers.
    pub fn terminal(&mut self, body: &str) -> String {
        self.define("TEXT", "", body)
    }

    pub fn embed(&mut self, lark: String) -> String {
        let name = Some("client".into());
        self.embedded =
            Some(GrammarWithLexer { name, json_schema: None, lark_grammar: Some(lark) });
        "@client".into()
    }

    /// Exactly this text, with markers as their tokens.
    pub fn literal(&self, text: &str) -> String {
        symbols(&self.vocabulary.pieces(text))
    }

    /// As [`Self::literal`], to follow free text. The lexer is greedy, so that text takes whatever
    /// precedes the first marker.
    pub fn literal_after_text(&self, text: &str) -> String {
        match &self.vocabulary.pieces(text)[..] {
            [Piece::Text(_), rest @ ..] if !rest.is_empty() => symbols(rest),
            pieces => symbols(pieces),
        }
    }

    /// Any text that spells none of `tags`. A tag that has a marker in it cannot be spelled anyway.
    pub fn text_without<'t>(&mut self, tags: impl Iterator<Item = &'t str>) -> String {
        let plain = tags.filter(|tag| matches!(self.vocabulary.pieces(tag)[..], [Piece::Text(_)]));
        let terms: Vec<_> = plain.map(without).chain([ANY_TEXT.to_owned()]).collect();
        self.terminal(&terms.join(" & "))
    }

    pub fn between(&self, before: &str, expression: &str, after: &str) -> String {
        format!("{} {expression} {}", self.literal(before), self.literal(after))
    }

    /// Any text, then `end`.
    pub fn until(&mut self, end: &str) -> String {
        match &self.vocabulary.pieces(end)[..] {
            [Piece::Text(end)] => {
                // Text that spelled the tag without the line ends around it would end there too.
                let (tag, layout) = (end.trim(), &end[end.trim_end().len()..]);
                let body = self.define("rule", "[lazy]", &format!("{ANY_TEXT} {}", text(tag)));
                format!("{body} {}", text(layout))
            }
            _ => self.matching_until(ANY_TEXT, end),
        }
    }

    /// Text that matches the terminal expression `value`, then `end`.
    pub fn matching_until(&mut self, value: &str, end: &str) -> String {
        // The lexer is greedy, so text that begins `end` must be in one lexeme with the value.
        match &self.vocabulary.pieces(end)[..] {
            [Piece::Text(end)] => {
                self.terminal(&format!("(({value}) & {}) {}", without(end.trim()), text(end)))
            }
            [Piece::Text(start), rest @ ..] => {
                format!(
                    "{} {}",
                    self.terminal(&format!("({value}) {}", text(start))),
                    symbols(rest)
                )
            }
            pieces => format!("{} {}", self.terminal(value), symbols(pieces)),
        }
    }

    /// JSON that fits `schema`, which [`Schema::simplify`] wrote.
    pub fn json(&mut self, mut schema: Value, purpose: Purpose) -> String {
        schema["x-guidance"] = match purpose {
            // This is enough to indent with. A model allowed any amount may write spaces forever.
            Purpose::Response => json!({ "whitespace_pattern": r"\n?[ \t]{1,32}|\n" }),
            Purpose::Tool | Purpose::StrictTool => json!({
                "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?",
            }),
        };
        self.rule(&format!("%json {schema}"))
    }
}

/// Exactly this text, as plain characters whatever it spells.
pub(crate) fn text(text: &str) -> String {
    json!(text).to_string().replace('\x7f', "\\u007f")
}

pub(crate) fn one_of<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    texts.map(text).collect::<Vec<_>>().join(" | ")
}

/// Text that `pattern` matches from end to end. As in JSON Schema, `\d` and `\w` are ASCII.
pub(crate) fn regex(pattern: &str) -> String {
    format!("/(?:{})/", regex_to_lark(pattern, "dw"))
}

/// The suffix that repeats an expression. A bound that JSON Schema gives only to say that there is
/// none is left out.
pub(crate) fn times(counts: RangeInclusive<usize>) -> String {
    let (least, most) = counts.into_inner();
    let most = if most < 100_000_000 { most.to_string() } else { String::new() };
    format!("{{{least},{most}}}")
}

/// A terminal expression for text of an allowed length in which each of a schema's `patterns` is
/// found, or `None` if any text will do.
pub(crate) fn matching<'a>(
    patterns: impl IntoIterator<Item = &'a str>,
    lengths: RangeInclusive<usize>,
) -> Option<String> {
    let found_anywhere = |pattern: &str| {
        // A schema's pattern may match anywhere in the text, unless it is anchored.
        let signs = pattern.replace(r"\\", "").replace(r"\^", "").replace(r"\$", "");
        let signs = signs.replace("[^", "");
        let padding = |anchors: [&str; 2]| {
            if anchors.iter().any(|anchor| signs.contains(anchor)) { "" } else { ANY_TEXT }
        };
        let (before, after) = (padding(["^", r"\A"]), padding(["$", r"\z"]));
        format!("({before} {} {after})", regex(pattern))
    };
    let mut rules: Vec<_> = patterns.into_iter().map(found_anywhere).collect();
    let times = Some(times(lengths)).filter(|times| times != "{0,}");
    rules.extend(times.map(|times| regex(&format!("(?s:.{times})"))));
    (!rules.is_empty()).then(|| format!("({})", rules.join(" & ")))
}

/// Text that does not hold `tag`, whose first character is not repeated in it.
///
/// Lark's `~` says the same, but llguidance then searches every length that a value may have to
/// find that a text with the tag is a dead end.
fn without(tag: &str) -> String {
    let mut codes = tag.chars().map(|character| format!(r"\x{{{:x}}}", u32::from(character)));
    let first = codes.next().unwrap_or_default();
    let not_the_rest = codes.rev().fold(None, |later: Option<String>, code| {
        let goes_on = later.map(|later| format!("|{code}{later}")).unwrap_or_default();
        Some(format!("([^{first}{code}][^{first}]*{goes_on})?"))
    });
    format!("/[^{first}]*({first}{})*/", not_the_rest.unwrap_or_default())
}

fn symbols(pieces: &[Piece]) -> String {
    let symbols = pieces.iter().map(|piece| match piece {
        Piece::Text(plain) => text(plain),
        Piece::Marker { id, .. } => format!("<[{id}]>"),
    });
    symbols.collect::<Vec<_>>().join(" ")
}
