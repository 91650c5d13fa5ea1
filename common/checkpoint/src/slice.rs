//! Naming a matrix within a tensor, and finding how it is encoded.

use anyhow::{Context, Result, bail, ensure};
use coli_kernels::format::{BlockScale, Encoding};
use serde::{Deserialize, Serialize};

use super::{CONFIG_FILE, Checkpoint, Dtype, Extent, MANIFEST_FILE, Stored, Tensor, colibri};

/// No side of a real matrix comes near this, and products of such sizes cannot overflow.
const MAX_SIDE: usize = 1 << 22;

/// Some rows of a matrix that is a tensor, or one of a stack of them in a tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    pub tensor: String,
    /// Of the whole matrix.
    pub shape: (usize, usize),
    /// This matrix's index, and the stack's size.
    pub stack: Option<(usize, usize)>,
    pub first: usize,
    pub step: usize,
    pub rows: usize,
}

impl Slice {
    pub fn new(tensor: impl Into<String>, rows: usize, cols: usize) -> Self {
        Self { tensor: tensor.into(), shape: (rows, cols), stack: None, first: 0, step: 1, rows }
    }

    pub fn in_stack(self, index: usize, count: usize) -> Self {
        Self { stack: Some((index, count)), ..self }
    }

    /// Only rows `first`, `first + step`, and so on, `rows` in all.
    pub fn select(self, first: usize, step: usize, rows: usize) -> Self {
        Self { first, step, rows, ..self }
    }

    pub fn cols(&self) -> usize {
        self.shape.1
    }

    /// Its name in our container: the tensor's, then any `[index]` and `[first:rows:step]`.
    pub fn key(&self) -> String {
        let stack = self.stack.map(|(index, _)| format!("[{index}]"));
        let partial = self.rows != self.shape.0;
        let rows = partial.then(|| format!("[{}:{}:{}]", self.first, self.rows, self.step));
        format!("{}{}{}", self.tensor, stack.unwrap_or_default(), rows.unwrap_or_default())
    }

    /// Whether its sizes are possible, whatever the checkpoint holds.
    pub fn check(&self) -> Result<()> {
        let (index, count) = self.stack.unwrap_or((0, 1));
        let sizes =
            [self.shape.0, self.shape.1, self.rows, self.step, self.first.saturating_add(1)];
        let sound = sizes.iter().all(|size| (1..=MAX_SIDE).contains(size))
            && index < count
            && count <= 1 << 16;
        ensure!(
            sound && self.first + (self.rows - 1) * self.step < self.shape.0,
            "{CONFIG_FILE} gives tensor {} the impossible shape {:?}",
            self.tensor,
            self.shape
        );
        Ok(())
    }

    /// A companion's shape, with the stack's size in front if there is one.
    fn stacked(&self, rows: usize, cols: usize) -> Vec<usize> {
        self.stack.map(|(_, count)| count).into_iter().chain([rows, cols]).collect()
    }
}

/// The tensors of an encoded matrix.
struct Parts<'a> {
    encoding: Encoding,
    weights: &'a Tensor,
    scales: Option<&'a Tensor>,
    factors: Option<&'a Tensor>,
}

impl Checkpoint {
    /// Whether there is a matrix or plain tensor of this name, in any encoding, whole or sliced.
    pub fn has(&self, name: &str) -> bool {
        let sliced = |manifest: &super::Manifest| {
            let prefix = format!("{name}[");
            manifest
                .matrices
                .range(prefix.clone()..)
                .next()
                .is_some_and(|(key, _)| key.starts_with(&prefix))
        };
        self.tensor(name).is_some()
            || self.tensor(&format!("{name}_packed")).is_some()
            || self.manifest().is_some_and(sliced)
    }

    /// Finds a matrix's bytes, checking every shape against `slice`.
    pub fn resolve(&self, slice: &Slice) -> Result<Stored> {
        slice.check()?;
        if let Some(stored) = self.resolve_packed(slice)? {
            return Ok(stored);
        }
        let Parts { encoding, weights, scales, factors } = self.parts(slice)?;
        let (index, count) = slice.stack.unwrap_or((0, 1));
        let own = |tensor: &Tensor| {
            let len = tensor.extent.len as usize / count;
            tensor.extent.part(index * len, len)
        };
        let unused = ["input_amax", "original_shape"].into_iter().filter(|_| factors.is_some());
        let unused = unused.filter_map(|suffix| self.tensor(&format!("{}.{suffix}", slice.tensor)));
        let whole = Stored {
            encoding,
            rows: slice.shape.0,
            cols: slice.cols(),
            step: 1,
            scale_phase: 0,
            extents: [Some(weights), scales, factors]
                .map(|tensor| tensor.map(own).unwrap_or_default()),
            checksum: None,
            tensors: [Some(weights), scales, factors]
                .into_iter()
                .flatten()
                .chain(unused)
                .map(|tensor| tensor.index)
                .collect(),
        };
        Ok(whole.select(slice.first, slice.step, slice.rows))
    }

