//! Model architectures. Each is one module: its config, its tensor names and its layer order.

mod granitemoe;
mod olmoe;

use anyhow::{Result, bail};
use serde_json::Value;

use crate::model::{Blueprint, Program, Scope};

type Declare = fn(&Value, &Scope) -> Result<Program>;

/// By the config's `model_type`.
const FAMILIES: &[(&str, Declare)] = &[
    ("granitemoe", |config, root| granitemoe::declare(config, root).map(Blueprint::program)),
    ("olmoe", |config, root| olmoe::declare(config, root).map(Blueprint::program)),
];

pub(crate) fn declare(model_type: &str, config: &Value, root: &Scope) -> Result<Program> {
    let Some((_, declare)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        let known: Vec<_> = FAMILIES.iter().map(|(name, _)| *name).collect();
        bail!(
            "config.json has the model_type {model_type:?}, an architecture that is not supported; use one of {}",
            known.join(", ")
        );
    };
    declare(config, root)
}
