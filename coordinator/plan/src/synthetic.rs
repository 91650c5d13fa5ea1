//! Random weights in a publisher's layout, which the engine opens like any other model.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coli_checkpoint::expert::bias_tensor;
use coli_checkpoint::{CONFIG_FILE, Slice};
use coli_convert::safetensors::Table;
use coli_host::ensure_space;
use coli_host::progress::Progress;
use coli_kernels::format::{BlockScale, Dtype, Element, Encoding};
use coli_models::{Blueprint, Role, TensorKind, TensorPlan};
use indicatif::DecimalBytes;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use crate::shapes::Shape;

const WEIGHTS_FILE: &str = "model.safetensors";
/// Tensors are cut from pools of this many values. It is prime, so no two rows come out alike.
const POOL_VALUES: usize = 262_139;
/// The root mean square of each format's random codes.
const INT8_SPREAD: f32 = 74.0;
const INT4_SPREAD: f32 = 4.6;
const E2M1_SPREAD: f32 = 2.9;
const E4M3_SPREAD: f32 = 0.4;

/// What a tensor holds. Magnitudes are powers of two, so that few pools serve all tensors.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Fill {
    /// Any byte, but no E4M3 of 2 or more, which keeps clear of NaN.
    Codes,
    /// Floats of either sign, with a root mean square of 2 to this power.
    Spread(i32),
    /// Every value is 2 to this power.
    Power(i32),
    Zeros,
}

type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Fill)>;

impl Shape {
    /// The folder of this shape's random weights, written under `state_dir` on first use.
    pub fn folder(&self, state_dir: &Path) -> Result<PathBuf> {
        let folder = state_dir.join("shapes").join(self.label());
        write_random(&self.config(), &self.blueprint()?, &folder)?;
        Ok(folder)
    }
}

/// Writes the tensors that a blueprint names, in its encodings, unless they are there already.
pub(super) fn write_random(
    config: &serde_json::Value,
    blueprint: &Blueprint,
    folder: &Path,
) -> Result<()> {
    let mut tensors: Vec<_> = tensors(blueprint)?.into_iter().collect();
    // Publishers' files have the widest type first, which decides how many reads an expert takes.
    tensors.sort_by_key(|(_, (dtype, ..))| std::cmp::Reverse(dtype.bytes()));
    let mut table = Table::default();
    let place = |(name, (dtype, shape, fill)): &(String, (Dtype, Vec<usize>, Fill))| {
        (table.add(name, *dtype, shape)..table.data_len(), (*dtype, *fill))
    };
    let placed: Vec<_> = tensors.iter().map(place).collect();
    let (bytes, header) = (table.data_len(), table.into_header());

    let (path, config) = (folder.join(WEIGHTS_FILE), serde_json::to_vec_pretty(config)?);
    let is_written = || {
        let (file, mut found) = (File::open(&path).ok()?, vec![0; header.len()]);
        coli_host::read_exact_at(&file, &mut found, 0).ok()?;
        let whole = file.metadata().ok()?.len() == header.len() as u64 + bytes;
        Some(whole && found == header && fs::read(folder.join(CONFIG_FILE)).ok()? == config)
    };
    if is_written() == Some(true) {
        return Ok(());
    }
    // The config marks a finished folder, so it goes first and comes last.
    for name in [CONFIG_FILE, WEIGHTS_FILE] {
        let _ = fs::remove_file(folder.join(name));
    }
    ensure_space(
        folder,
        bytes,
        "lower --shape-layers or --shape-experts, or point --state-dir at a larger disk",
    )?;
    tracing::info!("writing {} of random weights to {}", DecimalBytes(bytes), folder.display());

    let mut pools = HashMap::new();
    for (_, kind) in &placed {
        pools.entry((kind.0 as u8, kind.1)).or_insert_with(|| pool(kind.0, kind.1));
    }
    let progress = Progress::bytes("writing random weights", bytes);
    let write = || {
        fs::create_dir_all(folder)?;
        let file = File::create(&path)?;
        coli_host::write_all_at(&file, &header, 0)?;
        placed.par_iter().try_for_each(|(range, (dtype, fill))| {
            let pool: &[u8] = &pools[&(*dtype as u8, *fill)];
            let mut start = xxh3_64(&range.start.to_le_bytes()) as usize % POOL_VALUES
                * (pool.len() / POOL_VALUES);
            let mut offset = range.start;
            while offset < range.end {
                let piece = &pool[start..]
                    [..(range.end - offset).min((pool.len() - start) as u64) as usize];
                coli_host::write_all_at(&file, piece, header.len() as u64 + offset)?;
                progress.add(piece.len() as u64);
                (start, offset) = (0, offset + piece.len() as u64);
            }
            std::io::Result::Ok(())
        })?;
        coli_host::sync(&file)
    };
    write().with_context(|| format!("cannot write {}; make room on that disk", path.display()))?;
    coli_host::write_atomic(&folder.join(CONFIG_FILE), &config)
}

