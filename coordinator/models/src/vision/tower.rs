//! A declared tower: checking its tensors, what it takes in memory, and reading its weights.

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::{Result, bail};
use coli_checkpoint::Checkpoint;
use coli_checkpoint::gguf::Description;
use coli_device::gpu::{Check, Workload};
use coli_device::{Device, KvRun};
use coli_host::Buffer;
use coli_kernels::format::PANEL;
use serde_json::Value;

use super::layers::{Layers, MERGED, Sizes};
use super::{Design, TOWER_PREFIX, mmproj};
use crate::gguf::{Names, reworded};
use crate::inventory::{MatrixPlan, TensorPlan};
use crate::scope::{Declared, Scope, Sources};

pub struct Tower {
    pub(super) layers: Layers,
    arena: coli_device::Arena,
    matrices: Vec<MatrixPlan>,
    tensors: Vec<TensorPlan>,
    exact: bool,
}

impl Tower {
    /// Describes the tower in a publisher's files, a container or an `mmproj` file, and checks every
    /// tensor of it.
    pub fn new(design: &Design, checkpoint: &Arc<Checkpoint>, exact: bool) -> Result<Self> {
        let sources = Some(Sources { dense: checkpoint, experts: checkpoint });
        let Some(file) = Description::of(checkpoint.config())? else {
            let config = &checkpoint.config()["vision_config"];
            return Self::declare(design, config, sources, None, exact)?
                .checked(checkpoint, &[TOWER_PREFIX]);
        };
        let (config, names) = mmproj::adapt(file, design.projectors)?;
        let tower = Self::declare(design, &config, sources, Some(&names), exact);
        tower.map_err(reworded)?.checked(checkpoint, &mmproj::PREFIXES)
    }

    /// A loaded tower of this `vision_config` with random BF16 matrices, for timing.
    pub fn random(design: &Design, config: &Value, device: &dyn Device) -> Result<Self> {
        let tower = Self::declare(design, config, None, None, false)?;
        let (mut bytes, mut state) = (Buffer::zeroed(tower.arena.bytes())?, 1_u64);
        for word in bytemuck::cast_slice_mut::<_, u64>(&mut bytes) {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            // Each BF16 number has any sign, and lies between 1/128 and 1/32.
            *word = (state ^ state >> 32) & 0x80ff_80ff_80ff_80ff | 0x3c00_3c00_3c00_3c00;
        }
        for plan in &tower.tensors {
            let value = if plan.name.contains("norm") { 1.0 } else { 0.01_f32 };
            bytemuck::cast_slice_mut(&mut bytes[plan.range.clone()]).fill(value);
        }
        device.upload(&tower.arena, bytes).map(|()| tower)
    }

    fn declare(
        design: &Design,
        config: &Value,
        sources: Option<Sources>,
        names: Option<&Names>,
        exact: bool,
    ) -> Result<Self> {
        let declared = RefCell::new(Declared::default());
        let scope = Scope::root(&declared, sources, names, exact);
        let layers = (design.declare)(config, &scope.at(TOWER_PREFIX.trim_end_matches('.')))?;
        let Declared { main, matrices, tensors, problems, .. } = declared.into_inner();
        if let Some(problem) = problems.first() {
            bail!("{problem}; download it again");
        }
        Ok(Self { layers, arena: main.arena, matrices, tensors, exact })
    }

    /// A tensor that nothing reads may be a scale, without which the rows would be wrong.
    fn checked(self, checkpoint: &Checkpoint, prefixes: &[&str]) -> Result<Self> {
        let stored = self.matrices.iter().flat_map(|plan| &plan.stored);
        let read: Vec<usize> = stored.flat_map(|stored| stored.tensors()).copied().collect();
        let unknown = checkpoint.tensors().filter(|(name, tensor)| {
            prefixes.iter().any(|prefix| name.starts_with(prefix))
                && !name.ends_with(".inv_freq")
                && !read.contains(&tensor.index)
                && !self.tensors.iter().any(|plan| plan.name == *name)
        });
        if let Some(name) = unknown.map(|(name, _)| name).min() {
            bail!("tensor {name:?} is unknown to it; use the publisher's config and files");
        }
        Ok(self)
    }

    /// Reads the weights, from the checkpoint that was described.
    pub fn load(&self, checkpoint: &Checkpoint, device: &dyn Device) -> Result<()> {
        let mut bytes = Buffer::zeroed(self.arena.bytes())?;
        coli_host::place(&mut bytes);
        for plan in &self.matrices {
            plan.load(checkpoint, self.exact, &mut bytes[plan.range.clone()])?;
        }
        for plan in &self.tensors {
            plan.load(checkpoint, &mut bytes[plan.range.clone()])?;
        }
        device.upload(&self.arena, bytes)
    }

    pub fn patch_side(&self) -> usize {
        self.layers.sizes.patch_size
    }

    /// The width of the rows that it gives.
    pub fn width(&self) -> usize {
        self.layers.sizes.out_hidden_size
    }

    pub fn weight_bytes(&self) -> u64 {
        self.arena.bytes() as u64
    }

    /// The multiply-adds that an image of so many patches takes.
    pub fn work(&self, patches: usize) -> u64 {
        let Sizes { depth, hidden_size, .. } = self.layers.sizes;
        let of_matrix = |plan: &MatrixPlan| {
            let sees_patches = plan.layer < depth || plan.slice.tensor.contains("patch_embed");
            plan.slice.rows * plan.slice.cols() / if sees_patches { 1 } else { MERGED }
        };
        let of_attention = depth * 2 * hidden_size * patches;
        (patches * (self.matrices.iter().map(of_matrix).sum::<usize>() + of_attention)) as u64
    }

    /// The RAM that an [`Encoding`](super::Encoding) holds for each patch of its image: the input and
    /// the state, or later the state with its queries, keys and values.
    pub fn bytes_per_patch(&self) -> u64 {
        let sizes = self.layers.sizes;
        4 * (sizes.hidden_size + sizes.patch_len().max(3 * sizes.hidden_size)) as u64
    }

    /// The most that a band's tensors take for each of its patches.
    pub fn scratch_per_patch(&self) -> u64 {
        let Sizes { depth, hidden_size, .. } = self.layers.sizes;
        let width =
            |plan: &MatrixPlan| plan.slice.rows / if plan.layer < depth { 1 } else { MERGED };
        let widest = self.matrices.iter().map(width).max().unwrap_or(0);
        4 * (2 * self.layers.sizes.patch_len() + 8 * hidden_size + 3 * widest) as u64
    }

    /// What a card holds beside a band: the vectors, and a run of keys and values.
    pub fn card_bytes(&self) -> u64 {
        let vectors = self.tensors.iter().filter(|plan| plan.shape.len() == 1);
        let run = 2 * 4 * KvRun::ENTRIES * self.layers.sizes.hidden_size;
        (run + vectors.map(|plan| plan.range.len().next_multiple_of(64)).sum::<usize>()) as u64
    }

    /// Adds what it asks of a card, through which its matrices pass.
    pub fn add_to(&self, Workload { demand, checks, .. }: &mut Workload) {
        demand.scratch_fixed += self.card_bytes();
        checks.push(Check::Vision);
        for plan in &self.matrices {
            let format = plan.encoding.format();
            let panel = format.matrix_bytes(PANEL, plan.slice.cols()) as u64;
            demand.largest_panel = demand.largest_panel.max(panel);
            let check = Check::Matmul(format, format.input_form(self.exact));
            checks.extend((!checks.contains(&check)).then_some(check));
        }
    }
}
