//! Reads a client's JSON Schema, within limits on its depth and size.
//!
//! References, `allOf`, unions and conditions are multiplied out into *variants*. A variant is one
//! JSON type with the rules that all apply to it. Every value that fits some variant fits the
//! schema. The reverse holds too, except where a schema says what a value must not be.

mod automaton;
mod conditions;
mod exclusions;
mod keys;
mod objects;
mod pattern;
mod simplify;
mod strings;
mod validate;
mod variant;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use variant::{Pending, TYPES, TermsKey, dependencies, listed};

pub(crate) use pattern::check_pattern;
pub(crate) use simplify::DISTINCT;
pub(crate) use variant::{Term, Variant, entries, items, plain_type, type_name};

/// The longest chain of references and unions that describes one value.
const MAX_CHAIN: usize = 64;
/// The steps that one request's schemas may take to read. A property or a listed value takes
/// about ten.
const MAX_STEPS: usize = 400_000;
/// Comparing a value or a variant with a subschema is this much less work than a step.
const GLANCES_IN_A_STEP: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Response,
    StrictTool,
    /// What cannot be enforced is ignored, since agents declare tools with any keyword at all. For
    /// the other purposes it is an error.
    Tool,
}

/// Counts the work spent on schemas. Its clones share the count.
#[derive(Clone, Default)]
pub(crate) struct Allowance(Rc<Cell<usize>>);

