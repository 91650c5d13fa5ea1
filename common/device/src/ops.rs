//! The settings of a device's operations. They are plain data, so that any device can run them.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::batch::Batch;
use crate::gpu::memory::CardRows;
use crate::sequence::{KvId, RecurrentId};
use crate::tensor::Tensor;
use crate::weights::{Vector, Weight};

/// Attention's softmax is taken over runs of this many entries, which are then folded in order.
pub(crate) const SOFTMAX_RUN: usize = 128;

/// A function of each value on its own.
#[derive(Clone, Copy)]
pub enum Unary {
    Scale(f32),
    /// Keeps values within this distance of zero.
    Clamp(f32),
    /// `cap * tanh(x / cap)`
    SoftCap(f32),
    Sigmoid,
    Silu,
    /// GELU, and its approximation by `tanh`.
    Gelu,
    TanhGelu,
}

/// RMSNorm, or LayerNorm if it has a bias.
#[derive(Clone)]
pub struct Norm {
    /// Each run of this many values is normalised on its own, as heads are.
    pub group: usize,
    /// Leaves the values after the first group as they are.
    pub first_group_only: bool,
    pub epsilon: f32,
    /// A weight that is narrower than the row is repeated.
    pub weight: Option<Vector>,
    /// Multiplies by one more than the stored weight.
    pub plus_one: bool,
    /// With a bias, the mean is also taken off first.
    pub bias: Option<Vector>,
}

impl Norm {
    /// RMSNorm without a weight.
    pub fn rms(group: usize, epsilon: f32) -> Self {
        Self { group, first_group_only: false, epsilon, weight: None, plus_one: false, bias: None }
    }
}

/// Rotary position embedding (RoPE).
#[derive(Clone, PartialEq)]
pub struct Rope {
    /// The angle by which each pair of values turns from one position to the next.
    pub frequencies: Arc<[f32]>,
    /// Multiplies the cosines and sines. YaRN calls it the attention factor.
    pub magnitude: f32,
}

impl Rope {
    /// How many of a head's values are turned.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }
}

/// How many of RoPE's pairs follow each of a token's positions under M-RoPE: time, row and column.
#[derive(Clone, Copy, Debug, serde::Deserialize)]
pub struct Sections(pub [usize; 3]);

impl Sections {
    /// The positions take turns until each has its pairs, and time has all that are left.
    pub(crate) fn axis(self, pair: usize) -> usize {
        if pair / 3 < self.0[pair % 3] { pair % 3 } else { 0 }
    }
}

/// Which values RoPE turns, in each head of this width.
#[derive(Clone, Copy)]
pub enum Rotation {
    /// The leading ones, each of the first half paired with one of the second, as in GPT-NeoX.
    Halves { head_dim: usize },
    /// The leading ones, paired with their neighbours, as in GPT-J.
    FirstPairs { head_dim: usize },
    /// The trailing ones, paired with their neighbours.
    LastPairs { head_dim: usize },
    /// Turns back what `LastPairs` turned.
    UndoLastPairs { head_dim: usize },
}

#[derive(Clone, Copy)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    /// A query sees this many tokens, itself included.
    pub window: Option<usize>,
}

pub struct Attention {
    pub shape: AttentionShape,
    /// A cache in the layout for keys.
    pub keys: KvId,
    pub values: KvId,
    /// One score for each head, which takes a share of its softmax and adds nothing.
    pub sinks: Option<Vector>,
}

/// A learned bias on attention scores, by the distance from query to key.
#[derive(Clone, Copy)]
pub struct RelativeBias<'a> {
    /// Each profile gives a bias for every distance below `extent`.
    pub profiles: &'a Vector,
    pub extent: usize,
    /// For each token and head, the weight of each profile.
    pub profile_weights: &'a Tensor,
    pub log_scaling: Option<LogScaling>,
}

/// Past `floor` tokens, scores are multiplied by `1 + rate * ln(tokens / floor)`.
#[derive(Clone, Copy)]
pub struct LogScaling {
    pub floor: f64,
    pub rate: f64,
}

impl LogScaling {
    pub(crate) fn factor(self, tokens: usize) -> f32 {
        (1.0 + self.rate * libm::log((tokens as f64 / self.floor).max(1.0))) as f32
    }
}

/// Attention over any list of cache entries, each of which holds both a key and a value.
pub struct SparseAttention {
    pub heads: usize,
    /// The cache's heads, each of which serves an equal share of the query heads.
    pub kv_heads: usize,
    /// Where the key lies in an entry. The value may overlap it.
    pub key: Range<usize>,
    pub value: Range<usize>,
    pub scale: f32,
    /// One score for each head, which takes a share of its softmax and adds nothing.
    pub sinks: Option<Vector>,
}

