//! Writes a plain regex for a language that takes "and" and "not" to describe.
//!
//! A schema's pattern is all that llguidance's JSON compiler accepts, so such a language is made a
//! minimal automaton, whose states are then eliminated one by one.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Result, ensure};
use llguidance::derivre::{RegexAst, RegexBuilder};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind};

/// The most states that are eliminated.
const MAX_STATES: usize = 1500;
/// The most work on one language, in transitions.
pub(super) const MAX_WORK: usize = 500_000;
/// What derivre counts for about as much work as one transition.
const COST_OF_A_TRANSITION: u64 = 20;
const MAX_BYTES: usize = 64 << 10;

const TOO_MANY_STATES: &str = "it takes too many states to follow";

struct State {
    accepts: bool,
    /// The next state for each letter of the alphabet.
    next: Vec<usize>,
}

/// An anchored regex for `language`, or `None` if no text is in it, and the work that this took.
pub(super) fn to_regex(language: &RegexAst) -> Result<(Option<String>, usize)> {
    let alphabet = alphabet(language)?;
    let states = explore(language, &alphabet)?;
    let mut work = states.len() * alphabet.len();
    let regex = eliminate(&minimise(&states, &mut work)?, &alphabet)?;
    Ok((regex.map(|regex| format!("^(?:{regex})$")), work))
}

/// Ranges that cover all characters, and within each of which `language` tells none apart.
fn alphabet(language: &RegexAst) -> Result<Vec<ClassUnicodeRange>> {
    let (mut trees, mut pending) = (Vec::new(), vec![language]);
    while let Some(part) = pending.pop() {
        match part {
            RegexAst::Regex(text) | RegexAst::SearchRegex(text) => {
                trees.push(regex_syntax::parse(text)?);
            }
            RegexAst::Literal(text) => trees.push(Hir::literal(text.as_bytes())),
            _ => pending.extend(part.get_args()),
        }
    }
    let mut starts = BTreeSet::from([0, 0xD800, 0xE000, 0x11_0000]);
    let mut cut = |first: u32, last: u32| starts.extend([first, last + 1]);
    let mut pending: Vec<_> = trees.iter().collect();
    while let Some(tree) = pending.pop() {
        match tree.kind() {
            HirKind::Literal(text) => {
                String::from_utf8_lossy(&text.0).chars().for_each(|c| cut(c.into(), c.into()));
            }
            HirKind::Class(Class::Unicode(class)) => {
                class.iter().for_each(|range| cut(range.start().into(), range.end().into()));
            }
            HirKind::Class(Class::Bytes(class)) => {
                class.iter().for_each(|range| cut(range.start().into(), range.end().into()));
            }
            kind => pending.extend(kind.subs()),
        }
    }
    let ranges = starts.iter().zip(starts.iter().skip(1)).filter_map(|(&first, &next)| {
        Some(ClassUnicodeRange::new(char::from_u32(first)?, char::from_u32(next - 1)?))
    });
    Ok(ranges.collect())
}

/// The states that can be reached. The first is the start.
fn explore(language: &RegexAst, alphabet: &[ClassUnicodeRange]) -> Result<Vec<State>> {
    let mut builder = RegexBuilder::new();
    let root = builder.mk(language)?;
    let mut regex = builder.into_regex(root);
    let mut found = vec![regex.initial_state()];
    let (mut numbers, mut states) = (HashMap::from([(found[0].as_u32(), 0)]), Vec::new());
    while let Some(&state) = found.get(states.len()) {
        let work =
            (found.len() * alphabet.len()).max((regex.cost() / COST_OF_A_TRANSITION) as usize);
        ensure!(work <= MAX_WORK && !regex.alpha().has_error(), TOO_MANY_STATES);
        let next = alphabet.iter().map(|letter| {
            let next = regex.transition_bytes(state, letter.start().to_string().as_bytes());
            *numbers.entry(next.as_u32()).or_insert_with(|| {
                found.push(next);
                found.len() - 1
            })
        });
        states.push(State { next: next.collect(), accepts: regex.is_accepting(state) });
    }
    Ok(states)
}

