//! Translates llama.cpp's GBNF into llguidance's Lark.
//!
//! A rule that leads to no recursion becomes a terminal, so the lexer matches it as one regex,
//! which is far faster than parsing it character by character.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::grammar;

/// One item of a rule's body.
enum Item<'a> {
    Rule(&'a str),
    /// A regex for one character, then any repetition of it.
    Class(String),
    /// Anything else, as Lark writes it.
    Lark(String),
}

/// Whether the first rule of `source` is written as in GBNF.
pub(super) fn recognises(source: &str) -> bool {
    let mut reader = Reader { rest: source };
    reader.skip_layout();
    reader.definition().is_some()
}

pub(super) fn to_lark(source: &str) -> Result<String> {
    let mut reader = Reader { rest: source };
    let rules = reader.rules().map_err(|error| {
        let line = source[..source.len() - reader.rest.len()].matches('\n').count() + 1;
        anyhow!("line {line} of the GBNF grammar is not valid: {error}")
    })?;
    let mut translator = Translator { rules: &rules, names: HashMap::new(), lark: String::new() };
    let root = translator.rule("root")?;
    Ok(format!("start: {root}\n{}", translator.lark))
}

struct Translator<'a> {
    rules: &'a HashMap<&'a str, Vec<Item<'a>>>,
    /// Lark's name for each rule met so far. Capitals make it a terminal.
    names: HashMap<&'a str, String>,
    lark: String,
}

impl<'a> Translator<'a> {
    fn rule(&mut self, name: &'a str) -> Result<String> {
        if let Some(known) = self.names.get(name) {
            return Ok(known.clone());
        }
        let items = self.rules.get(name);
        let items =
            items.with_context(|| format!("the GBNF grammar has no rule {name}; add it"))?;
        // Whatever refers to this rule before it is finished is recursive, and so is the rule.
        let mut own = format!("rule{}", self.names.len());
        self.names.insert(name, own.clone());
        let (mut body, mut regular) = (Vec::new(), true);
        for item in items {
            body.push(match item {
                Item::Rule(other) => {
                    let other = self.rule(other)?;
                    regular &= other.starts_with("RULE");
                    other
                }
                Item::Class(regex) => format!("/{regex}/"),
                Item::Lark(text) => text.clone(),
            });
        }
        if regular {
            own.make_ascii_uppercase();
            self.names.insert(name, own.clone());
        }
        self.lark += &format!("{own}: {}\n", body.join(" "));
        Ok(own)
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    rest: &'a str,
}

impl<'a> Reader<'a> {
    fn rules(&mut self) -> Result<HashMap<&'a str, Vec<Item<'a>>>> {
        let mut rules = HashMap::new();
        self.skip_layout();
        while let Some(name) = self.definition() {
            rules.insert(name, self.body()?);
        }
        Ok(rules)
    }

    /// Reads up to the next rule's definition.
    fn body(&mut self) -> Result<Vec<Item<'a>>> {
        let (mut items, mut open_groups) = (Vec::new(), 0usize);
        loop {
            self.skip_layout();
            if self.rest.is_empty() || { *self }.definition().is_some() {
                ensure!(open_groups == 0, "a ( before it is not closed");
                return Ok(items);
            }
            let name = self.name();
            if !name.is_empty() {
                items.push(Item::Rule(name));
                continue;
            }
            let item = match self.next()? {
                '"' => Item::Lark(self.string()?),
                '[' => Item::Class(self.class()?),
                '.' => Item::Class("(?s:.)".into()),
                sign @ ('(' | ')' | '|') => {
                    let change = isize::from(sign == '(') - isize::from(sign == ')');
                    open_groups = open_groups.checked_add_signed(change).context("stray )")?;
                    Item::Lark(sign.into())
                }
                sign @ ('*' | '+' | '?' | '{') => {
                    let repeat = if sign == '{' { self.counts()? } else { sign.into() };
                    match items.pop_if(|last| matches!(last, Item::Class(_))) {
                        Some(Item::Class(regex)) => Item::Lark(format!("/{regex}{repeat}/")),
                        _ => Item::Lark(repeat),
                    }
                }
                '<' | '!' => bail!("tokens cannot be named in it; spell out text instead"),
                other => bail!("{other:?} has no meaning there"),
            };
            items.push(item);
        }
    }

    fn skip_layout(&mut self) {
        self.rest = self.rest.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        while self.rest.starts_with('#') {
            self.rest = self.rest.split_once('\n').unwrap_or_default().1.trim_start();
        }
    }

    fn name(&mut self) -> &'a str {
        let in_name = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        let name;
        (name, self.rest) =
            self.rest.split_at(self.rest.find(|c| !in_name(c)).unwrap_or(self.rest.len()));
        name
    }

    /// Reads `name ::=`.
    fn definition(&mut self) -> Option<&'a str> {
        let name = self.name();
        self.rest = self.rest.trim_start();
        (!name.is_empty() && self.eat("::=")).then_some(name)
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn next(&mut self) -> Result<char> {
        let next = self.rest.chars().next().context("a string or [ is not closed")?;
        self.rest = &self.rest[next.len_utf8()..];
        Ok(next)
    }

    /// Reads one character of a string or a class, which may be an escape.
    fn character(&mut self) -> Result<char> {
        if !self.eat("\\") {
            return self.next();
        }
        let digits = match self.next()? {
            'x' => 2,
            'u' => 4,
            'U' => 8,
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            other if other.is_ascii_punctuation() => return Ok(other),
            other => bail!("\\{other} is not an escape"),
        };
        let (hex, rest) = self.rest.split_at_checked(digits).unwrap_or_default();
        let character = u32::from_str_radix(hex, 16).ok().and_then(char::from_u32);
        let character = character.context("an escape is not a character's code")?;
        self.rest = rest;
        Ok(character)
    }

    fn string(&mut self) -> Result<String> {
        let mut text = String::new();
        while !self.eat("\"") {
            text.push(self.character()?);
        }
        Ok(grammar::text(&text))
    }

    fn class(&mut self) -> Result<String> {
        let mut regex = String::from(if self.eat("^") { "[^" } else { "[" });
        while !self.eat("]") {
            regex += &format!("\\x{{{:x}}}", u32::from(self.character()?));
            if !self.rest.starts_with("-]") && self.eat("-") {
                regex += &format!("-\\x{{{:x}}}", u32::from(self.character()?));
            }
        }
        Ok(regex + "]")
    }

    /// Reads the rest of `{m}`, `{m,}`, `{,n}` or `{m,n}`.
    fn counts(&mut self) -> Result<String> {
        let (counts, rest) = self.rest.split_once('}').context("a { is not closed")?;
        let (least, most) = counts.split_once(',').unwrap_or((counts, counts));
        let [least, most] = [least, most].map(str::trim);
        let is_count = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
        ensure!(is_count(least) && is_count(most), "braces must hold one or two counts");
        self.rest = rest;
        Ok(format!("{{{},{most}}}", if least.is_empty() { "0" } else { least }))
    }
}