/// Multi-head latent attention (MLA), absorbed: the cache holds one latent for all heads, queries
/// are moved into its space, and only the attended sum is expanded to values.
pub struct LatentAttention {
    pub attention: SparseAttention,
    /// Each head's matrix from the latent to its key, transposed.
    pub key_up: Vec<Weight>,
    pub value_up: Vec<Weight>,
}

/// The entries of a KV cache that each token attends to.
#[derive(Clone, Copy)]
pub enum KvView<'a> {
    /// The latest tokens, the query's own included.
    Window { cache: KvId, tokens: usize },
    /// The tokens of the selected groups, in a cache with an entry for each token.
    Tokens { cache: KvId, selection: &'a Selection },
    /// The selected groups, in a cache with an entry for each group.
    Groups { cache: KvId, selection: &'a Selection },
}

impl<'a> KvView<'a> {
    pub(crate) fn cache(&self) -> KvId {
        let (Self::Window { cache, .. } | Self::Tokens { cache, .. } | Self::Groups { cache, .. }) =
            *self;
        cache
    }

    pub(crate) fn selection(&self) -> Option<&'a Selection> {
        match *self {
            Self::Window { .. } => None,
            Self::Tokens { selection, .. } | Self::Groups { selection, .. } => Some(selection),
        }
    }

    /// The same view through another selection, if it has one.
    pub(crate) fn with(self, other: Option<&'a Selection>) -> Self {
        match (self, other) {
            (Self::Tokens { cache, .. }, Some(selection)) => Self::Tokens { cache, selection },
            (Self::Groups { cache, .. }, Some(selection)) => Self::Groups { cache, selection },
            _ => self,
        }
    }
}

/// Ranks an indexer's keys by the sum over heads of `weight * relu(query . key)`.
#[derive(Clone, Copy)]
pub struct TopK {
    /// A cache in the layout for keys.
    pub keys: KvId,
    /// How many tokens share a key.
    pub group: usize,
    /// How many keys are selected.
    pub budget: usize,
    /// Hides the tokens after the last whole group, which are otherwise always attended to.
    pub drops_tail: bool,
}

impl TopK {
    /// The selection, if every key fits the budget, so that no query need be computed.
    pub fn trivial(&self, batch: &Batch) -> Option<Selection> {
        let fits = batch.positions.iter().all(|last| (last + 1) / self.group <= self.budget);
        fits.then(|| Selection {
            group: self.group,
            drops_tail: self.drops_tail,
            ..Selection::default()
        })
    }
}

/// A coarse choice among an indexer's keys: the `count` blocks of `size` with the best ones. The
/// newest block is always among them, and the others hold at least the indexer's budget.
#[derive(Clone, Copy)]
pub struct Blocks {
    pub size: usize,
    pub count: usize,
}

impl Blocks {
    pub(crate) fn leave_out_some(self, keys: usize) -> bool {
        keys.div_ceil(self.size) > self.count
    }
}

/// The keys that an indexer may choose.
pub enum Candidates<'a> {
    All,
    /// All of them, and it also lists its best blocks for later indexers.
    Nominate(Blocks, &'a mut Selection),
    /// Those in the blocks that were nominated.
    Within(Blocks, &'a Selection),
}

impl Candidates<'_> {
    /// The size of the blocks that a row is kept to, and their numbers, if the host has them.
    pub(crate) fn of_row(&self, row: usize) -> Option<(usize, &[u32])> {
        let Self::Within(blocks, nominees) = self else { return None };
        Some((blocks.size, nominees.rows.get(row)?.as_deref()?))
    }

    pub(crate) fn to_nominate(&self) -> Option<Blocks> {
        if let Self::Nominate(blocks, _) = self { Some(*blocks) } else { None }
    }

    pub(crate) fn nominate(self, nominees: Selection) {
        if let Self::Nominate(_, out) = self {
            *out = nominees;
        }
    }
}

/// For each row, the groups of tokens that it attends to. The default is every token.
#[derive(Default)]
pub struct Selection {
    /// A row has no list where everything fits the budget.
    pub(crate) rows: Vec<Option<Vec<u32>>>,
    pub(crate) group: usize,
    pub(crate) drops_tail: bool,
    pub(crate) card: OnceLock<CardSelection>,
}

