//! A schema's patterns as regular languages. Look-aheads are intersections and complements.

use anyhow::{Result, anyhow, bail, ensure};
use fancy_regex::{Assertion, Expr, LookAround};
use llguidance::derivre::{Regex, RegexAst, RegexBuilder};
use llguidance::regex_to_lark;

/// The work that llguidance allows itself to prove that a string's rules can be met together.
const REGEX_FUEL: u64 = 10_000;
/// Each choice that holds a look-ahead or an anchor gets a copy of what follows it.
const MAX_COPIES: usize = 256;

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

/// The texts in which a regex that llguidance can follow is found.
pub(super) fn search(plain: &str) -> RegexAst {
    RegexAst::SearchRegex(regex_to_lark(plain, "dw"))
}

pub(super) fn not(language: RegexAst) -> RegexAst {
    RegexAst::Not(language.into())
}

/// `None` if it is too hard to tell whether any text is in `language`.
pub(super) fn matcher(language: &RegexAst) -> Option<Regex> {
    let mut builder = RegexBuilder::new();
    let root = builder.mk(language).ok()?;
    builder.into_regex_limited(root, REGEX_FUEL).ok()
}

/// Whether it can be shown that no text is in all of `languages`.
pub(super) fn are_disjoint(languages: Vec<RegexAst>) -> bool {
    matcher(&RegexAst::And(languages)).is_some_and(|mut regex| regex.always_empty())
}

/// The languages that a text is all in if `pattern` is found in it. Those that llguidance can
/// follow as they are come as [`RegexAst::SearchRegex`].
pub(super) fn languages(pattern: &str) -> Result<Vec<RegexAst>> {
    if check_pattern(pattern).is_ok() {
        return Ok(vec![search(pattern)]);
    }
    let tree =
        Expr::parse_tree(&from_javascript(pattern)).map_err(|error| anyhow!("{error}"))?.expr;
    let start = Expr::Assertion(Assertion::StartText);
    let (mut languages, mut rest) = (Vec::new(), tree);
    // The look-aheads at the start are kept apart, since together they can make very many states.
    if let Expr::Concat(items) = &mut rest
        && items.first() == Some(&start)
    {
        while let Some(Expr::LookAround(
            inner,
            kind @ (LookAround::LookAhead | LookAround::LookAheadNeg),
        )) = items.get(1)
        {
            let found = found(&Expr::Concat(vec![start.clone(), (**inner).clone()]))?;
            languages.push(if *kind == LookAround::LookAhead { found } else { not(found) });
            items.remove(1);
        }
    }
    languages.push(found(&rest)?);
    Ok(languages)
}

/// Escapes the signs that JavaScript takes literally where Rust's syntax gives them a meaning.
fn from_javascript(pattern: &str) -> String {
    let (mut out, mut rest, mut in_class) = (String::new(), pattern, false);
    while let Some(sign) = rest.chars().next() {
        rest = &rest[sign.len_utf8()..];
        let is_shorthand =
            |text: &str| matches!(text, r"\d" | r"\w" | r"\s" | r"\D" | r"\W" | r"\S");
        let is_literal = match sign {
            '\\' => {
                let escaped = rest.chars().next();
                rest = &rest[escaped.map_or(0, char::len_utf8)..];
                let is_idle = escaped.is_some_and(|c| !c.is_ascii() || "_<>".contains(c));
                out.extend((!is_idle).then_some('\\').into_iter().chain(escaped));
                continue;
            }
            '[' if in_class => true,
            '[' | ']' => {
                in_class = sign == '[';
                false
            }
            '&' | '~' => in_class,
            '-' if in_class => {
                out.get(out.len().saturating_sub(2)..).is_some_and(is_shorthand)
                    || rest.get(..2).is_some_and(is_shorthand)
            }
            _ => false,
        };
        out.extend(is_literal.then_some('\\').into_iter().chain([sign]));
    }
    out
}

/// The texts in which `expression` is found.
fn found(expression: &Expr) -> Result<RegexAst> {
    let plain = text_of(expression, true).filter(|text| check_pattern(text).is_ok());
    if let Some(plain) = plain {
        return Ok(search(&plain));
    }
    let at = |place| Translator { copies: 1 }.then(expression, any(0), place);
    Ok(RegexAst::Or(vec![at(Place::Start)?, RegexAst::Concat(vec![any(1), at(Place::Later)?])]))
}

/// Any text of at least this length.
fn any(least: usize) -> RegexAst {
    RegexAst::Regex(format!("(?s:.{{{least},}})"))
}

