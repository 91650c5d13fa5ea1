//! Checking a checkpoint's tensors against what its family declares.

use anyhow::{Result, bail, ensure};
use coli_checkpoint::expert::ExpertLayer;
use coli_checkpoint::{CONFIG_FILE, Checkpoint, Stored};
use rayon::prelude::*;

use super::Blueprint;

/// More than this would bury the remedy.
const PROBLEMS_SHOWN: usize = 12;

impl Blueprint {
    /// Reports the `problems` that declaring found, with any missing or unknown tensor.
    pub(super) fn check(
        &self,
        dense: &Checkpoint,
        experts: &Checkpoint,
        mut problems: Vec<String>,
    ) -> Result<()> {
        let located = self.locate_experts(experts, &mut problems);
        if problems.is_empty() {
            problems = self.unknown_tensors(dense, &located);
        }
        if problems.is_empty() {
            return Ok(());
        }
        ensure_no_missing_file(experts)?;
        if experts.is_gguf() {
            bail!("its tensors do not match its keys; use another upload:{}", list(problems));
        }
        let folder = experts.folder().display();
        let names = experts.files().iter().map(|file| file.name.as_str());
        let gaps = gaps_in_numbering(names).into_iter().map(|name| format!("there is no {name}"));
        problems.splice(0..0, gaps);
        bail!(
            "the weights in {folder} do not match its {CONFIG_FILE}; download any missing shard, and the config of the same revision:{}",
            list(problems)
        )
    }

    /// The index of every tensor that holds part of an expert.
    fn locate_experts(&self, checkpoint: &Checkpoint, problems: &mut Vec<String>) -> Vec<usize> {
        let locate_layer = |layer: &ExpertLayer| -> Result<Vec<usize>> {
            let mut tensors = Vec::new();
            for expert in 0..layer.count {
                tensors.extend(layer.locate(checkpoint, expert)?.tensors());
            }
            Ok(tensors)
        };
        let layers: Vec<_> = self.catalog.layers.par_iter().map(locate_layer).collect();
        layers
            .into_iter()
            .filter_map(|layer| layer.map_err(|problem| problems.push(format!("{problem:#}"))).ok())
            .flatten()
            .collect()
    }

    /// A tensor that nothing reads may be a scale, and without it the text is fluent but wrong.
    fn unknown_tensors(&self, checkpoint: &Checkpoint, of_experts: &[usize]) -> Vec<String> {
        if checkpoint.manifest().is_some() {
            return Vec::new();
        }
        let mut known = vec![false; checkpoint.tensors().len()];
        let of_matrices =
            self.matrices.iter().flat_map(|plan| &plan.stored).flat_map(Stored::tensors);
        let plain =
            self.tensors.iter().filter_map(|plan| Some(&checkpoint.tensor(&plan.name)?.index));
        of_matrices.chain(of_experts).chain(plain).for_each(|&index| known[index] = true);
        let is_skipped = |name: &str| {
            name.ends_with(".inv_freq")
                || self.skipped.iter().any(|prefix| name.starts_with(prefix))
        };
        let unknown =
            checkpoint.tensors().filter(|(name, tensor)| !known[tensor.index] && !is_skipped(name));
        let file = |index: usize| &checkpoint.files()[index].name;
        let mut problems: Vec<_> = unknown
            .map(|(name, tensor)| {
                format!(
                    "{}: tensor {name:?} is unknown to {}",
                    file(tensor.extent.file),
                    self.family
                )
            })
            .collect();
        problems.sort();
        problems
    }
}

pub(super) fn ensure_no_missing_file(checkpoint: &Checkpoint) -> Result<()> {
    let (folder, missing) = (checkpoint.folder().display(), checkpoint.missing_files());
    ensure!(
        missing.is_empty(),
        "{folder} lacks weight files; download them:{}",
        list(missing.to_vec())
    );
    Ok(())
}

/// colibri's containers have no index, so only their numbers tell which file was left behind.
fn gaps_in_numbering<'a>(names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let number =
        |name: &str| name.strip_prefix("out-")?.strip_suffix(".safetensors")?.parse::<u16>().ok();
    let numbers: Vec<u16> = names.filter_map(number).collect();
    let absent = (0..numbers.last().copied().unwrap_or(0)).filter(|n| !numbers.contains(n));
    absent.map(|number| format!("out-{number:05}.safetensors")).collect()
}

pub(super) fn list(mut problems: Vec<String>) -> String {
    problems.dedup();
    let more = problems.len().saturating_sub(PROBLEMS_SHOWN);
    problems.truncate(PROBLEMS_SHOWN);
    problems.extend((more > 0).then(|| format!("and {more} more")));
    problems.iter().flat_map(|problem| ["\n  ", problem]).collect()
}