pub(crate) struct Schema<'a> {
    root: &'a Value,
    purpose: Purpose,
    allowance: Allowance,
    /// The subschemas that have an `$id` or an `$anchor`.
    named: OnceCell<HashMap<&'a str, &'a Value>>,
    outlines: RefCell<HashMap<TermsKey, Rc<[Variant<'a>]>>>,
    /// Whether no value fits. It is false while that is being found out.
    voids: RefCell<HashMap<TermsKey, bool>>,
    /// How many such questions wait for each other.
    open_questions: Cell<usize>,
    patterns: strings::Known,
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Value, purpose: Purpose, allowance: Allowance) -> Self {
        Self {
            root,
            purpose,
            allowance,
            named: OnceCell::new(),
            outlines: RefCell::default(),
            voids: RefCell::default(),
            open_questions: Cell::new(0),
            patterns: strings::Known::default(),
        }
    }

    fn is_lenient(&self) -> bool {
        self.purpose == Purpose::Tool
    }

    pub fn spend(&self, steps: usize) -> Result<()> {
        self.glance(steps.saturating_mul(GLANCES_IN_A_STEP))
    }

    fn glance(&self, times: usize) -> Result<()> {
        let spent = &self.allowance.0;
        spent.set(spent.get().saturating_add(times));
        ensure!(
            spent.get() <= MAX_STEPS * GLANCES_IN_A_STEP,
            "it is too large once its unions and $refs are expanded"
        );
        Ok(())
    }

    pub fn root(&self) -> [Term<'a>; 1] {
        [Term::fit(self.root)]
    }

    /// The variants of the root that are objects, as a tool's arguments must be.
    pub fn objects(&self) -> Result<Vec<Variant<'a>>> {
        let mut objects = Vec::new();
        for outline in self.object_outlines()? {
            objects.extend(self.resolve(outline, &self.root())?);
        }
        Ok(objects)
    }

    pub fn object_outlines(&self) -> Result<Vec<Variant<'a>>> {
        Ok(self
            .outlines(&self.root())?
            .iter()
            .filter(|one| one.kind == "object")
            .cloned()
            .collect())
    }

    /// The variants of a value that must meet all of `terms`.
    pub fn variants(&self, terms: &[Term<'a>]) -> Result<Vec<Variant<'a>>> {
        let mut variants = Vec::new();
        for outline in self.outlines(terms)?.iter() {
            variants.extend(self.resolve(outline.clone(), terms)?);
        }
        Ok(variants)
    }

    /// Like [`variants`](Self::variants), but with conditions and exclusions still pending, so
    /// that they allow more than the terms do.
    pub fn outlines(&self, terms: &[Term<'a>]) -> Result<Rc<[Variant<'a>]>> {
        self.glance(terms.len())?;
        let key = Term::key(terms);
        if let Some(known) = self.outlines.borrow().get(&key) {
            return Ok(known.clone());
        }
        let mut branches = vec![Variant::default()];
        for term in terms {
            match term.avoided_for {
                None => branches = self.narrow(branches, term.schema, &[])?,
                Some(keyword) => defer(&mut branches, Pending::Avoid(term.schema, keyword)),
            }
        }
        let outlines: Rc<[_]> = self.by_type(branches, terms)?.into();
        self.outlines.borrow_mut().insert(key, outlines.clone());
        Ok(outlines)
    }

    /// Divides `branches` by type. One that has a type keeps to it.
    fn by_type(&self, branches: Vec<Variant<'a>>, terms: &[Term<'a>]) -> Result<Vec<Variant<'a>>> {
        let mut variants = Vec::new();
        for branch in branches {
            let candidates = branch.parts.iter().find_map(|part| listed(part));
            let integers_apart = !branch.allows_type("number");
            for kind in TYPES {
                let is_other =
                    !branch.kind.is_empty() && plain_type(branch.kind) != plain_type(kind);
                if is_other || !branch.allows_type(kind) || (kind == "integer" && !integers_apart) {
                    continue;
                }
                // Where there are few values, it is simplest to try each.
                let few: Option<&[Value]> = match kind {
                    "boolean" if !branch.pending.is_empty() => Some(&BOOLEANS),
                    "null" if !branch.pending.is_empty() => Some(&NULL),
                    _ => None,
                };
                let values =
                    candidates.or(few).map(|all| self.fitting(all, kind, terms)).transpose()?;
                if !values.as_ref().is_some_and(Vec::is_empty) {
                    self.spend(4 + branch.parts.len())?;
                    variants.push(Variant { kind, values, ..branch.clone() });
                }
            }
        }
        Ok(variants)
    }

    fn fitting(
        &self,
        candidates: &'a [Value],
        kind: &'static str,
        terms: &[Term<'a>],
    ) -> Result<Vec<&'a Value>> {
        let mut values = Vec::new();
        self.glance(candidates.len())?;
        for value in candidates.iter().filter(|value| type_name(value) == plain_type(kind)) {
            self.spend(10)?;
            if self.fits(terms, value)? {
                values.push(value);
            }
        }
        Ok(values)
    }

    /// Adds `schema`, to which the subschemas of `chain` led, to each of `branches`.
    fn narrow(
        &self,
        mut branches: Vec<Variant<'a>>,
        schema: &'a Value,
        chain: &[&'a Value],
    ) -> Result<Vec<Variant<'a>>> {
        let is_this = |&other: &&Value| std::ptr::eq(other, schema);
        // A schema that leads back to itself describes no value along that way.
        if schema == false || chain.iter().any(is_this) {
            return Ok(Vec::new());
        }
        ensure!(chain.len() < MAX_CHAIN, "it chains more than {MAX_CHAIN} $refs or unions");
        let chain = &[chain, &[schema]].concat();
        self.spend(1 + items(&schema["type"]).len() / 8)?;
        let mut pending: Vec<_> =
            dependencies(schema).map(|(key, needs)| Pending::Dependency(key, needs)).collect();
        pending.extend(schema.get("if").map(|_| Pending::Condition(schema)));
        pending.extend(schema.get("contains").map(|_| Pending::Contains(schema)));
        pending.extend(schema.get("not").map(|avoided| Pending::Avoid(avoided, "not")));
        for branch in &mut branches {
            self.spend(branch.parts.len() + pending.len())?;
            if !branch.parts.iter().any(is_this) {
                branch.parts.push(schema);
                branch.pending.extend(&pending);
            }
        }
        branches.retain(|branch| TYPES.iter().any(|kind| branch.allows_type(kind)));
        for part in self.referent(schema)?.into_iter().chain(items(&schema["allOf"])) {
            branches = self.narrow(branches, part, chain)?;
        }
        for keyword in ["anyOf", "oneOf"] {
            let Some(choices) = schema[keyword].as_array() else { continue };
            let before = std::mem::take(&mut branches);
            for (index, choice) in choices.iter().enumerate() {
                self.spend(before.iter().map(|branch| branch.parts.len()).sum())?;
                let mut chosen = self.narrow(before.clone(), choice, chain)?;
                if keyword == "oneOf" {
                    defer(&mut chosen, Pending::OtherChoices(choices, index));
                }
                branches.extend(chosen);
            }
        }
        Ok(branches)
    }

    fn referent(&self, schema: &Value) -> Result<Option<&'a Value>> {
        let Some(reference) = schema["$ref"].as_str() else { return Ok(None) };
        self.spend(reference.len() / 64)?;
        let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let fragment = percent_encoding::percent_decode_str(fragment).decode_utf8_lossy();
        let named = |name: &str| self.named.get_or_init(|| names_in(self.root)).get(name).copied();
        let document = if document.is_empty() { Some(self.root) } else { named(document) };
        let found =
            document.and_then(|document| document.pointer(&fragment).or_else(|| named(&fragment)));
        if found.is_none() && !self.is_lenient() {
            bail!("$ref {reference:.100} is not in the schema; put it under $defs");
        }
        Ok(found)
    }
}

static BOOLEANS: [Value; 2] = [Value::Bool(true), Value::Bool(false)];
static NULL: [Value; 1] = [Value::Null];

fn defer<'a>(branches: &mut [Variant<'a>], rule: Pending<'a>) {
    branches.iter_mut().for_each(|branch| branch.pending.push(rule));
}

fn names_in(root: &Value) -> HashMap<&str, &Value> {
    let (mut names, mut pending) = (HashMap::new(), vec![root]);
    while let Some(value) = pending.pop() {
        for name in ["$id", "$anchor", "id"].iter().filter_map(|keyword| value[keyword].as_str()) {
            names.entry(name.trim_matches('#')).or_insert(value);
        }
        let children = items(value).iter().chain(entries(value).map(|(_, child)| child));
        pending.extend(children.filter(|child| child.is_object() || child.is_array()));
    }
    names
}
