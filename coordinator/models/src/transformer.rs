//! What every family builds: an embedding, blocks of a mixer and a feed-forward part, and a head.
//!
//! The engine calls a forward pass in stages, since it runs the routed experts itself and may pause
//! at any layer.

use std::collections::VecDeque;
use std::mem::take;
use std::ops::Range;

use anyhow::{Context as _, Result};
use coli_device::ops::{Norm, Unary};
use coli_device::{Batch, Cpu, Device, ExpertInput, Readout, Tensor, Weight};
use coli_kernels::{Form, Rows};

use crate::config::BaseConfig;
use crate::image_tokens::BatchImages;
use crate::layers::draft_input::DraftInput;
use crate::layers::mixer::{Carried, Context, Mixer};
use crate::layers::mlp::Mlp;
use crate::layers::moe::{Moe, Projections};
use crate::layers::ngram::{Lookup, NgramMemory};
use crate::layers::residual::{Branch, Connection, Stream};
use crate::layers::router::{Route, RouterLogits};
use crate::quant::Role;
use crate::scope::Scope;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimensions {
    /// Draft layers are not counted.
    pub layers: usize,
    pub hidden: usize,
    /// The width of the logits; every token id is below it.
    pub vocab: usize,
    pub max_context: usize,
    pub experts_per_token: usize,
    /// The most f32 values that a step holds for each token, apart from the routed experts' work.
    pub scratch_values: usize,
}

pub enum FeedForward {
    Dense(Box<Mlp>),
    Sparse(Box<Moe>),
}

impl From<Mlp> for FeedForward {
    fn from(mlp: Mlp) -> Self {
        Self::Dense(Box::new(mlp))
    }
}

impl From<Moe> for FeedForward {
    fn from(moe: Moe) -> Self {
        Self::Sparse(Box::new(moe))
    }
}

pub struct Block {
    /// This adds to the stream before anything reads it.
    pub memory: Option<NgramMemory>,
    mixer_connection: Box<dyn Connection>,
    mixer: Box<dyn Mixer>,
    feed_forward_connection: Box<dyn Connection>,
    feed_forward: FeedForward,
}

impl Block {
    pub fn new(
        mixer_connection: impl Connection + 'static,
        mixer: Box<dyn Mixer>,
        feed_forward_connection: impl Connection + 'static,
        feed_forward: impl Into<FeedForward>,
    ) -> Self {
        Self {
            memory: None,
            mixer_connection: Box::new(mixer_connection),
            mixer,
            feed_forward_connection: Box::new(feed_forward_connection),
            feed_forward: feed_forward.into(),
        }
    }

    fn moe(&self) -> Option<&Moe> {
        match &self.feed_forward {
            FeedForward::Dense(_) => None,
            FeedForward::Sparse(moe) => Some(moe),
        }
    }

    fn scratch_values(&self) -> usize {
        let feed_forward = match &self.feed_forward {
            FeedForward::Dense(mlp) => mlp.scratch_values(),
            FeedForward::Sparse(moe) => moe.scratch_values(),
        };
        let memory = self.memory.as_ref().map_or(0, NgramMemory::scratch_values);
        self.feed_forward_connection.scratch_values()
            + self.mixer.scratch_values().max(feed_forward).max(memory)
    }
}

/// The way from tokens to the first block, and from the last to logits.
pub struct EmbeddingAndHead {
    pub embedding: Weight,
    pub embedding_norm: Option<Norm>,
    pub embedding_scale: f32,
    pub draft_input: Option<DraftInput>,
    /// The residual stream starts as this many copies of the embedding.
    pub streams: usize,
    /// A drafter goes on from all of the streams, and not from what the head reads.
    pub passes_streams: bool,
    /// The final norm, as a connection that is only read.
    pub exit: Box<dyn Connection>,
    pub head: Weight,
    pub logit_divisor: f32,
    /// The soft cap on the logits.
    pub logit_cap: Option<f32>,
}

