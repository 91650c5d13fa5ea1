//! Where a family declares its tensors, experts and state. Problems are collected, not returned,
//! so that the family reads like a list and the user hears of all of them at once.

use std::cell::{RefCell, RefMut};
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use coli_checkpoint::expert::{Bias, ExpertLayer, ExpertNames};
use coli_checkpoint::{Checkpoint, Slice, Tensor};
use coli_device::{
    Arena, Integers, KvId, KvShape, RecurrentId, Region, StateLayout, Vector, Weight, Workspace,
};
use coli_kernels::Activation;
use coli_kernels::format::{Dtype, Element, Encoding};

use crate::config::MAX_LAYERS;
use crate::gguf::Names;
use crate::inventory::{ConstantPlan, MatrixPlan, TensorKind, TensorPlan};
use crate::layers::attention_cost::AttentionCost;
use crate::on_disk::OnDisk;
use crate::quant::Role;

/// The checkpoints that a model's weights come from. They differ when only the dense part has
/// been converted.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub dense: &'a Arc<Checkpoint>,
    pub experts: &'a Arc<Checkpoint>,
}

/// What the model proper, or its drafter, has asked for.
#[derive(Default)]
pub struct Claims {
    pub arena: Arena,
    pub state: StateLayout,
    pub constants: Vec<ConstantPlan>,
    pub attention: AttentionCost,
}

#[derive(Default)]
pub struct Declared {
    pub main: Claims,
    pub draft: Claims,
    pub workspace: Workspace,
    pub matrices: Vec<MatrixPlan>,
    /// The handle of each of `matrices`.
    pub weights: Vec<Weight>,
    pub tensors: Vec<TensorPlan>,
    pub experts: Vec<ExpertLayer>,
    pub skipped: Vec<String>,
    pub problems: Vec<String>,
    /// Why a draft layer of which the files hold a part was left out.
    pub draft_fault: Option<String>,
}

/// One layer's routed experts, as the config gives them.
#[derive(Clone, Copy)]
pub struct ExpertShape {
    pub count: usize,
    pub width: usize,
    pub inner: usize,
    pub activation: Activation,
}

struct Reserved {
    region: Region,
    found: Option<(Arc<Checkpoint>, Tensor)>,
}

/// A prefix of tensor names, which are the publisher's even where the file is a GGUF.
#[derive(Clone)]
pub struct Scope<'a> {
    declared: &'a RefCell<Declared>,
    sources: Option<Sources<'a>>,
    gguf: Option<&'a Names>,
    exact: bool,
    prefix: String,
    draft: bool,
    /// The layer that is being declared, or `usize::MAX` outside the layers.
    layer: usize,
}

impl<'a> Scope<'a> {
    pub fn root(
        declared: &'a RefCell<Declared>,
        sources: Option<Sources<'a>>,
        gguf: Option<&'a Names>,
        exact: bool,
    ) -> Self {
        Self {
            declared,
            sources,
            gguf,
            exact,
            prefix: String::new(),
            draft: false,
            layer: usize::MAX,
        }
    }

