//! From the publisher's name of a tensor to its place in a GGUF.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use coli_checkpoint::Slice;
use coli_checkpoint::expert::ExpertNames;
use coli_checkpoint::gguf::Description;

/// The publisher's names within a layer or the model, each with llama.cpp's. Both leave out
/// `.weight` and `.bias`, and a name that is not listed is the same in both. Of several entries for
/// one name, the one that the file has counts. A leading `/` marks a tensor outside the layers.
pub type NameTable = &'static [(&'static str, &'static str)];

/// Tensors that hold the rows of several matrices. Those after the first are of one size.
const JOINED: [(&str, &[&str]); 5] = [
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
    ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
    ("hc_attn_down_inject", &["hc_attn_down", "hc_attn_inject"]),
    ("hc_ffn_down_inject", &["hc_ffn_down", "hc_ffn_inject"]),
];

/// What stands for a tensor that the publisher has and a GGUF does not.
#[derive(Clone)]
pub struct Constant {
    /// The publisher's name within a layer or the model.
    pub name: &'static str,
    /// The values as they are in RAM: f32 or i64.
    pub bytes: Arc<[u8]>,
}

impl Constant {
    pub fn new<T: bytemuck::Pod>(name: &'static str, values: &[T]) -> Self {
        Self { name, bytes: bytemuck::cast_slice(values).into() }
    }
}

pub struct Names {
    file: Description,
    /// The number of the draft layer, which follows the others.
    draft_layer: usize,
    tables: Vec<NameTable>,
    constants: Vec<Constant>,
    /// How many rows of each joined tensor have been asked for.
    claimed: RefCell<BTreeMap<String, usize>>,
}

/// A publisher's name, cut after the number of its layer.
struct Parsed<'a> {
    /// The start of the layer's names in a GGUF, or nothing.
    block: String,
    own: &'a str,
}

impl<'a> Parsed<'a> {
    fn new(name: &'a str, draft_layer: usize) -> Self {
        if name.starts_with("mtp.") {
            let own = name.strip_prefix("mtp.layers.0.").unwrap_or(name);
            return Self { block: format!("blk.{draft_layer}."), own };
        }
        if let Some(own) = name.strip_prefix("model.visual.") {
            let in_block = own.strip_prefix("blocks.").and_then(|rest| rest.split_once('.'));
            let block = in_block.map(|(block, _)| format!("v.blk.{block}.")).unwrap_or_default();
            return Self { block, own: in_block.map_or(own, |(_, own)| own) };
        }
        if let Some((layer, own)) = name.split_once("layers.").and_then(|(_, n)| n.split_once('.'))
        {
            return Self { block: format!("blk.{layer}."), own };
        }
        let outer = ["language_model.", "model.", "llm."];
        let own = outer.iter().fold(name, |name, start| name.strip_prefix(start).unwrap_or(name));
        Self { block: String::new(), own }
    }
}

impl Names {
    pub fn new(file: Description, tables: Vec<NameTable>, constants: Vec<Constant>) -> Self {
        Self { file, draft_layer: 0, tables, constants, claimed: RefCell::default() }
    }

    pub fn with_draft_layer(self, draft_layer: usize) -> Self {
        Self { draft_layer, ..self }
    }

    /// The tensor's name in the file. If it is not there, the name that it should have had.
    pub fn tensor(&self, name: &str) -> String {
        let Parsed { block, own } = Parsed::new(name, self.draft_layer);
        let ending = [".weight", ".bias"].into_iter().find(|ending| own.ends_with(ending));
        let stem = &own[..own.len() - ending.map_or(0, str::len)];
        let listed = self.tables.iter().copied().flatten().filter(|(theirs, _)| *theirs == stem);
        let stems = listed.map(|(_, ours)| *ours).chain([stem]);
        let mut candidates = Vec::new();
        for stem in stems {
            let stem = stem.strip_prefix('/').map_or_else(|| format!("{block}{stem}"), Into::into);
            candidates.extend([format!("{stem}{}", ending.unwrap_or(".weight")), stem]);
        }
        let found = candidates.iter().position(|name| self.file.tensors.contains_key(name));
        candidates.swap_remove(found.unwrap_or(0))
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.file.tensors.get(&self.tensor(name))?.shape)
    }

    pub fn constant(&self, name: &str) -> Option<Arc<[u8]>> {
        let own = Parsed::new(name, self.draft_layer).own;
        self.constants.iter().find(|one| one.name == own).map(|one| Arc::clone(&one.bytes))
    }

    /// The same rows in the file, where they may be part of a joined tensor.
    pub fn slice(&self, slice: Slice) -> Slice {
        let (block, tensor) =
            (Parsed::new(&slice.tensor, self.draft_layer).block, self.tensor(&slice.tensor));
        let (rows, cols) = slice.shape;
        let within = |(joined, parts): &(&str, &[&str])| {
            let index = parts.iter().position(|part| tensor == format!("{block}{part}.weight"))?;
            let joined = format!("{block}{joined}.weight");
            let total = *self.file.tensors.get(&joined)?.shape.first()?;
            let from_end = (parts.len() - index).saturating_mul(rows);
            let start = if index == 0 { 0 } else { total.checked_sub(from_end)? };
            *self.claimed.borrow_mut().entry(joined.clone()).or_default() += rows;
            Some(Slice::new(joined, total, cols).select(
                start + slice.first,
                slice.step,
                slice.rows,
            ))
        };
        let is_own = self.file.tensors.contains_key(&tensor);
        let joined = if is_own { None } else { JOINED.iter().find_map(within) };
        joined.unwrap_or(Slice { tensor, ..slice })
    }

    pub fn experts(&self, layer: usize) -> ExpertNames {
        let [gate_up, gate, up, down] = ["gate_up", "gate", "up", "down"]
            .map(|own| format!("blk.{layer}.ffn_{own}_exps.weight"));
        match self.file.tensors.contains_key(&gate_up) {
            true => ExpertNames::Stacked { gate_up, down, interleaved: false },
            false => ExpertNames::Stacks { gate, up, down },
        }
    }

    /// The joined tensors that their parts do not fill exactly.
    pub fn problems(self) -> Vec<String> {
        let problem = |(name, rows): (String, usize)| {
            let total = self.file.tensors[&name].shape[0];
            (rows != total).then(|| format!("tensor {name} has {total} rows, and not {rows}"))
        };
        self.claimed.take().into_iter().filter_map(problem).collect()
    }
}