impl EmbeddingAndHead {
    /// The matrices `weight` in the scopes `embedding` and `head`, unless the config ties them.
    pub fn new(
        config: &BaseConfig,
        embedding: &Scope,
        head: &Scope,
        exit: impl Connection + 'static,
    ) -> Self {
        let table = |scope: &Scope, role| {
            scope.matrix(scope.slice("weight", config.vocab_size, config.hidden_size), role)
        };
        if config.tie_word_embeddings {
            head.skip("weight");
            let both = table(embedding, Role::Sensitive);
            return Self::of(both.clone(), both, exit);
        }
        Self::of(table(embedding, Role::Embedding), table(head, Role::Sensitive), exit)
    }

    /// A drafter: one more block between this embedding and this head.
    pub fn drafter(
        &self,
        config: &BaseConfig,
        input: DraftInput,
        block: Block,
        exit: impl Connection + 'static,
    ) -> Result<Transformer> {
        let ends = Self {
            draft_input: Some(input),
            streams: if self.passes_streams { self.streams } else { 1 },
            passes_streams: self.passes_streams,
            ..Self::of(self.embedding.clone(), self.head.clone(), exit)
        };
        Transformer::new(config, ends, vec![block])
    }

    pub fn of(embedding: Weight, head: Weight, exit: impl Connection + 'static) -> Self {
        Self {
            embedding,
            embedding_norm: None,
            embedding_scale: 1.0,
            draft_input: None,
            streams: 1,
            passes_streams: false,
            exit: Box::new(exit),
            head,
            logit_divisor: 1.0,
            logit_cap: None,
        }
    }
}

pub struct Transformer {
    pub dimensions: Dimensions,
    ends: EmbeddingAndHead,
    blocks: Vec<Block>,
}

/// What a step carries from layer to layer.
pub struct ForwardPass {
    stream: Stream,
    carried: Carried,
    /// The reads of the n-gram memories that are still to come.
    lookups: VecDeque<Lookup>,
    /// The input and gains of the layer whose routed experts are running.
    branch: Branch,
    started_shared: Vec<Tensor>,
    shared_experts: Option<Tensor>,
}

impl ForwardPass {
    /// Takes all of it off a device, so that it can go on on the CPU.
    pub fn hand_to_cpu(&mut self, device: &dyn Device) -> Result<()> {
        let Self { stream: Stream { hidden, finished }, carried, branch, shared_experts, .. } =
            self;
        device.hand_to_cpu(Vec::new(), &mut carried.candidates)?;
        let (angles, selection) = carried.parts();
        let own = [hidden, &mut branch.input, &mut branch.gains]
            .into_iter()
            .chain(finished)
            .chain(shared_experts);
        device.hand_to_cpu(own.chain(angles).collect(), selection)
    }
}

/// What the engine wants of a layer with routed experts.
#[derive(Clone, Copy)]
pub struct Wanted {
    /// The form of the experts' input.
    pub form: Form,
    /// Whether to predict the next layer's routes too.
    pub predicts: bool,
    /// Whether the shared experts may start with the router, since there is no wait for them to fill.
    pub starts_shared: bool,
}

/// A layer that has run as far as its routed experts.
pub struct Started<'a> {
    pub logits: RouterLogits<'a>,
    /// The next layer's router, applied to the stream as it is.
    pub predicted: Option<RouterLogits<'a>>,
    pub input: ExpertInput,
}

pub struct HeadOutput {
    pub logits: Rows,
    /// Every row's final state. A drafter goes on from these.
    pub states: Rows,
}

impl Transformer {
    pub(crate) fn embedding(&self) -> &Weight {
        &self.ends.embedding
    }