/// A selection on a card, with a full row for every token.
pub(crate) struct CardSelection {
    pub lists: CardRows,
    /// Which rows have a list. This is empty if the host has the lists too.
    pub listed: Vec<bool>,
}

#[derive(Clone, Copy)]
pub struct PoolShape {
    /// How many consecutive tokens make an entry.
    pub group: usize,
    /// The width of an entry.
    pub width: usize,
    /// A token then brings twice the width: a half for the next group's entry, then one for its own.
    pub overlapping: bool,
}

impl PoolShape {
    /// The width of one token's values, and of its gates.
    pub fn input_width(self) -> usize {
        (1 + usize::from(self.overlapping)) * self.width
    }

    /// How many of the latest tokens an entry is made from.
    pub(crate) fn reach(self) -> usize {
        (1 + usize::from(self.overlapping)) * self.group
    }

    pub fn state_values(self) -> usize {
        self.reach() * 2 * self.input_width()
    }
}

/// Each channel of an entry is a mean of its tokens' values, weighted by a softmax of their gates.
#[derive(Clone)]
pub struct Pooling {
    pub shape: PoolShape,
    /// Added to the gates, by place in the group.
    pub position_bias: Option<Vector>,
    /// The values and gates of the latest tokens, each at its position modulo their count.
    pub recent: RecurrentId,
}

/// What becomes of a convolved value.
#[derive(Clone, Copy)]
pub enum ConvOutput {
    Silu,
    AddInput,
}

#[derive(Clone, Copy)]
pub struct ConvShape {
    pub taps: usize,
    /// How many tokens lie from one tap to the next.
    pub dilation: usize,
    pub output: ConvOutput,
}

impl ConvShape {
    /// How many past inputs are kept.
    pub fn reach(self) -> usize {
        ((self.taps - 1) * self.dilation).max(1)
    }
}

/// A short causal convolution over time, each channel on its own.
#[derive(Clone)]
pub struct Conv1d {
    pub shape: ConvShape,
    /// Each channel's taps, oldest first.
    pub weights: Vector,
    /// The latest inputs, each in the row of its position modulo their count.
    pub history: RecurrentId,
}

#[derive(Clone, Copy)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl DeltaShape {
    /// A head's state is kept in strips of this many value columns, whose sums fit in registers.
    pub(crate) const STRIP: usize = 32;
    /// This is added to the squared length of a query or key.
    pub(crate) const LENGTH_EPSILON: f32 = 1e-6;

    pub fn key_width(self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn value_width(self) -> usize {
        self.value_heads * self.value_dim
    }

    pub fn state_values(self) -> usize {
        self.value_heads * self.key_dim * self.value_dim.next_multiple_of(Self::STRIP)
    }
}

/// The way from a projection to the share of a recurrent state that is kept.
#[derive(Clone)]
pub struct Decay {
    /// One logarithm for each head, and perhaps padding.
    pub rates: Vector,
    /// One number for each head, or for each of its key channels.
    pub bias: Vector,
    /// The least logarithm of a decay, approached through a sigmoid. Without it, a softplus is used.
    pub lower_bound: Option<f32>,
}

/// The gated delta rule, the recurrence of both DeltaNet and KDA. For each head and token, with
/// queries and keys of unit length:
///
/// ```text
/// S = diag(decay) S;   S += beta k (v - S'k)';   output = S'q / sqrt(key_dim)
/// ```
#[derive(Clone)]
pub struct DeltaRule {
    pub shape: DeltaShape,
    pub decay: Decay,
    pub state: RecurrentId,
}

/// Each token's projections, with the heads side by side.
pub struct DeltaInput {
    pub queries: Tensor,
    pub keys: Tensor,
    pub values: Tensor,
    pub decay_logits: Tensor,
    pub beta_logits: Tensor,
}

#[derive(Clone, Copy)]
pub struct HyperShape {
    pub streams: usize,
    pub sinkhorn_iterations: usize,
    pub gain_epsilon: f32,
    pub norm_epsilon: f32,
}

/// The gains of a manifold-constrained hyper-connection (mHC). A token has one for each stream to
/// read it, one to write it, and then a doubly stochastic matrix that mixes the streams.
pub struct HyperGains {
    pub shape: HyperShape,
    pub bias: Vector,
    /// One number for each of the three kinds of gain.
    pub scales: Vector,
}

/// A residual's score is the dot product of a learned query with its RMSNorm.
pub struct ResidualAttention {
    pub key_norm_weight: Vector,
    pub query: Vector,
    pub epsilon: f32,
}
