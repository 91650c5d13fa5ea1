//! Finding the tensors that hold a matrix, and checking them against the shape in the config.

use anyhow::{Context, Result, ensure};
use coli_kernels::format::{Dtype, Encoding, Evidence, MXFP8_GROUP};

use super::{Parts, Stored};
use crate::{CONFIG_FILE, Checkpoint, MANIFEST_FILE, Manifest, Slice, Tensor, colibri};

/// A matrix's encoding and tensors.
struct Encoded<'a> {
    encoding: Encoding,
    tensors: Parts<Option<&'a Tensor>>,
}

impl Checkpoint {
    /// Whether there is a matrix or plain tensor of this name, in any encoding, whole or sliced.
    pub fn has(&self, name: &str) -> bool {
        let sliced = |manifest: &Manifest| {
            let prefix = format!("{name}[");
            manifest
                .matrices
                .range(prefix.clone()..)
                .next()
                .is_some_and(|(key, _)| key.starts_with(&prefix))
        };
        self.tensor(name).is_some()
            || ["packed", "blocks"]
                .iter()
                .any(|end| self.tensor(&format!("{name}_{end}")).is_some())
            || self.manifest().is_some_and(sliced)
    }

    /// Finds a matrix's bytes, checking every shape against `slice`.
    pub fn resolve(&self, slice: &Slice) -> Result<Stored> {
        slice.check()?;
        if let Some(stored) = self.resolve_packed(slice)? {
            return Ok(stored);
        }
        if slice.transposed {
            return self.resolve_transposed(slice);
        }
        let Encoded { encoding, tensors } = self.recognise(slice)?;
        let (index, count) = slice.stack.unwrap_or((0, 1));
        let own = |tensor: &Tensor| {
            let len = tensor.extent.len as usize / count;
            tensor.extent.part(index * len, len)
        };
        // NVFP4 releases carry these beside each matrix, and nothing reads them.
        let unused = ["input_amax", "original_shape"].into_iter().filter(|_| encoding.has_factor());
        let unused = unused.filter_map(|suffix| self.tensor(&format!("{}.{suffix}", slice.tensor)));
        let of_inputs = encoding.has_factor().then(|| self.beside(&slice.tensor, "input_scale"));
        // compressed-tensors records the unpacked shape, which the config implies too.
        let is_packed = matches!(encoding, Encoding::CompressedInt4 { .. });
        let shape = is_packed.then(|| self.tensor(&format!("{}_shape", slice.tensor)));
        let all =
            tensors.into_array().into_iter().chain(of_inputs).chain(shape).flatten().chain(unused);
        let whole = Stored {
            encoding,
            rows: slice.shape.0,
            cols: slice.cols(),
            step: 1,
            scale_phase: 0,
            column_stride: None,
            extents: tensors.map(|tensor| tensor.map(own).unwrap_or_default()),
            checksum: None,
            tensors: all.map(|tensor| tensor.index).collect(),
        };
        Ok(whole.select(slice.first, slice.step, slice.rows))
    }