    pub(crate) fn new(
        config: &BaseConfig,
        ends: EmbeddingAndHead,
        blocks: Vec<Block>,
    ) -> Result<Self> {
        let routed = blocks.iter().flat_map(Block::moe).map(|moe| moe.router.top_k()).max();
        let of_blocks = blocks.iter().map(Block::scratch_values).max().unwrap_or(0);
        let dimensions = Dimensions {
            layers: blocks.len(),
            hidden: config.hidden_size,
            vocab: config.vocab_size,
            max_context: config
                .max_position_embeddings
                .context("config.json lacks max_position_embeddings; restore the publisher's")?,
            experts_per_token: routed
                .context("config.json describes no layer with experts; restore the publisher's")?,
            scratch_values: (ends.streams + 3) * config.hidden_size + of_blocks,
        };
        Ok(Self { dimensions, ends, blocks })
    }

    /// The width of a final state.
    pub fn state_width(&self) -> usize {
        self.dimensions.hidden * if self.ends.passes_streams { self.ends.streams } else { 1 }
    }

    /// Starts a pass. A drafter is given `states`, the model's final state before each token.
    pub fn embed(
        &self,
        device: &dyn Device,
        batch: &Batch,
        states: Rows,
        images: Option<BatchImages>,
    ) -> ForwardPass {
        let image_tokens = images.as_ref().map(|images| images.tokens);
        let memories = self.blocks.iter().flat_map(|block| &block.memory);
        let lookups = memories.map(|memory| memory.start_lookup(batch, image_tokens)).collect();
        let mut hidden = device.embed(&self.ends.embedding, batch.tokens);
        images.iter().for_each(|images| images.replace_embeddings(device, &mut hidden));
        self.ends.embedding_norm.iter().for_each(|norm| device.norm(norm, &mut hidden));
        device.map(Unary::Scale(self.ends.embedding_scale), &mut hidden);
        if let Some(input) = &self.ends.draft_input {
            hidden = input.forward(device, hidden, device.write(states));
        } else if self.ends.streams > 1 {
            hidden = device.concat(&vec![&hidden; self.ends.streams], 1);
        }
        let mut carried = Carried::default();
        carried.mrope = image_tokens.and_then(|tokens| tokens.sections);
        ForwardPass {
            stream: Stream { hidden, finished: Vec::new() },
            carried,
            lookups,
            branch: Tensor::default().into(),
            started_shared: Vec::new(),
            shared_experts: None,
        }
    }

    /// Runs a layer as far as its routed experts, with one wait for the device, or else to its end.
    /// If nothing is `wanted` of its experts, it stops once its caches are written.
    pub fn start_layer(
        &self,
        device: &dyn Device,
        layer: usize,
        pass: &mut ForwardPass,
        batch: &mut Batch,
        wanted: Option<Wanted>,
    ) -> Result<Option<Started<'_>>> {
        let (block, stream) = (&self.blocks[layer], &mut pass.stream);
        let ctx = &mut Context { device, batch, carried: &mut pass.carried };
        if let Some(memory) = &block.memory {
            let lookup = pass.lookups.pop_front().expect("each memory has started one lookup");
            memory.add_to(ctx, lookup, &mut stream.hidden)?;
        }
        let Branch { input, gains } = block.mixer_connection.read(device, stream);
        let mixed = block.mixer.forward(ctx, &input);
        drop(input);
        block.mixer_connection.write(ctx, stream, &gains, mixed);