/// The regex of an `expression` that has no look-around, and anchors only if they are allowed.
fn text_of(expression: &Expr, allows_anchors: bool) -> Option<String> {
    let mut pending = vec![expression];
    while let Some(part) = pending.pop() {
        match part {
            Expr::Empty | Expr::Any { .. } | Expr::Literal { .. } | Expr::Delegate { .. } => {}
            Expr::Assertion(Assertion::StartText | Assertion::EndText) if allows_anchors => {}
            Expr::Concat(parts) | Expr::Alt(parts) => pending.extend(parts),
            Expr::Group(child) | Expr::Repeat { child, .. } => pending.push(child),
            _ => return None,
        }
    }
    let mut text = String::new();
    expression.to_str(&mut text, 0);
    Some(text)
}

/// Where in the text an expression begins to match.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Start,
    Later,
    Unknown,
}

struct Translator {
    copies: usize,
}

impl Translator {
    /// The texts that begin with a match of `expression` and go on with `rest`.
    fn then(&mut self, expression: &Expr, rest: RegexAst, place: Place) -> Result<RegexAst> {
        if let Some(text) = text_of(expression, false) {
            check_pattern(&text).map_err(|_| anyhow!("`{text:.40}` is not understood"))?;
            return Ok(RegexAst::Concat(vec![RegexAst::Regex(regex_to_lark(&text, "dw")), rest]));
        }
        Ok(match expression {
            Expr::Assertion(Assertion::StartText) if place == Place::Start => rest,
            Expr::Assertion(Assertion::StartText) if place == Place::Later => RegexAst::NoMatch,
            Expr::Assertion(Assertion::EndText) => RegexAst::And(vec![RegexAst::EmptyString, rest]),
            Expr::LookAround(inner, LookAround::LookAhead) => {
                RegexAst::And(vec![self.then(inner, any(0), place)?, rest])
            }
            Expr::LookAround(inner, LookAround::LookAheadNeg) => {
                RegexAst::And(vec![not(self.then(inner, any(0), place)?), rest])
            }
            Expr::Group(inner) => self.then(inner, rest, place)?,
            Expr::Concat(items) => {
                ensure!(items.len() <= 1000, "it is too long for one with look-aheads");
                let takes_none =
                    |item: &&Expr| matches!(item, Expr::Assertion(_) | Expr::LookAround(..));
                let unmoved = items.iter().take_while(takes_none).count();
                items.iter().enumerate().try_rfold(rest, |rest, (index, item)| {
                    let is_known = index <= unmoved || place == Place::Later;
                    self.then(item, rest, if is_known { place } else { Place::Unknown })
                })?
            }
            Expr::Alt(choices) => {
                self.copies = self.copies.saturating_mul(choices.len());
                ensure!(self.copies <= MAX_COPIES, "too many of its choices hold look-aheads");
                let each = choices.iter().map(|choice| self.then(choice, rest.clone(), place));
                RegexAst::Or(each.collect::<Result<_>>()?)
            }
            Expr::Repeat { child, lo: 0, hi: 1, .. } => {
                self.then(&Expr::Alt(vec![Expr::Empty, (**child).clone()]), rest, place)?
            }
            Expr::Repeat { child, lo, hi, .. } => self.guarded_run(child, *lo, *hi, rest)?,
            Expr::LookAround(..) => bail!("a look-behind is not supported"),
            Expr::Assertion(_) => bail!(r"`\b`, and `^` after other text, are not supported"),
            _ => bail!("a back-reference is not supported"),
        })
    }

    /// The idiom `((?!word).)*$`, which says that the rest of the text does not hold a word.
    fn guarded_run(
        &mut self,
        step: &Expr,
        lo: usize,
        hi: usize,
        rest: RegexAst,
    ) -> Result<RegexAst> {
        const UNSUPPORTED: &str = "a repeated look-ahead or anchor is not supported";
        let step = if let Expr::Group(inner) = step { inner } else { step };
        let ends_text =
            matches!(&rest, RegexAst::And(all) if matches!(all[..], [RegexAst::EmptyString, _]));
        let (Expr::Concat(items), true) = (step, ends_text) else { bail!(UNSUPPORTED) };
        let [guards @ .., letter @ (Expr::Any { .. } | Expr::Delegate { size: 1, .. })] =
            &items[..]
        else {
            bail!(UNSUPPORTED)
        };
        let run = Expr::Repeat { child: letter.clone().into(), lo, hi, greedy: true };
        let mut all = vec![self.then(&run, rest, Place::Unknown)?];
        for guard in guards {
            let Expr::LookAround(word, LookAround::LookAheadNeg) = guard else {
                bail!(UNSUPPORTED)
            };
            let here = RegexAst::And(vec![self.then(word, any(0), Place::Unknown)?, any(1)]);
            all.push(not(RegexAst::Concat(vec![any(0), here])));
        }
        Ok(RegexAst::And(all))
    }
}