    /// Finds a matrix that the manifest of our own container lists.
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
            column_stride: None,
            extents: Parts { weights: tensor.extent, ..Parts::default() },
            checksum: Some(packed.checksum),
            tensors: vec![tensor.index],
        }))
    }

    /// The names of a matrix's weights and scales, in the publishers' conventions.
    fn tensor_names(&self, name: &str) -> [String; 2] {
        let present = |name: &String| self.tensor(name).is_some();
        if self.tensor(name).is_none()
            && let Some(packed) = Some(format!("{name}_packed")).filter(present)
        {
            return [packed, format!("{name}_scale")];
        }
        if let Some(blocks) = Some(format!("{name}_blocks")).filter(present) {
            return [blocks, format!("{name}_scales")];
        }
        if self.tensor(name).is_some_and(|weights| matches!(weights.dtype, Dtype::E4m3 | Dtype::U8))
            && let Some(scales) = Some(format!("{name}_scale")).filter(present)
        {
            return [name.to_owned(), scales];
        }
        let beside = || format!("{}.scale", name.trim_end_matches(".weight"));
        [name.to_owned(), Some(format!("{name}_scale_inv")).filter(present).unwrap_or_else(beside)]
    }

    /// The tensor `X.suffix` of the matrix `X.weight`.
    fn beside(&self, matrix: &str, suffix: &str) -> Option<&Tensor> {
        self.tensor(&format!("{}.{suffix}", matrix.trim_end_matches(".weight")))
    }

    /// A GGUF states each tensor's type, and may leave out or add axes of length 1.
    fn recognise_in_gguf(&self, slice: &Slice) -> Result<Encoded<'_>> {
        let (name, (rows, cols)) = (&slice.tensor, slice.shape);
        let (weights, shape) = (self.require(name)?, slice.stacked(rows, cols));
        if !weights.fits(&shape) && !is_convolution(weights, slice) {
            self.shaped(name, &shape)?;
        }
        let plain = Evidence::Dtypes { weights: weights.dtype, scales: None };
        let encoding = weights.blocks.or_else(|| Encoding::recognise(&plain, cols).ok());
        let encoding = encoding.filter(|encoding| encoding.is_valid(cols));
        let encoding =
            encoding.with_context(|| format!("tensor {name} cannot be {}", weights.type_name()))?;
        let factor = self.beside(name, "scale").filter(|_| encoding.has_factor());
        let count = slice.stack.map_or(1, |(_, count)| count);
        ensure!(
            factor.is_none_or(|factor| factor.dtype == Dtype::F32 && factor.fits(&[count])),
            "the scale of tensor {name} must be F32 [{count}]"
        );
        Ok(Encoded { encoding, tensors: Parts { weights: Some(weights), scales: None, factor } })
    }

    fn recognise(&self, slice: &Slice) -> Result<Encoded<'_>> {
        if self.is_gguf() {
            return self.recognise_in_gguf(slice);
        }
        let (name, (rows, cols)) = (slice.tensor.as_str(), slice.shape);
        let [weight_name, scale_name] = self.tensor_names(name);
        let weights = self.require(&weight_name)?;
        let file = &self.files()[weights.extent.file].name;
        let recognise = |evidence| {
            Encoding::recognise(&evidence, cols).with_context(|| format!("{file}: tensor {name}"))
        };
        let mut tensors = Parts { weights: Some(weights), ..Parts::default() };
        if let Some((scales, sizes)) = colibri::scales_and_sizes(self, slice, weights) {
            tensors.scales = Some(scales);
            return Ok(Encoded { encoding: recognise(Evidence::Sizes(sizes))?, tensors });
        }
        let scales = self.tensor(&scale_name);
        let encoding = recognise(evidence(slice, weights, scales))?;
        let shaped = |name, dtype: Dtype, rows: usize, row_bytes: usize| {
            let cols = row_bytes / dtype.bytes().unwrap_or(1) as usize;
            // A stack's matrices may follow one another without an axis of their own.
            let flat = [slice.stack.map_or(1, |(_, count)| count) * rows, cols];
            // MXFP4's blocks of 16 bytes may have an axis of their own.
            let blocks = [slice.stacked(rows, cols / 16), vec![16]].concat();
            let fits =
                |shape: &[usize]| shape == flat || cols.is_multiple_of(16) && shape == blocks;
            let found = self.tensor(name).filter(|tensor| fits(&tensor.shape));
            found.map_or_else(|| self.shaped(name, &slice.stacked(rows, cols)), Ok)
        };
        if !is_convolution(weights, slice) {
            shaped(&weight_name, weights.dtype, rows, encoding.row_bytes(cols))?;
        }
        let scale_bytes = encoding.scale_row_bytes(cols);
        if let Some(scales) = scales.filter(|_| scale_bytes > 0) {
            let scale_rows = rows.div_ceil(encoding.rows_per_scale());
            tensors.scales = Some(shaped(&scale_name, scales.dtype, scale_rows, scale_bytes)?);
        }
        if encoding.has_factor() {
            let factors = self.require(&format!("{scale_name}2"))?;
            let count = slice.stack.map_or(1, |(_, count)| count as u64);
            ensure!(
                factors.dtype == Dtype::F32 && factors.extent.len == 4 * count,
                "{file}: tensor {scale_name}2 must be F32 [{count}]"
            );
            tensors.factor = Some(factors);
        }
        Ok(Encoded { encoding, tensors })
    }
}

/// A convolution whose windows do not overlap is a matrix, with all but its first axis as columns.
fn is_convolution(weights: &Tensor, slice: &Slice) -> bool {
    let [rows, window @ ..] = &weights.shape[..] else { return false };
    let cols = window.iter().fold(1_usize, |cols, &size| cols.saturating_mul(size));
    let is_plain = slice.stack.is_none() && weights.element().is_some();
    is_plain && window.len() >= 3 && (*rows, cols) == slice.shape
}

/// The types decide, but for FP8 and packed integers, whose scales' shape tells what each covers.
fn evidence(slice: &Slice, weights: &Tensor, scales: Option<&Tensor>) -> Evidence<'static> {
    let ((rows, cols), weights) = (slice.shape, weights.dtype);
    let small_blocks = [rows, cols].map(|size| size.div_ceil(MXFP8_GROUP));
    let by_shape = |scales: &Tensor| {
        let group = match (weights, &scales.shape[..]) {
            (Dtype::E4m3 | Dtype::I32, &[.., own, 1]) if own == rows => 0,
            (Dtype::I32, &[.., own, groups]) if own == rows => cols.checked_div(groups)?,
            (Dtype::E4m3, shape) if shape.ends_with(&small_blocks) && small_blocks != [1, 1] => {
                return Some(Evidence::SmallBlocks { scales: scales.dtype });
            }
            _ => return None,
        };
        Some(Evidence::RowScales { weights, scales: scales.dtype, group })
    };
    let by_type = Evidence::Dtypes { weights, scales: scales.map(|scales| scales.dtype) };
    scales.and_then(by_shape).unwrap_or(by_type)
}