/// Moore's algorithm. The start stays first.
fn minimise(states: &[State], work: &mut usize) -> Result<Vec<State>> {
    let (mut groups, mut count) = (vec![0; states.len()], 1);
    loop {
        let (mut numbers, mut merged) = (HashMap::new(), Vec::new());
        let regroup = |state: &State| {
            let next: Vec<_> = state.next.iter().map(|&to| groups[to]).collect();
            *numbers.entry((state.accepts, next.clone())).or_insert_with(|| {
                merged.push(State { accepts: state.accepts, next });
                merged.len() - 1
            })
        };
        groups = states.iter().map(regroup).collect();
        *work += states.len() * (1 + states[0].next.len() / 32) / 4;
        ensure!(merged.len() <= MAX_STATES && *work <= 2 * MAX_WORK, TOO_MANY_STATES);
        if std::mem::replace(&mut count, merged.len()) == merged.len() {
            return Ok(merged);
        }
    }
}

fn eliminate(states: &[State], alphabet: &[ClassUnicodeRange]) -> Result<Option<String>> {
    let (entry, exit) = (states.len(), states.len() + 1);
    let mut edges = vec![BTreeMap::<usize, String>::new(); exit + 1];
    let mut sources = vec![BTreeSet::new(); exit + 1];
    edges[entry].insert(0, String::new());
    for (from, state) in states.iter().enumerate() {
        let mut letters = BTreeMap::<_, Vec<_>>::new();
        state
            .next
            .iter()
            .zip(alphabet)
            .for_each(|(&to, &letter)| letters.entry(to).or_default().push(letter));
        edges[from].extend(letters.into_iter().map(|(to, letters)| (to, class(letters))));
        edges[from].extend(state.accepts.then(|| (exit, String::new())));
    }
    for (from, targets) in edges.iter().enumerate() {
        for &to in targets.keys().filter(|&&to| to != from) {
            sources[to].insert(from);
        }
    }
    let mut left: BTreeSet<_> = (0..states.len()).collect();
    // The state whose removal copies the least text goes first.
    while let Some(&state) = left.iter().min_by_key(|&&state| {
        let exits = || edges[state].iter().filter(move |(to, _)| **to != state);
        let inward: usize = sources[state].iter().map(|&from| edges[from][&state].len() + 1).sum();
        let outward: usize = exits().map(|(_, text)| text.len() + 1).sum();
        inward * exits().count().saturating_sub(1)
            + outward * sources[state].len().saturating_sub(1)
    }) {
        left.remove(&state);
        let mut exits = std::mem::take(&mut edges[state]);
        let around = exits.remove(&state).map(|text| format!("(?:{text})*")).unwrap_or_default();
        for from in std::mem::take(&mut sources[state]) {
            let inward = edges[from].remove(&state).unwrap_or_default();
            for (&to, outward) in &exits {
                let mut text = format!("{inward}{around}{outward}");
                if let Some(other) = edges[from].get(&to) {
                    text = format!("(?:{other}|{text})");
                }
                ensure!(text.len() <= MAX_BYTES, "it takes too long a regex to follow");
                edges[from].insert(to, text);
                sources[to].extend((from != to).then_some(from));
            }
        }
        for to in exits.keys() {
            sources[*to].remove(&state);
        }
    }
    Ok(edges[entry].remove(&exit))
}

fn class(letters: Vec<ClassUnicodeRange>) -> String {
    let spell = |letter: char| match letter.is_ascii_alphanumeric() {
        true => letter.to_string(),
        false => format!(r"\x{{{:x}}}", u32::from(letter)),
    };
    let class = ClassUnicode::new(letters);
    let ranges = class.iter().map(|range| match range.start() == range.end() {
        true => spell(range.start()),
        false => format!("{}-{}", spell(range.start()), spell(range.end())),
    });
    format!("[{}]", ranges.collect::<String>())
}
