//! The keys that an object does not name, by `patternProperties` and `propertyNames`.

use anyhow::{Context, Result, ensure};
use llguidance::derivre::RegexAst;
use serde_json::Value;

use super::pattern::{are_disjoint, not, search};
use super::strings::length_language;
use super::variant::overlap;
use super::{Schema, Term, Variant};

const MAX_CLASSES: usize = 200;
/// Each length is a state of an automaton, so a key whose length has a bound is held to this one.
const MAX_KEY_LENGTH: usize = 64;

/// Keys that no other class has, and what their values must meet.
pub(super) struct KeyClass<'a> {
    /// `None` stands for all the other keys.
    pub pattern: Option<String>,
    pub terms: Vec<Term<'a>>,
}

/// The numbers of the patterns that are found in some keys, and of those that are not.
#[derive(Clone)]
struct Membership {
    inside: Vec<usize>,
    outside: Vec<usize>,
}

impl<'a> Schema<'a> {
    fn names(&self, object: &Variant<'a>) -> Result<Vec<Variant<'a>>> {
        let terms: Vec<_> = object.stated("propertyNames").map(Term::fit).collect();
        let mut names = self.variants(&terms).context("in propertyNames")?;
        names.retain(|variant| variant.kind == "string");
        Ok(names)
    }

    /// The keys that `propertyNames` lists.
    pub(super) fn listed_keys(&self, object: &Variant<'a>) -> Result<Vec<&'a str>> {
        let names = if object.has("propertyNames") { self.names(object)? } else { Vec::new() };
        Ok(names
            .into_iter()
            .filter_map(|one| one.values)
            .flatten()
            .filter_map(Value::as_str)
            .collect())
    }

    /// The other keys that `propertyNames` allows, or `None` if it allows all.
    fn allowed_keys(&self, object: &Variant<'a>) -> Result<Option<RegexAst>> {
        if !object.has("propertyNames") {
            return Ok(None);
        }
        let mut choices = Vec::new();
        for name in self.names(object)?.iter().filter(|name| name.values.is_none()) {
            let Some(patterns) = self.patterns(name).context("in propertyNames")? else { continue };
            let mut all: Vec<_> = patterns.iter().map(|pattern| search(pattern)).collect();
            let lengths = name.counts();
            let most = if *lengths.end() == usize::MAX { usize::MAX } else { MAX_KEY_LENGTH };
            all.extend(length_language(overlap(lengths, 0..=most)));
            if all.is_empty() {
                return Ok(None);
            }
            choices.push(all_of(all));
        }
        Ok(Some(match choices.len() {
            0 => RegexAst::NoMatch,
            1 => choices.remove(0),
            _ => RegexAst::Or(choices),
        }))
    }

    /// llguidance takes only patterns that exclude each other, so those that overlap are divided.
    pub(super) fn key_classes(
        &self,
        object: &Variant<'a>,
        named: &[&str],
    ) -> Result<Vec<KeyClass<'a>>> {
        let (mut patterns, mut languages) = (Vec::new(), Vec::new());
        let mut others = self.other_properties(object);
        for (pattern, schema) in object.entries("patternProperties") {
            match self.languages(pattern).context("in patternProperties")? {
                _ if patterns.contains(&pattern) => {}
                Some(all) => {
                    patterns.push(pattern);
                    languages.push(all_of(all));
                }
                // Any key might match the pattern.
                None => others.push(Term::fit(schema)),
            }
        }
        let (allowed, mut memberships) = (self.allowed_keys(object)?, self.divide(&languages)?);
        if allowed.is_some() {
            memberships
                .push(Membership { inside: Vec::new(), outside: (0..patterns.len()).collect() });
        }
        let mut classes = Vec::new();
        for Membership { inside, outside } in memberships {
            let mut all: Vec<_> = inside.iter().map(|&at| languages[at].clone()).collect();
            all.extend(outside.iter().map(|&at| not(languages[at].clone())).chain(allowed.clone()));
            // llguidance would hold a named key to the class's rules too, which it need not meet.
            for key in named {
                let mut is_inside = true;
                for &at in &inside {
                    is_inside = is_inside && self.finds(patterns[at], key)? == Some(true);
                }
                all.extend(is_inside.then(|| not(RegexAst::Literal((*key).to_owned()))));
            }
            let pattern = self.plain_regex(all_of(all));
            let Some(pattern) =
                pattern.context("patternProperties and propertyNames cannot be enforced")?
            else {
                continue;
            };
            let of_part = |&part: &&'a Value| {
                let found =
                    inside.iter().filter_map(|&at| part["patternProperties"].get(patterns[at]));
                let found: Vec<_> = found.collect();
                if found.is_empty() {
                    Vec::from_iter(part.get("additionalProperties"))
                } else {
                    found
                }
            };
            let terms = object.parts.iter().flat_map(of_part).map(Term::fit).collect();
            let terms = if inside.is_empty() { others.clone() } else { terms };
            classes.push(KeyClass { pattern: Some(pattern), terms });
        }
        let terms = if allowed.is_some() { vec![Term::NOTHING] } else { others };
        classes.push(KeyClass { pattern: None, terms });
        Ok(classes)
    }

    fn divide(&self, languages: &[RegexAst]) -> Result<Vec<Membership>> {
        let mut classes = Vec::<Membership>::new();
        for (this, language) in languages.iter().enumerate() {
            self.spend(20 * this)?;
            let meets = |&at: &usize| !are_disjoint(vec![language.clone(), languages[at].clone()]);
            let met: Vec<_> = (0..this).filter(meets).collect();
            let mut divided = Vec::new();
            for class in
                classes.iter_mut().filter(|class| class.inside.iter().all(|at| met.contains(at)))
            {
                divided.push(Membership {
                    inside: [&class.inside[..], &[this]].concat(),
                    ..class.clone()
                });
                class.outside.push(this);
            }
            classes.extend(
                divided.into_iter().chain([Membership { inside: vec![this], outside: met }]),
            );
            ensure!(
                classes.len() <= MAX_CLASSES,
                "patternProperties makes more than {MAX_CLASSES} kinds of keys; use fewer patterns"
            );
        }
        Ok(classes)
    }
}

fn all_of(mut languages: Vec<RegexAst>) -> RegexAst {
    if languages.len() == 1 { languages.remove(0) } else { RegexAst::And(languages) }
}