    /// The scope `prefix.name`.
    pub fn at(&self, name: impl Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..self.clone() }
    }

    /// Declares a draft layer, whose tensors are loaded only for drafting. Its files are optional,
    /// and people leave out some or all of them, so any fault takes the whole of it back. The
    /// config has `announced` so many such layers.
    pub fn drafter<T>(
        &self,
        announced: Option<usize>,
        declare: impl FnOnce(&Scope) -> Result<T>,
    ) -> Option<T> {
        self.skip("");
        // Some configs do not mention the layer that their files hold.
        if !announced.map_or(self.sources.is_some(), |count| count > 0) {
            return None;
        }
        let own = RefCell::new(Declared::default());
        let drafter = declare(&Scope { declared: &own, draft: true, ..self.clone() });
        let (mut own, mut all) = (own.into_inner(), self.declared.borrow_mut());
        let locate = |layer: &ExpertLayer| {
            let Some(Sources { experts, .. }) = self.sources else { return Ok(()) };
            (0..layer.count).try_for_each(|expert| layer.locate(experts, expert).map(drop))
        };
        let drafter = drafter.and_then(|drafter| {
            ensure!(own.problems.is_empty(), "{}", own.problems[0]);
            own.experts.iter().try_for_each(locate).map(|()| drafter)
        });
        if let Err(fault) = &drafter {
            let is_begun = own.matrices.first().is_some_and(|plan| plan.stored.is_some());
            all.draft_fault = is_begun.then(|| format!("{fault:#}"));
            return None;
        }
        (all.draft, all.workspace) = (own.draft, all.workspace.max(own.workspace));
        all.matrices.append(&mut own.matrices);
        all.weights.append(&mut own.weights);
        all.tensors.append(&mut own.tensors);
        all.experts.append(&mut own.experts);
        drafter.ok()
    }

    pub fn name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Whether the tensors are as llama.cpp's converter leaves them.
    pub fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    /// Whether the tensor exists. That is unknown when only a config is being described.
    pub fn has(&self, name: &str) -> Option<bool> {
        let name = self.name(name);
        if let Some(names) = self.gguf {
            return Some(names.shape(&name).is_some());
        }
        self.sources.map(|sources| sources.dense.has(&name) || sources.experts.has(&name))
    }

    /// A tensor's shape in its file, for the few that publishers pad.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        match self.gguf {
            Some(names) => names.shape(&self.name(name)),
            None => Some(&self.sources?.dense.tensor(&self.name(name))?.shape),
        }
    }

    /// Declares layers `0..count`, each in the scope of its number.
    pub fn layers<T>(
        &self,
        count: usize,
        mut layer: impl FnMut(usize, Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        ensure!(
            (1..=MAX_LAYERS).contains(&count),
            "config.json asks for {count} layers; the limit is 1 to {MAX_LAYERS}"
        );
        (0..count).map(|index| layer(index, Self { layer: index, ..self.at(index) })).collect()
    }

    /// Tensors whose names start so are known, and not needed.
    pub fn skip(&self, prefix: &str) {
        self.declared.borrow_mut().skipped.push(self.name(prefix));
    }

    /// The matrix `name.weight`.
    pub fn linear(&self, name: &str, rows: usize, cols: usize, role: Role) -> Weight {
        self.matrix(self.slice(&format!("{name}.weight"), rows, cols), role)
    }

    /// A whole tensor, to be narrowed and passed to [`Self::matrix`].
    pub fn slice(&self, name: &str, rows: usize, cols: usize) -> Slice {
        Slice::new(self.name(name), rows, cols)
    }

    pub fn matrix(&self, slice: Slice, role: Role) -> Weight {
        self.declare_matrix(slice, role, false)
    }

    /// The transpose of a stored matrix. Groups of scales do not survive that, so it is widened.
    pub fn transposed(&self, slice: Slice, role: Role) -> Weight {
        self.declare_matrix(slice, role, true)
    }

    fn declare_matrix(&self, slice: Slice, role: Role, transposed: bool) -> Weight {
        let slice = match self.gguf {
            Some(names) => names.slice(slice),
            None => slice,
        };
        let possible = self.note(slice.check()).is_some();
        let stored = self
            .sources
            .filter(|_| possible)
            .and_then(|sources| self.note(sources.dense.resolve(&slice)));
        let encoding = stored.as_ref().map_or(Encoding::Bf16, |stored| stored.encoding);
        let mut plan = MatrixPlan {
            slice,
            role,
            transposed,
            draft: self.draft,
            layer: self.layer,
            encoding,
            stored,
            range: 0..0,
        };
        let (format, (rows, cols)) =
            (plan.resident_format(encoding.format(), self.exact), plan.resident_shape());
        let region = self.reserve(if possible { format.matrix_bytes(rows, cols) } else { 0 });
        plan.range = region.range();
        self.declared.borrow_mut().matrices.push(plan);
        let weight = Weight { region, format, rows, cols };
        self.declared.borrow_mut().weights.push(weight.clone());
        weight
    }

    /// A float tensor. Axes of length 1 are disregarded.
    pub fn vector(&self, name: &str, shape: &[usize]) -> Vector {
        Vector(self.tensor(name, shape, TensorKind::Floats).region)
    }

    pub fn integers(&self, name: &str, shape: &[usize]) -> Integers {
        Integers(self.tensor(name, shape, TensorKind::Integers).region)
    }

    /// `count` integers that no tensor holds. They are worked out from the model's folder as it is
    /// loaded.
    pub fn derived(
        &self,
        count: usize,
        derive: impl Fn(&Path) -> Result<Vec<i64>> + Send + Sync + 'static,
    ) -> Integers {
        let region = self.reserve(count * TensorKind::Integers.resident_bytes());
        if let Some(folder) = self.sources.map(|sources| sources.experts.folder().to_owned()) {
            let bytes = Box::new(move || Ok(bytemuck::cast_slice(&derive(&folder)?).to_vec()));
            self.claims().constants.push(ConstantPlan { bytes, start: region.range().start });
        }
        Integers(region)
    }

    pub fn on_disk(&self, name: &str, shape: &[usize]) -> OnDisk {
        self.table(name, shape, |tensor| is_float(tensor) || tensor.dtype == Dtype::E4m3)
    }

    /// The E8M0 scales of a table that is [`Self::on_disk`].
    pub fn scales_on_disk(&self, name: &str, shape: &[usize]) -> OnDisk {
        self.table(name, shape, |tensor| tensor.dtype == Dtype::E8m0)
    }

    fn table(&self, name: &str, shape: &[usize], is_readable: fn(&Tensor) -> bool) -> OnDisk {
        let found = self.tensor(name, shape, TensorKind::OnDisk).found;
        if let Some((_, tensor)) = &found {
            self.note(ensure_readable(is_readable(tensor), &self.name(name), tensor));
        }
        OnDisk(found)
    }

    fn tensor(&self, name: &str, shape: &[usize], kind: TensorKind) -> Reserved {
        let name = self.name(name);
        let values =
            shape.iter().fold(1_usize, |total, &size| total.saturating_mul(size)).min(1 << 48);
        let region = self.reserve(values * kind.resident_bytes());
        if let Some(bytes) = self.gguf.and_then(|names| names.constant(&name)) {
            if bytes.len() != region.range().len() {
                self.note::<()>(Err(anyhow!("the key for {name} must have {values} values")));
            }
            let bytes = Box::new(move || Ok(bytes.to_vec()));
            self.claims().constants.push(ConstantPlan { bytes, start: region.range().start });
            return Reserved { region, found: None };
        }
        let is_negated_exp = self.is_gguf() && name.ends_with(".A_log");
        let name = self.gguf.map(|names| names.tensor(&name)).unwrap_or(name);
        let found = self.sources.and_then(|Sources { dense, experts }| {
            let home = if kind == TensorKind::OnDisk && dense.tensor(&name).is_none() {
                experts
            } else {
                dense
            };
            Some((Arc::clone(home), self.note(find_tensor(home, &name, shape, kind))?.clone()))
        });
        let plan = TensorPlan {
            name,
            shape: shape.to_vec(),
            kind,
            draft: self.draft,
            stored_bytes: found
                .as_ref()
                .map_or(region.range().len().max(values) as u64, |(_, tensor)| tensor.extent.len),
            is_negated_exp,
            range: region.range(),
        };
        self.declared.borrow_mut().tensors.push(plan);
        Reserved { region, found }
    }

    /// `names` are relative to this scope. Our own container has records in their place.
    pub fn experts(&self, layer: usize, shape: ExpertShape, names: ExpertNames) {
        self.declare_experts(layer, shape, names, false);
    }

    /// As [`Self::experts`], with a bias beside each of their matrices.
    pub fn biased_experts(&self, layer: usize, shape: ExpertShape, names: ExpertNames) {
        self.declare_experts(layer, shape, names, true);
    }

    fn declare_experts(&self, layer: usize, shape: ExpertShape, names: ExpertNames, biased: bool) {
        let names = match names {
            ExpertNames::Separate { gate, up, down } => ExpertNames::Separate {
                gate: self.name(&gate),
                up: self.name(&up),
                down: self.name(&down),
            },
            ExpertNames::Stacked { gate_up, down, interleaved } => ExpertNames::Stacked {
                gate_up: self.name(&gate_up),
                down: self.name(&down),
                interleaved,
            },
            ExpertNames::Transposed { gate_up, down } => {
                ExpertNames::Transposed { gate_up: self.name(&gate_up), down: self.name(&down) }
            }
            whole @ (ExpertNames::Stacks { .. } | ExpertNames::Records { .. }) => whole,
        };
        let names = self.gguf.map_or(names, |gguf| gguf.experts(layer));
        let ExpertShape { count, width, inner, activation } = shape;
        let (layer, count) = (layer as u32, u32::try_from(count).unwrap_or(u32::MAX));
        let mut experts = ExpertLayer {
            layer,
            count,
            width,
            inner,
            activation,
            names,
            encodings: [Encoding::Bf16; 3],
            biases: biased.then_some(Encoding::Bf16),
        };
        if let Some(checkpoint) = self.sources.map(|sources| sources.experts) {
            if let Some(packed) =
                checkpoint.manifest().and_then(|manifest| manifest.experts.get(&layer))
            {
                experts.names = ExpertNames::Records { tensor: packed.tensor.clone() };
                experts.encodings = packed.formats.map(Encoding::Packed);
            }
            // A failure here is reported when every expert is located.
            for (slice, encoding) in experts.slices(0).iter().flatten().zip(&mut experts.encodings)
            {
                *encoding = checkpoint.resolve(slice).map_or(*encoding, |stored| stored.encoding);
            }
            if biased {
                let bias =
                    experts.slices(0).and_then(|[gate, ..]| Bias::of(checkpoint, &gate).ok());
                experts.biases = Some(bias.map_or(Encoding::F32, |bias| bias.encoding()));
            }
        }
        if self.note(experts.validate()).is_some() {
            self.declared.borrow_mut().experts.push(experts);
        }
    }

    /// State that grows with the sequence.
    pub fn kv_cache(&self, shape: KvShape) -> KvId {
        let element = if self.exact { Element::F32 } else { shape.element };
        self.claims().state.in_layer(self.layer).add_kv_cache(KvShape { element, ..shape })
    }

    /// Puts `cache` where `other` lies on a card, so that one operation can read both.
    pub fn keep_beside(&self, cache: KvId, other: KvId) {
        self.claims().state.keep_beside(cache, other);
    }

    /// State of this many f32 values, which each step overwrites from `inputs` values a token.
    pub fn recurrent_state(&self, values: usize, inputs: usize) -> RecurrentId {
        self.claims().state.add_trial_values(inputs);
        self.claims().state.in_layer(self.layer).add_recurrent(values)
    }

    /// Counts an operation's own memory toward the RAM ceiling.
    pub fn workspace(&self, workspace: Workspace) {
        let mut declared = self.declared.borrow_mut();
        declared.workspace = declared.workspace.max(workspace);
    }

    pub fn attention_cost(&self) -> RefMut<'_, AttentionCost> {
        RefMut::map(self.claims(), |claims| &mut claims.attention)
    }

    fn claims(&self) -> RefMut<'_, Claims> {
        RefMut::map(self.declared.borrow_mut(), |all| {
            if self.draft { &mut all.draft } else { &mut all.main }
        })
    }

    fn reserve(&self, bytes: usize) -> Region {
        self.claims().arena.reserve(bytes)
    }

    fn note<T>(&self, result: Result<T>) -> Option<T> {
        result
            .map_err(|problem| self.declared.borrow_mut().problems.push(format!("{problem:#}")))
            .ok()
    }
}

fn find_tensor<'a>(
    checkpoint: &'a Checkpoint,
    name: &str,
    shape: &[usize],
    kind: TensorKind,
) -> Result<&'a Tensor> {
    let tensor = checkpoint.require(name)?;
    if !tensor.fits(shape) {
        checkpoint.shaped(name, shape)?;
    }
    let readable = match kind {
        TensorKind::Floats => is_float(tensor),
        TensorKind::Integers => matches!(tensor.dtype, Dtype::I64 | Dtype::I32),
        TensorKind::OnDisk => true,
    };
    ensure_readable(readable, name, tensor).map(|()| tensor)
}

fn is_float(tensor: &Tensor) -> bool {
    tensor.element().is_some() || tensor.blocks.is_some()
}

fn ensure_readable(readable: bool, name: &str, tensor: &Tensor) -> Result<()> {
    ensure!(readable, "tensor {name} cannot be {}", tensor.type_name().to_uppercase());
    Ok(())
}
