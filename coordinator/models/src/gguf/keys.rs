//! A GGUF's keys and tensor shapes, from which an adapter writes the publisher's config.

use anyhow::{Context, Result, ensure};
use coli_checkpoint::gguf::Description;
use serde_json::Value;

use crate::config::{MAX_LAYERS, MAX_SIZE};

#[derive(Clone, Copy)]
pub struct Keys<'a> {
    file: &'a Description,
    /// Draft layers are not counted.
    pub layers: usize,
    pub draft_layers: usize,
}

impl<'a> Keys<'a> {
    pub fn new(file: &'a Description) -> Result<Self> {
        let keys = Self { file, layers: 0, draft_layers: 0 };
        let (blocks, drafts) =
            (keys.size("block_count")?, keys.size_or("nextn_predict_layers", 0)?);
        ensure!(
            drafts < blocks && blocks <= MAX_LAYERS,
            "it claims {blocks} layers, {drafts} of them for drafts; download the file again"
        );
        // Some files declare a draft layer that they neither count nor hold.
        let last = blocks - 1;
        let is_uncounted = keys.has_in(last, "attn_norm") && !keys.has_in(last, "nextn.");
        let draft_layers = if is_uncounted { 0 } else { drafts };
        Ok(Self { file, layers: blocks - draft_layers, draft_layers })
    }

    /// A key's value as it is written, or null.
    pub fn raw(&self, key: &str) -> &'a Value {
        self.file.keys.get(key).unwrap_or(&Value::Null)
    }

    /// A key's one value, or null. An array may give it for each layer, with 0 where it is unused.
    pub fn get(&self, key: &str) -> Result<Value> {
        let Value::Array(items) = self.raw(key) else { return Ok(self.raw(key).clone()) };
        let mut used = items.iter().take(self.layers).filter(|item| item.as_f64() != Some(0.0));
        let first = used.next();
        ensure!(
            used.all(|item| Some(item) == first),
            "its {key} differs between layers, which this family does not support"
        );
        Ok(first.or(items.first()).cloned().unwrap_or_default())
    }

    pub fn get_or(&self, key: &str, default: impl Into<Value>) -> Result<Value> {
        self.get(key).map(|value| if value.is_null() { default.into() } else { value })
    }

    pub fn required(&self, key: &str) -> Result<Value> {
        let value = Some(self.get(key)?).filter(|value| !value.is_null());
        value.with_context(|| {
            format!("it lacks the key {}.{key}; use a newer upload", self.file.architecture)
        })
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        as_size(key, &self.required(key)?)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        as_size(key, &self.get_or(key, default)?)
    }

    /// A key's value for each layer, with a boolean as 0 or 1. One value stands for all.
    pub fn by_layer(&self, key: &str) -> Result<Option<Vec<usize>>> {
        let of_layer = |layer: usize| {
            let value = self.raw(key);
            as_size(key, if value.is_array() { &value[layer] } else { value })
        };
        (!self.raw(key).is_null()).then(|| (0..self.layers).map(of_layer).collect()).transpose()
    }

    pub fn shape(&self, tensor: &str) -> Option<&'a [usize]> {
        Some(&self.file.tensors.get(tensor)?.shape)
    }

    /// Whether the layer has a tensor whose name starts so.
    pub fn has_in(&self, layer: usize, start: &str) -> bool {
        let start = format!("blk.{layer}.{start}");
        let next = self.file.tensors.range(start.clone()..).next();
        next.is_some_and(|(name, _)| name.starts_with(&start))
    }

    /// Whether any layer has a tensor whose name starts so.
    pub fn has(&self, start: &str) -> bool {
        (0..self.layers).any(|layer| self.has_in(layer, start))
    }
}

fn as_size(key: &str, value: &Value) -> Result<usize> {
    let size = value.as_u64().or(value.as_bool().map(u64::from)).filter(|&size| size <= MAX_SIZE);
    let size = size.with_context(|| format!("its {key} cannot be {value}; download it again"))?;
    Ok(size as usize)
}
