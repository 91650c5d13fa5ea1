//! Reading the dense weights that a blueprint lists.

use anyhow::Result;
use coli_checkpoint::Checkpoint;
use coli_checkpoint::gguf::decode_blocks;
use coli_device::Device;
use coli_device::gpu::Gpu;
use coli_host::Buffer;
use coli_host::progress::Progress;
use coli_kernels::format::Dtype;
use coli_kernels::{Matrix, vector};
use rayon::prelude::*;

use super::{Blueprint, Stage};
use crate::inventory::{ConstantPlan, MatrixPlan, TensorPlan};

/// A container needs no repacking, so its threads mostly wait, and a drive wants several reads.
const CONTAINER_READERS: usize = 8;

impl Blueprint {
    /// Reads the dense weights on every core, from the checkpoint that was described.
    pub fn load(&self, checkpoint: &Checkpoint, device: &dyn Device) -> Result<()> {
        let load = || {
            device.upload(&self.model.arena, self.read_stage(checkpoint, &self.model, false)?)?;
            let Some(drafter) = self.drafter() else { return Ok(()) };
            device.upload(&drafter.arena, self.read_stage(checkpoint, drafter, true)?)
        };
        if checkpoint.manifest().is_none() || rayon::current_num_threads() >= CONTAINER_READERS {
            return load();
        }
        let readers = rayon::ThreadPoolBuilder::new().num_threads(CONTAINER_READERS).build();
        readers.map_or_else(|_| load(), |readers| readers.install(load))
    }

    /// Sends the matrices that have a place on the card, one at a time.
    pub fn load_onto(&self, checkpoint: &Checkpoint, gpu: &Gpu) -> Result<()> {
        let progress =
            Progress::bytes("loading weights onto the GPU", gpu.placement().weight_bytes);
        for (plan, weight) in self.matrices.iter().zip(&self.weights) {
            // After a failure the engine reads them again, into RAM.
            if weight.region.is_on_card() && gpu.failure().is_none() {
                gpu.fill(weight, &plan.read(checkpoint, self.exact)?);
                progress.add(plan.range.len() as u64);
            }
        }
        Ok(())
    }

    /// Reads the matrices into RAM that only a card had.
    pub fn restore(&self, checkpoint: &Checkpoint) -> Result<()> {
        let away = self
            .matrices
            .par_iter()
            .zip(&self.weights)
            .filter(|(_, weight)| weight.region.is_away());
        away.try_for_each(|(plan, weight)| {
            plan.read(checkpoint, self.exact).map(|bytes| weight.region.restore(bytes))
        })
    }

    fn read_stage(&self, checkpoint: &Checkpoint, stage: &Stage, draft: bool) -> Result<Buffer> {
        enum Item<'a> {
            Matrix(&'a MatrixPlan),
            Tensor(&'a TensorPlan),
        }
        let matrices = self
            .matrices
            .iter()
            .zip(&self.weights)
            .filter(|(plan, weight)| plan.draft == draft && !weight.region.is_away())
            .map(|(plan, _)| (plan.range.clone(), Item::Matrix(plan)));
        let tensors = self
            .tensors
            .iter()
            .filter(|plan| plan.draft == draft)
            .map(|plan| (plan.range.clone(), Item::Tensor(plan)));
        let mut items: Vec<_> =
            matrices.chain(tensors).filter(|(range, _)| !range.is_empty()).collect();
        items.sort_by_key(|(range, _)| range.start);

        let mut buffer = Buffer::zeroed(stage.arena.bytes())?;
        for ConstantPlan { bytes, start } in &stage.constants {
            let bytes = bytes()?;
            buffer[*start..][..bytes.len()].copy_from_slice(&bytes);
        }
        let bytes = items.iter().map(|(range, _)| range.len() as u64).sum();
        let (mut rest, mut end) = (&mut buffer[..], 0);
        let mut tasks = Vec::new();
        for (range, item) in items {
            let (own, tail) = rest[range.start - end..].split_at_mut(range.len());
            tasks.push((item, own));
            (rest, end) = (tail, range.end);
        }
        let progress = Progress::bytes("loading dense weights", bytes);
        tasks.into_par_iter().try_for_each(|(item, out)| {
            coli_host::place(out);
            match item {
                Item::Matrix(plan) => plan.load(checkpoint, self.exact, out),
                Item::Tensor(plan) => plan.load(checkpoint, out),
            }
            .inspect(|()| progress.add(out.len() as u64))
        })?;
        Ok(buffer)
    }
}

impl MatrixPlan {
    fn read(&self, checkpoint: &Checkpoint, exact: bool) -> Result<Buffer> {
        let mut bytes = Buffer::zeroed(self.range.len())?;
        self.load(checkpoint, exact, &mut bytes).map(|()| bytes)
    }

    pub(crate) fn load(&self, checkpoint: &Checkpoint, exact: bool, out: &mut [u8]) -> Result<()> {
        let stored = self.stored.as_ref().expect("a checked blueprint has located every matrix");
        let format = stored.encoding.format();
        let resident = self.resident_format(format, exact);
        if self.transposed {
            let mut panels = vec![0; format.matrix_bytes(stored.rows, stored.cols)];
            stored.load(checkpoint, format, &mut panels)?;
            Matrix::new(format, stored.rows, stored.cols, &panels).transpose_into(resident, out);
        } else {
            stored.load(checkpoint, format, out)?;
        }
        resident.flush_tiny(self.resident_shape().1, out);
        Ok(())
    }
}

impl TensorPlan {
    pub(crate) fn load(&self, checkpoint: &Checkpoint, out: &mut [u8]) -> Result<()> {
        let tensor = checkpoint.require(&self.name)?;
        let bytes = checkpoint.read(tensor.extent)?;
        match (tensor.element(), tensor.dtype) {
            (Some(element), _) => {
                element.decode(&bytes, bytemuck::cast_slice_mut(out));
                vector::flush_all(bytemuck::cast_slice_mut(out));
            }
            (_, Dtype::I32) => {
                for (wide, narrow) in
                    bytemuck::cast_slice_mut::<_, i64>(out).iter_mut().zip(bytes.as_chunks().0)
                {
                    *wide = i32::from_le_bytes(*narrow).into();
                }
            }
            _ => match tensor.blocks {
                Some(encoding) => decode_blocks(encoding, &bytes, bytemuck::cast_slice_mut(out)),
                None => out.copy_from_slice(&bytes),
            },
        }
        if self.is_negated_exp {
            for value in bytemuck::cast_slice_mut::<_, f32>(out) {
                *value = libm::logf(-*value);
            }
        }
        Ok(())
    }
}
