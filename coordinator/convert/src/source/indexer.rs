//! The sparse-attention indexer that colibri's GLM containers leave out. It is fetched once, by
//! range, from the release that the container was converted from, and kept in the state folder.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coli_checkpoint::{Checkpoint, Digest, Tensor};
use coli_host::progress::Progress;
use coli_models::Blueprint;
use rayon::prelude::*;
use serde_json::Value;

use super::inspect;
use super::remote::with_connections;
use crate::safetensors::Table;

const FAMILY: &str = "glm_moe_dsa";
const INDEXER: &str = ".self_attn.indexer.";

/// Tensors of a layer that training changes and that conversion keeps as they are. The first two
/// scale the indexer's inputs.
const WITNESSES: [&str; 3] = [
    "input_layernorm.weight",
    "self_attn.q_a_layernorm.weight",
    "mlp.gate.e_score_correction_bias",
];

/// `dense` with the indexer laid over it, if it is a GLM checkpoint that lacks one.
///
/// `release` is the folder or hub id to take it from. Without that, a failure to get the indexer
/// is only a warning, and `dense` comes back as it is.
pub fn with_indexer(
    dense: &Arc<Checkpoint>,
    release: Option<&str>,
    state_dir: &Path,
) -> Result<Arc<Checkpoint>> {
    if dense.config()["model_type"] != FAMILY || !indexer_tensors(dense).is_empty() {
        return Ok(Arc::clone(dense));
    }
    let witnesses = witnesses(dense)?;
    let key = Digest::of(&serde_json::to_vec(&witnesses)?);
    let path = state_dir.join("indexers").join(format!("{key}.safetensors"));
    if !is_sound(&path) {
        let Some(source) = release.or_else(|| publishers_release(dense.config())) else {
            return Ok(Arc::clone(dense));
        };
        tracing::info!("these weights have no sparse-attention indexer; fetching that of {source}");
        let fetched = fetch(source, &witnesses, &path);
        match fetched.with_context(|| format!("cannot take the indexer from {source}")) {
            Err(error) if release.is_none() => {
                tracing::warn!("{error:#}. --indexer-from names another copy of the release");
                return Ok(Arc::clone(dense));
            }
            fetched => fetched?,
        }
    }
    Ok(Arc::new(dense.overlaid(&path)?))
}

/// The release that the published containers of this shape were converted from.
fn publishers_release(config: &Value) -> Option<&'static str> {
    let is_glm_5_2 = config["num_hidden_layers"] == 78 && config["hidden_size"] == 6144;
    is_glm_5_2.then_some("zai-org/GLM-5.2-FP8")
}

/// A tensor by whose values a model is recognised in any of its conversions.
#[derive(serde::Serialize)]
struct Witness {
    name: String,
    values: Digest,
}

fn witnesses(checkpoint: &Checkpoint) -> Result<Vec<Witness>> {
    let layers = checkpoint.config()["num_hidden_layers"].as_u64().unwrap_or(0);
    let is_witness = |name: &str| {
        let (layer, rest) = name.strip_prefix("model.layers.")?.split_once('.')?;
        // The draft layer is left aside, as its files are optional.
        Some(layer.parse::<u64>().ok()? < layers && WITNESSES.contains(&rest))
    };
    let names = checkpoint.tensors().map(|(name, _)| name);
    let mut names: Vec<_> = names.filter(|name| is_witness(name) == Some(true)).collect();
    names.sort_unstable();
    let witness = |name: &str| Ok(Witness { name: name.into(), values: values(checkpoint, name)? });
    names.into_iter().map(witness).collect()
}

/// A hash of a tensor's values as f32, since colibri widens the release's BF16.
fn values(checkpoint: &Checkpoint, name: &str) -> Result<Digest> {
    let tensor = checkpoint.require(name)?;
    let element = tensor.element().with_context(|| format!("tensor {name} is not a float"))?;
    let mut values = vec![0.0; tensor.shape.iter().product()];
    element.decode(&checkpoint.read(tensor.extent)?, &mut values);
    Ok(Digest::of(&values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>()))
}

/// The indexer's tensors and their scales, in order of name.
fn indexer_tensors(checkpoint: &Checkpoint) -> Vec<(&str, &Tensor)> {
    let mut tensors: Vec<_> =
        checkpoint.tensors().filter(|(name, _)| name.contains(INDEXER)).collect();
    tensors.sort_unstable_by_key(|&(name, _)| name);
    tensors
}

/// Copies the indexer of `release` to `path`, once that has proved to be the same model.
fn fetch(release: &str, witnesses: &[Witness], path: &Path) -> Result<()> {
    ensure!(!witnesses.is_empty(), "these weights have no norms to compare with it");
    let release = Arc::new(inspect(release)?);
    let tensors = indexer_tensors(&release);
    ensure!(
        !tensors.is_empty() && release.manifest().is_none(),
        "it is not the publisher's release, with the indexer as published"
    );
    // This proves that the release has every tensor of its indexer, in the right shape.
    Blueprint::new(&release)?;
    let compare = |Witness { name, values: expected }: &Witness| {
        ensure!(
            release.tensor(name).is_some() && values(&release, name)? == *expected,
            "it is another model than these weights, as its {name} differs"
        );
        Ok(())
    };
    with_connections(|| witnesses.par_iter().try_for_each(compare))?;

    let total = tensors.iter().map(|(_, tensor)| tensor.extent.len).sum();
    let progress = Progress::bytes("fetching the indexer", total);
    let mut table = Table::default();
    for (name, tensor) in &tensors {
        table.add(name, tensor.dtype, &tensor.shape);
    }
    let mut parts = vec![table.into_header()];
    let read = |(_, tensor): &(_, &Tensor)| {
        release.read(tensor.extent).inspect(|bytes| progress.add(bytes.len() as u64))
    };
    parts.extend(with_connections(|| tensors.par_iter().map(read).collect::<Result<Vec<_>>>())?);
    let bytes = parts.concat();
    coli_host::write_atomic(path, &bytes)?;
    coli_host::write_atomic(&path.with_extension("xxh3"), checksum(&bytes).as_bytes())
}

fn is_sound(path: &Path) -> bool {
    let expected = fs::read_to_string(path.with_extension("xxh3"));
    expected.is_ok_and(|expected| fs::read(path).is_ok_and(|bytes| checksum(&bytes) == expected))
}

fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", coli_checkpoint::checksum(bytes))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_model_of_the_real_size_turns_to_the_hub_unasked() {
        let real = json!({ "num_hidden_layers": 78, "hidden_size": 6144 });
        assert_eq!(publishers_release(&real), Some("zai-org/GLM-5.2-FP8"));
        assert_eq!(
            publishers_release(&json!({ "num_hidden_layers": 5, "hidden_size": 192 })),
            None
        );
    }
}
