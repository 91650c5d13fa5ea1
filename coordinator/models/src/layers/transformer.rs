//! The frame that every family fills in: an embedding, blocks of a mixer and a feed-forward part,
//! and a head.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;
use coli_kernels::{Rows, vector};
use serde::Deserialize;

use super::indexer::Selection;
use super::mlp::Mlp;
use super::moe::{Moe, Waiting};
use super::ngram::{Lookup, NgramMemory};
use super::norm::RmsNorm;
use super::residual::{Connection, Stream};
use super::rope::{Angles, Rope};
use crate::model::{Batch, Compute, Dimensions, Family, Linear, Role, Routed, Routes, Scope};

/// The config fields that every family has.
#[derive(Deserialize)]
pub struct Frame {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub max_position_embeddings: Option<usize>,
    #[serde(default)]
    pub tie_word_embeddings: bool,
}

/// The part of a block in which tokens see earlier ones: attention or a recurrence.
pub trait Mixer: Send + Sync {
    fn forward(
        &self,
        compute: Compute,
        input: &Rows,
        batch: &mut Batch,
        shared: &mut Shared,
    ) -> Rows;

    /// The most f32 values that it holds for each token.
    fn scratch_values(&self) -> usize;
}

/// What the mixers of one step pass on to each other.
#[derive(Default)]
pub struct Shared {
    angles: Vec<(Rope, Arc<Angles>)>,
    /// Of the latest layer with an indexer.
    pub selection: Selection,
}

impl Shared {
    pub fn angles(&mut self, compute: Compute, rope: &Rope, batch: &Batch) -> Arc<Angles> {
        if let Some((_, angles)) = self.angles.iter().find(|(known, _)| known == rope) {
            return Arc::clone(angles);
        }
        let angles = Arc::new(rope.angles(compute, batch.positions));
        self.angles.push((rope.clone(), Arc::clone(&angles)));
        angles
    }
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
    /// Adds to the stream before anything reads it.
    pub memory: Option<NgramMemory>,
    pub mixer_connection: Box<dyn Connection>,
    pub mixer: Box<dyn Mixer>,
    pub feed_forward_connection: Box<dyn Connection>,
    pub feed_forward: FeedForward,
}

impl Block {
    /// The connections are the mixer's and the feed-forward part's.
    pub fn new<C: Connection + 'static>(
        [first, second]: [C; 2],
        mixer: Box<dyn Mixer>,
        feed_forward: impl Into<FeedForward>,
    ) -> Self {
        Self {
            memory: None,
            mixer_connection: Box::new(first),
            mixer,
            feed_forward_connection: Box::new(second),
            feed_forward: feed_forward.into(),
        }
    }

    fn moe(&self) -> Option<&Moe> {
        match &self.feed_forward {
            FeedForward::Dense(_) => None,
            FeedForward::Sparse(moe) => Some(moe),
        }
    }

    fn scratch_values(&self, hidden: usize) -> usize {
        let feed_forward = match &self.feed_forward {
            FeedForward::Dense(mlp) => mlp.scratch_values(),
            FeedForward::Sparse(moe) => moe.scratch_values(hidden),
        };
        let memory = self.memory.as_ref().map_or(0, NgramMemory::scratch_values);
        self.feed_forward_connection.scratch_values()
            + self.mixer.scratch_values().max(feed_forward).max(memory)
    }
}

/// The way from tokens to the first block, and from the last to logits.
pub struct Ends {
    pub embedding: Linear,
    pub embedding_norm: Option<RmsNorm>,
    pub embedding_scale: f32,
    /// In a draft layer.
    pub join: Option<Join>,
    /// Copies of the embedding that the stream starts as.
    pub streams: usize,
    /// Only reads.
    pub exit: Box<dyn Connection>,
    pub head: Linear,
    pub logit_divisor: f32,
}

/// Makes a draft layer's input from a token's embedding and the model's state before that token.
pub struct Join {
    pub state_norm: RmsNorm,
    /// Reads the embedding, and then the state.
    pub projection: Linear,
}

impl Join {
    fn forward(&self, compute: Compute, embedded: &Rows, states: &Rows) -> Rows {
        let states = self.state_norm.forward(compute, states);
        let pairs: Vec<_> = embedded.iter().zip(states.iter()).flat_map(<[_; 2]>::from).collect();
        self.projection.forward(compute, &Rows::from_values(2 * states.width(), pairs.concat()))
    }
}

impl Ends {
    /// The matrices `embedding` and `head`, unless the config ties them.
    pub fn new(
        frame: &Frame,
        (scope, embedding): (&Scope, &str),
        (head_scope, head): (&Scope, &str),
        exit: impl Connection + 'static,
    ) -> Self {
        let (vocab, hidden) = (frame.vocab_size, frame.hidden_size);
        if frame.tie_word_embeddings {
            head_scope.at(head).skip("weight");
            let both = scope.linear(embedding, vocab, hidden, Role::Sensitive);
            return Self::of(both.clone(), both, exit);
        }
        let embedding = scope.linear(embedding, vocab, hidden, Role::Embedding);
        Self::of(embedding, head_scope.linear(head, vocab, hidden, Role::Sensitive), exit)
    }

    pub fn of(embedding: Linear, head: Linear, exit: impl Connection + 'static) -> Self {
        Self {
            embedding,
            embedding_norm: None,
            embedding_scale: 1.0,
            join: None,
            streams: 1,
            exit: Box::new(exit),
            head,
            logit_divisor: 1.0,
        }
    }
}

