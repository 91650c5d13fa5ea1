//! Turns `if`, dependencies and exclusions into a choice between variants that have none.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::variant::{Bound, Derived, Pending, strings};
use super::{Schema, Term, Variant};

/// The most variants that one outline's conditions may make.
const MAX_CASES: usize = 128;
/// Of the ways to avoid a subschema, no more are kept than make this many variants.
const MAX_WAYS: usize = 24;
/// Whether a value can exist is asked this many levels down, and taken for granted below.
const MAX_OPEN_QUESTIONS: usize = 3;

impl<'a> Schema<'a> {
    /// The variants without pending rules that `outline`, which came of `terms`, stands for.
    pub(super) fn resolve(
        &self,
        outline: Variant<'a>,
        terms: &[Term<'a>],
    ) -> Result<Vec<Variant<'a>>> {
        let (mut done, mut open) = (Vec::new(), vec![outline]);
        while !open.is_empty() {
            let count = done.len() + open.len();
            for mut variant in std::mem::take(&mut open) {
                // What a value must be goes first, since that often settles what it must not be.
                let is_exclusion =
                    |rule: &Pending| matches!(rule, Pending::Avoid(..) | Pending::OtherChoices(..));
                let next = variant.pending.iter().position(|rule| !is_exclusion(rule)).unwrap_or(0);
                if variant.values.is_some() || variant.pending.is_empty() {
                    done.push(variant);
                    continue;
                }
                let rule = variant.pending.remove(next);
                self.spend(1 + (variant.parts.len() + variant.pending.len()) / 4)?;
                let mut cases = self.cases(&variant, rule, terms)?;
                if is_exclusion(&rule) {
                    cases.truncate((MAX_WAYS / count).max(1));
                }
                let is_crowded = cases.len() > 1 && count > MAX_CASES;
                if is_crowded && !self.is_lenient() {
                    let keyword =
                        if let Pending::Dependency(..) = rule { "dependencies" } else { "if" };
                    bail!("{keyword} makes more than {MAX_CASES} cases; use fewer");
                }
                // A tool whose choices cannot be told apart is better called than not.
                let is_hopeless = cases.is_empty()
                    && self.is_lenient()
                    && matches!(rule, Pending::Avoid(_, "oneOf"));
                open.extend(if is_crowded || is_hopeless { vec![variant] } else { cases });
            }
        }
        Ok(done)
    }

    /// The variants within `variant` that keep `rule`.
    fn cases(
        &self,
        variant: &Variant<'a>,
        rule: Pending<'a>,
        terms: &[Term<'a>],
    ) -> Result<Vec<Variant<'a>>> {
        match rule {
            Pending::Condition(part) => {
                let met = self.within(vec![variant.clone()], part.get("if"), terms)?;
                let mut cases = self.within(met, part.get("then"), terms)?;
                let mut unmet = self.avoiding(variant, &part["if"], "if", terms)?;
                unmet.truncate(MAX_WAYS);
                cases.extend(self.within(unmet, part.get("else"), terms)?);
                Ok(cases)
            }
            Pending::Dependency(key, needs) if variant.kind == "object" => {
                let is_required = |key: &str| variant.required_keys().any(|other| other == key);
                let (keys, schema) = match needs {
                    Value::Array(_) | Value::String(_) => (strings(needs).collect(), None),
                    schema => (Vec::new(), Some(schema)),
                };
                if schema.is_none() && keys.iter().all(|key| is_required(key)) {
                    return Ok(vec![variant.clone()]);
                }
                let present = variant.with([key].into_iter().chain(keys).map(Derived::Has));
                let mut cases = self.within(vec![present], schema, terms)?;
                cases.push(variant.with([Derived::Property(key, Term::NOTHING)]));
                self.viable(cases)
            }
            // The items that an array must contain come first.
            Pending::Contains(part) if variant.kind == "array" => {
                let count = part["minContains"].as_u64().unwrap_or(1) as usize;
                ensure!(count <= MAX_CASES, "minContains is above {MAX_CASES}; lower it");
                let taken =
                    variant.derived.iter().filter(|rule| matches!(rule, Derived::Item(..))).count();
                let each = (taken..taken + count)
                    .map(|index| Derived::Item(index, Term::fit(&part["contains"])));
                Ok(vec![variant.with(each.chain([Derived::Count(taken + count..=usize::MAX)]))])
            }
            Pending::OtherChoices(choices, taken) => {
                let mut variant = variant.clone();
                for (index, choice) in choices.iter().enumerate() {
                    if index != taken && !self.is_apart(&variant, choice, 0)? {
                        variant.pending.push(Pending::Avoid(choice, "oneOf"));
                    }
                }
                Ok(vec![variant])
            }
            Pending::Avoid(schema, keyword) => self.avoiding(variant, schema, keyword, terms),
            Pending::Dependency(..) | Pending::Contains(_) => Ok(vec![variant.clone()]),
        }
    }

    /// The parts of `variants` that also fit `schema`.
    pub(super) fn within(
        &self,
        mut variants: Vec<Variant<'a>>,
        schema: Option<&'a Value>,
        terms: &[Term<'a>],
    ) -> Result<Vec<Variant<'a>>> {
        if let Some(schema) = schema {
            variants = self.by_type(self.narrow(variants, schema, &[])?, terms)?;
        }
        self.viable(variants)
    }

    /// Leaves out the variants that plainly have no value.
    pub(super) fn viable(&self, variants: Vec<Variant<'a>>) -> Result<Vec<Variant<'a>>> {
        let mut kept = Vec::new();
        for variant in variants {
            let mut is_void = variant.counts().is_empty();
            match variant.kind {
                _ if variant.values.is_some() => is_void = false,
                "object" => {
                    for key in variant.required_keys() {
                        is_void = is_void || self.is_void(&self.property(&variant, key)?)?;
                    }
                }
                "array" => {
                    for index in 0..variant.leading_items().min(*variant.counts().start()) {
                        is_void = is_void || self.is_void(&variant.item(index))?;
                    }
                }
                "number" | "integer" => {
                    is_void = Bound::leave_nothing(&variant.bounds(), variant.kind)
                }
                "string" if !is_void => is_void = self.patterns(&variant)?.is_none(),
                _ => {}
            }
            kept.extend((!is_void).then_some(variant));
        }
        Ok(kept)
    }

    /// Whether it is plain that no value meets `terms`.
    fn is_void(&self, terms: &[Term<'a>]) -> Result<bool> {
        let (key, depth) = (Term::key(terms), self.open_questions.get());
        // One subschema alone is seldom void, and is found out when it is written.
        if key.len() < 2 && terms.iter().all(|term| term.avoided_for.is_none()) {
            return Ok(terms.iter().any(|term| term.schema == false));
        } else if let Some(&known) = self.voids.borrow().get(&key) {
            return Ok(known);
        } else if depth == MAX_OPEN_QUESTIONS {
            return Ok(self.outlines(terms)?.is_empty());
        }
        self.voids.borrow_mut().insert(key.clone(), false);
        self.open_questions.set(depth + 1);
        let left = self.variants(terms).and_then(|variants| self.viable(variants));
        self.open_questions.set(depth);
        let is_void = left?.is_empty();
        self.voids.borrow_mut().insert(key, is_void);
        Ok(is_void)
    }
}