    fn resolve_packed(&self, slice: &Slice) -> Result<Option<Stored>> {
        let Some(manifest) = self.manifest() else { return Ok(None) };
        let key = slice.key();
        let Some(packed) = manifest.matrices.get(&key) else { return Ok(None) };
        let (rows, cols) = (slice.rows, slice.cols());
        ensure!(
            (packed.rows, packed.cols) == (rows, cols),
            "{MANIFEST_FILE}: matrix {key} has shape [{}, {}], but {CONFIG_FILE} implies [{rows}, {cols}]",
            packed.rows,
            packed.cols
        );
        ensure!(packed.format.is_valid(), "{MANIFEST_FILE}: matrix {key} has an impossible format");
        let tensor = self.require(&key)?;
        let expected = packed.format.matrix_bytes(rows, cols) as u64;
        ensure!(
            tensor.extent.len == expected,
            "{MANIFEST_FILE}: tensor {key} is not {}",
            packed.format
        );
        Ok(Some(Stored {
            encoding: Encoding::Packed(packed.format),
            rows,
            cols,
            step: 1,
            scale_phase: 0,
            extents: [tensor.extent, Extent::default(), Extent::default()],
            checksum: Some(packed.checksum),
            tensors: vec![tensor.index],
        }))
    }

    /// The encoding follows from the tensor's type and from which companions it has.
    fn parts(&self, slice: &Slice) -> Result<Parts<'_>> {
        let (name, (rows, cols)) = (slice.tensor.as_str(), slice.shape);
        let present = |name: String| self.tensor(&name).is_some().then_some(name);
        let (weight_name, scale_name) = match self
            .tensor(name)
            .is_none()
            .then(|| present(format!("{name}_packed")))
            .flatten()
        {
            Some(packed) => (packed, format!("{name}_scale")),
            None => {
                let beside = || format!("{}.scale", name.trim_end_matches(".weight"));
                (name.to_owned(), present(format!("{name}_scale_inv")).unwrap_or_else(beside))
            }
        };
        let weights = self.require(&weight_name)?;
        let file = &self.shards[weights.extent.file].name;
        let plain = |encoding| {
            let weights = self.shaped(&weight_name, &slice.stacked(rows, cols))?;
            Ok(Parts { encoding, weights, scales: None, factors: None })
        };
        match weights.dtype {
            Dtype::F32 => return plain(Encoding::F32),
            Dtype::F16 => return plain(Encoding::F16),
            Dtype::Bf16 => return plain(Encoding::Bf16),
            _ => {}
        }
        if let Some(scales) = self
            .tensor(&format!("{name}.qs"))
            .filter(|scales| scales.dtype == Dtype::F32 && slice.stack.is_none())
        {
            let stamp = self.stamps.get(name).map(String::as_str);
            let encoding =
                colibri::identify(slice.shape, weights.extent.len, scales.extent.len, stamp)
                    .with_context(|| format!("{file}: tensor {name}"))?;
            return Ok(Parts { encoding, weights, scales: Some(scales), factors: None });
        }
        let Some(scales) = self.tensor(&scale_name) else {
            bail!("{file}: tensor {name} is {}, and its scales are missing", weights.dtype);
        };
        let encoding = match (weights.dtype, scales.dtype) {
            (Dtype::E4m3, Dtype::F32) => Encoding::Fp8(BlockScale::F32),
            (Dtype::E4m3, Dtype::Bf16) => Encoding::Fp8(BlockScale::Bf16),
            (Dtype::E4m3, Dtype::E8m0) => Encoding::Fp8(BlockScale::E8m0),
            (Dtype::I8 | Dtype::U8, Dtype::E8m0 | Dtype::U8) => Encoding::Mxfp4,
            (Dtype::U8, Dtype::E4m3) => Encoding::Nvfp4,
            (weights, scales) => bail!(
                "{file}: tensor {name} is {weights} with {scales} scales, which is not supported"
            ),
        };
        ensure!(
            encoding.is_valid(cols),
            "{file}: tensor {name} cannot be {encoding} with {cols} columns"
        );
        self.shaped(&weight_name, &slice.stacked(rows, encoding.row_bytes(cols)))?;
        let scale_cols =
            encoding.scale_row_bytes(cols) / scales.dtype.bytes().unwrap_or(1) as usize;
        self.shaped(
            &scale_name,
            &slice.stacked(rows.div_ceil(encoding.rows_per_scale()), scale_cols),
        )?;
        let factors = (encoding == Encoding::Nvfp4)
            .then(|| self.require(&format!("{scale_name}2")))
            .transpose()?;
        let count = slice.stack.map_or(1, |(_, count)| count as u64);
        ensure!(
            factors.is_none_or(
                |factors| factors.dtype == Dtype::F32 && factors.extent.len == 4 * count
            ),
            "{file}: tensor {scale_name}2 must be F32 [{count}]"
        );
        Ok(Parts { encoding, weights, scales: Some(scales), factors })
    }
}