        let branch = block.feed_forward_connection.read(device, stream);
        match &block.feed_forward {
            FeedForward::Dense(mlp) => {
                let output = mlp.forward(device, &branch.input);
                block.feed_forward_connection.write(ctx, stream, &branch.gains, output);
                Ok(None)
            }
            FeedForward::Sparse(moe) => {
                pass.branch = branch;
                wanted.map(|wanted| self.route(device, layer, moe, pass, batch, wanted)).transpose()
            }
        }
    }

    fn route<'a>(
        &'a self,
        device: &dyn Device,
        layer: usize,
        moe: &'a Moe,
        pass: &mut ForwardPass,
        batch: &Batch,
        wanted: Wanted,
    ) -> Result<Started<'a>> {
        let (next, x) =
            (self.blocks.get(layer + 1).filter(|_| wanted.predicts), &pass.branch.input);
        let next =
            next.and_then(|block| Some((&block.feed_forward_connection, &block.moe()?.router)));
        let ahead = next.map(|(connection, _)| connection.read(device, &pass.stream).input);
        let ahead = next.map(|(_, router)| router).zip(ahead.as_ref());
        let Projections { logits, routed_input, shared } =
            moe.project(device, x, ahead, wanted.starts_shared);
        let Readout { mut tensors, input } =
            device.read_all(logits, Some((routed_input.as_ref().unwrap_or(x), wanted.form)))?;
        pass.started_shared = shared;
        let predicted =
            next.and_then(|(_, router)| router.logits(tensors.pop()?, batch.tokens).ok());
        let input = input.context("the device gave no input for the experts")?;
        Ok(Started {
            logits: moe.router.logits(tensors.remove(0), batch.tokens)?,
            predicted,
            input,
        })
    }

    fn moe(&self, layer: usize) -> &Moe {
        self.blocks[layer].moe().expect("only a layer with experts has routes")
    }

    /// Does the part of a started layer that can overlap its routed experts.
    pub fn run_shared_experts(
        &self,
        device: &dyn Device,
        layer: usize,
        pass: &mut ForwardPass,
        routes: &[Route],
    ) {
        let (input, started) = (take(&mut pass.branch.input), take(&mut pass.started_shared));
        pass.shared_experts = self.moe(layer).run_shared(device, &input, started, routes);
    }

    /// Finishes a layer with the weighted sum of its routed experts.
    pub fn finish_layer(
        &self,
        device: &dyn Device,
        layer: usize,
        pass: &mut ForwardPass,
        batch: &mut Batch,
        routed: Tensor,
    ) {
        let output = self.moe(layer).merge(device, routed, pass.shared_experts.take());
        let ctx = &mut Context { device, batch, carried: &mut pass.carried };
        let connection = &self.blocks[layer].feed_forward_connection;
        connection.write(ctx, &mut pass.stream, &take(&mut pass.branch.gains), output);
    }

    pub fn has_head_on_card(&self) -> bool {
        self.ends.head.region.is_on_card()
    }

    /// The products of final `states` with some runs of the head's rows. The head must be in RAM.
    pub fn partial_head(&self, cpu: &Cpu, states: Rows, runs: &[Range<usize>]) -> Vec<Rows> {
        let mut hidden = cpu.write(states);
        if self.ends.passes_streams {
            hidden = self.ends.exit.read(cpu, &Stream { hidden, finished: Vec::new() }).input;
        }
        cpu.matmul_rows(&self.ends.head, runs, &hidden)
    }

    /// The logits of these rows, and every row's final state if that is wanted, in one wait.
    pub fn head(
        &self,
        device: &dyn Device,
        pass: &ForwardPass,
        rows: &[usize],
        with_states: bool,
    ) -> Result<HeadOutput> {
        let logits = (!rows.is_empty()).then(|| {
            let select = |all| device.select_rows(all, rows);
            let Stream { hidden, finished } = &pass.stream;
            let stream =
                Stream { hidden: select(hidden), finished: finished.iter().map(select).collect() };
            let mut logits =
                device.linear(&self.ends.head, &self.ends.exit.read(device, &stream).input);
            if self.ends.logit_divisor != 1.0 {
                device.map(Unary::Scale(1.0 / self.ends.logit_divisor), &mut logits);
            }
            self.ends
                .logit_cap
                .iter()
                .for_each(|&cap| device.map(Unary::SoftCap(cap), &mut logits));
            logits
        });
        let states = with_states.then(|| match self.ends.passes_streams {
            true => device.copy(&pass.stream.hidden),
            false => self.ends.exit.read(device, &pass.stream).input,
        });
        let mut both =
            device.read_all([logits, states].map(Option::unwrap_or_default).into(), None)?.tensors;
        Ok(HeadOutput { logits: both.remove(0), states: both.remove(0) })
    }
}