fn tensors(blueprint: &Blueprint) -> Result<Tensors> {
    let (mut tensors, drafts) = (Tensors::new(), blueprint.drafter().is_some());
    for plan in blueprint.matrices.iter().filter(|plan| drafts || !plan.draft) {
        // Outputs as large as inputs, and embeddings large enough for the token to steer routing.
        let size = if plan.role == Role::Embedding {
            4.0
        } else {
            (plan.slice.cols() as f32).sqrt().recip()
        };
        add_matrix(&mut tensors, &plan.slice, plan.encoding, size)?;
    }
    for layer in &blueprint.running_catalog().layers {
        for slices in (0..layer.count).filter_map(|expert| layer.slices(expert)) {
            for (slice, encoding) in slices.iter().zip(layer.encodings) {
                add_matrix(&mut tensors, slice, encoding, (slice.cols() as f32).sqrt().recip())?;
                if layer.biases.is_some() {
                    let (name, shape) = bias_tensor(slice);
                    tensors.insert(name, (Dtype::Bf16, shape, Fill::Zeros));
                }
            }
        }
    }
    for TensorPlan { name, shape, kind, .. } in
        blueprint.tensors.iter().filter(|plan| drafts || !plan.draft)
    {
        if *kind != TensorKind::Floats {
            bail!("{name} is a table that cannot be made up; lower --shape-layers");
        }
        let fill = match name {
            _ if name.contains("bias") => Fill::Zeros,
            _ if name.contains("norm") || name.contains("scal") => Fill::Power(0),
            _ => Fill::Spread(exponent((*shape.last().unwrap_or(&1) as f32).sqrt().recip())),
        };
        tensors.insert(name.clone(), (Dtype::F32, shape.clone(), fill));
    }
    Ok(tensors)
}

fn exponent(size: f32) -> i32 {
    size.log2().round() as i32
}

/// Adds the tensors of a matrix whose weights have about the root mean square `size`.
fn add_matrix(tensors: &mut Tensors, slice: &Slice, encoding: Encoding, size: f32) -> Result<()> {
    let (name, (rows, cols)) = (&slice.tensor, slice.shape);
    let stack = slice.stack.map(|(_, count)| count);
    let mut add = |name: String, dtype: Dtype, shape: &[usize], fill| {
        tensors
            .entry(name)
            .or_insert_with(|| (dtype, stack.iter().chain(shape).copied().collect(), fill));
    };
    let (row_bytes, scale_bytes) = (encoding.row_bytes(cols), encoding.scale_row_bytes(cols));
    let scale = |spread: f32| exponent(size / spread);
    match encoding {
        Encoding::F32 => add(name.clone(), Dtype::F32, &[rows, cols], Fill::Spread(scale(1.0))),
        Encoding::Bf16 => add(name.clone(), Dtype::Bf16, &[rows, cols], Fill::Spread(scale(1.0))),
        Encoding::Fp8(kind) => {
            let dtype = match kind {
                BlockScale::F32 => Dtype::F32,
                BlockScale::Bf16 => Dtype::Bf16,
                BlockScale::E8m0 => Dtype::E8m0,
            };
            let grid = [rows.div_ceil(encoding.rows_per_scale()), scale_bytes / kind.bytes()];
            add(name.clone(), Dtype::E4m3, &[rows, cols], Fill::Codes);
            add(format!("{name}_scale_inv"), dtype, &grid, Fill::Power(scale(E4M3_SPREAD)));
        }
        Encoding::Mxfp8 => {
            let grid = [rows.div_ceil(encoding.rows_per_scale()), scale_bytes];
            add(name.clone(), Dtype::E4m3, &[rows, cols], Fill::Codes);
            add(format!("{name}_scale_inv"), Dtype::E8m0, &grid, Fill::Power(scale(E4M3_SPREAD)));
        }
        Encoding::Mxfp4 => {
            let [codes, scales] = stack.map_or(["packed", "scale"], |_| ["blocks", "scales"]);
            add(format!("{name}_{codes}"), Dtype::U8, &[rows, row_bytes], Fill::Codes);
            add(
                format!("{name}_{scales}"),
                Dtype::U8,
                &[rows, scale_bytes],
                Fill::Power(scale(E2M1_SPREAD)),
            );
        }
        Encoding::Nvfp4 => {
            let scales = format!("{}.scale", name.trim_end_matches(".weight"));
            add(name.clone(), Dtype::U8, &[rows, row_bytes], Fill::Codes);
            add(
                format!("{scales}2"),
                Dtype::F32,
                &[],
                Fill::Power(scale(E2M1_SPREAD * E4M3_SPREAD)),
            );
            add(scales, Dtype::E4m3, &[rows, scale_bytes], Fill::Codes);
        }
        Encoding::Colibri { bits: bits @ (4 | 8), .. } => {
            // Random codes average -1/2. Scales of both signs keep that from adding up along a row.
            let spread = if bits == 8 { INT8_SPREAD } else { INT4_SPREAD };
            add(name.clone(), Dtype::U8, &[rows * row_bytes], Fill::Codes);
            add(
                format!("{name}.qs"),
                Dtype::F32,
                &[rows * scale_bytes / 4],
                Fill::Spread(scale(spread)),
            );
        }
        other => bail!("random weights cannot be made in {other}"),
    }
    Ok(())
}

fn pool(dtype: Dtype, fill: Fill) -> Vec<u8> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut values = vec![0.0; POOL_VALUES];
    match (fill, dtype) {
        (Fill::Codes, _) => {
            let mask = if dtype == Dtype::E4m3 { 0xbf } else { 0xff };
            return (0..POOL_VALUES).map(|_| random.random::<u8>() & mask).collect();
        }
        (Fill::Power(power), Dtype::U8 | Dtype::E8m0) => {
            return vec![(127 + power) as u8; POOL_VALUES];
        }
        (Fill::Power(power), _) => values.fill(2_f32.powi(power)),
        (Fill::Spread(power), _) => {
            let reach = 2_f32.powi(power) * 3_f32.sqrt();
            values.fill_with(|| random.random_range(-reach..reach));
        }
        (Fill::Zeros, _) => {}
    }
    let element = if dtype == Dtype::Bf16 { Element::Bf16 } else { Element::F32 };
    let mut bytes = vec![0; POOL_VALUES * element.bytes()];
    element.encode(&values, &mut bytes);
    bytes
}