pub struct Transformer {
    dimensions: Dimensions,
    ends: Ends,
    blocks: Vec<Block>,
}

pub struct Pass {
    stream: Stream,
    shared: Shared,
    /// Of the blocks with a memory that are still to come.
    lookups: VecDeque<Lookup>,
    /// Of the block whose experts are running.
    gains: Rows,
    waiting: Waiting,
}

impl Transformer {
    pub fn new(frame: &Frame, ends: Ends, blocks: Vec<Block>) -> Result<Self> {
        let hidden = frame.hidden_size;
        let Some(max_context) = frame.max_position_embeddings else {
            anyhow::bail!("config.json lacks max_position_embeddings; restore the publisher's");
        };
        let experts_per_token = blocks.iter().flat_map(Block::moe).map(|moe| moe.router.top_k());
        let Some(experts_per_token) = experts_per_token.max() else {
            anyhow::bail!("config.json describes no layer with experts; restore the publisher's");
        };
        let of_blocks = blocks.iter().map(|block| block.scratch_values(hidden)).max();
        let dimensions = Dimensions {
            layers: blocks.len(),
            hidden,
            vocab: frame.vocab_size,
            max_context,
            experts_per_token,
            scratch_values: (ends.streams + 3) * hidden + of_blocks.unwrap_or(0),
        };
        Ok(Self { dimensions, ends, blocks })
    }
}

impl Family for Transformer {
    type Pass = Pass;

    fn dimensions(&self) -> Dimensions {
        self.dimensions
    }

    fn embed(&self, compute: Compute, batch: &mut Batch) -> Result<Pass> {
        let memories = self.blocks.iter().flat_map(|block| &block.memory);
        let lookups = memories.map(|memory| memory.start_lookup(batch)).collect();
        let mut embedded = self.ends.embedding.lookup(compute, batch.tokens);
        if let Some(norm) = &self.ends.embedding_norm {
            norm.apply_all(compute, &mut embedded);
        }
        vector::scale(embedded.values_mut(), self.ends.embedding_scale);
        if let Some(join) = &self.ends.join {
            embedded = join.forward(compute, &embedded, batch.states);
        }
        Ok(Pass {
            stream: Stream::new(embedded, self.ends.streams),
            shared: Shared::default(),
            lookups,
            gains: Rows::default(),
            waiting: Waiting::default(),
        })
    }

    fn route(
        &self,
        compute: Compute,
        layer: usize,
        pass: &mut Pass,
        batch: &mut Batch,
    ) -> Result<Option<Routed>> {
        let (block, stream) = (&self.blocks[layer], &mut pass.stream);
        if let Some(memory) = &block.memory {
            let lookup = pass.lookups.pop_front().expect("each memory has started one lookup");
            memory.add_to(compute, lookup, &mut stream.rows, batch)?;
        }
        let (input, gains) = block.mixer_connection.read(compute, stream);
        let mixed = block.mixer.forward(compute, &input, batch, &mut pass.shared);
        drop(input);
        block.mixer_connection.write(compute, stream, batch, &gains, mixed);

        let (input, gains) = block.feed_forward_connection.read(compute, stream);
        match &block.feed_forward {
            FeedForward::Dense(mlp) => {
                let output = mlp.forward(compute, &input);
                block.feed_forward_connection.write(compute, stream, batch, &gains, output);
                Ok(None)
            }
            FeedForward::Sparse(moe) => {
                let (routed, waiting) = moe.route(compute, input, batch.tokens)?;
                (pass.gains, pass.waiting) = (gains, waiting);
                Ok(Some(routed))
            }
        }
    }

    fn guess(&self, compute: Compute, layer: usize, pass: &Pass, batch: &Batch) -> Option<Routes> {
        let (block, moe) = (&self.blocks[layer], self.blocks[layer].moe()?);
        let (input, _) = block.feed_forward_connection.read(compute, &pass.stream);
        moe.guess(compute, &input, batch.tokens)
    }

    fn overlap(&self, compute: Compute, layer: usize, pass: &mut Pass, input: &Rows) {
        if let Some(moe) = self.blocks[layer].moe() {
            moe.run_shared(compute, &mut pass.waiting, input);
        }
    }

    fn merge(
        &self,
        compute: Compute,
        layer: usize,
        pass: &mut Pass,
        batch: &mut Batch,
        routed: Rows,
    ) {
        let block = &self.blocks[layer];
        let moe = block.moe().expect("only a layer with experts routes");
        let output = moe.merge(compute, std::mem::take(&mut pass.waiting), routed);
        block.feed_forward_connection.write(compute, &mut pass.stream, batch, &pass.gains, output);
    }

    fn logits(&self, compute: Compute, pass: &Pass, rows: &[usize]) -> Rows {
        let (hidden, _) = self.ends.exit.read(compute, &pass.stream.select(rows));
        let mut logits = self.ends.head.forward(compute, &hidden);
        if self.ends.logit_divisor != 1.0 {
            logits.update(compute.thread_pool, |_, row| {
                vector::scale(row, 1.0 / self.ends.logit_divisor)
            });
        }
        logits
    }

    fn final_states(&self, compute: Compute, pass: &Pass) -> Rows {
        self.ends.exit.read(compute, &pass.stream).0
    }
}
