//! Recording attention and indexers over caches whose pages are on the card.

use std::ops::Range;

use super::card::Recording;
use super::codes::{NONE, Number, Opcode, View, words};
use super::instructions::instruction;
use super::kernel::Kernel;
use super::memory::{Block, CardRows};
use super::schedule::{Access, Job};
use crate::kv_cache::KvShape;
use crate::ops::{Blocks, SOFTMAX_RUN as RUN, TopK};

/// The queries that one workgroup takes.
const QUERIES: usize = 8;
/// With fewer workgroups than this, each run gets its own, so that a large card has work.
const ENOUGH_GROUPS: usize = 512;
/// A token sees at most this many views.
pub const MAX_VIEWS: usize = 2;

/// What is the same for all sequences of a batch.
pub struct Attend<'a> {
    pub bank: usize,
    pub cache: KvShape,
    pub heads: usize,
    pub key_width: usize,
    pub value: Range<usize>,
    /// Attention scales either its queries or its scores, and the other is 1.
    pub query_scale: f32,
    pub score_scale: f32,
    pub sinks: Option<&'a CardRows>,
    pub bias: Option<Bias>,
}

pub struct Bias {
    pub profiles: CardRows,
    pub extent: usize,
    pub weights: CardRows,
    pub factors: Option<CardRows>,
}

/// One sequence's rows of the queries, and what they see.
pub struct Seen<'a> {
    pub rows: Range<usize>,
    pub first_position: usize,
    pub views: Vec<CardView<'a>>,
}

pub struct CardView<'a> {
    pub kind: View,
    pub keys: &'a Block,
    pub values: &'a Block,
    /// The tokens in a window, or in a group.
    pub size: usize,
    /// The lists of these rows, and the tokens in one of their groups.
    pub selection: Option<(CardRows, usize)>,
}

impl CardView<'_> {
    /// No list is longer than this, up to a token that is the last of `tokens`.
    fn longest(&self, tokens: usize) -> usize {
        let most = self.selection.as_ref().map_or(usize::MAX, |(lists, _)| lists.width);
        match self.kind {
            View::Causal => tokens,
            View::Window => tokens.min(self.size),
            View::Groups => (tokens / self.size).min(most),
            _ => tokens.min(most.saturating_add(1).saturating_mul(self.size) - 1),
        }
    }

    fn words(&self) -> [u32; 7] {
        let (lists, budget, group) = match &self.selection {
            Some((lists, group)) => (lists.address, lists.width, *group),
            None => (NONE as usize, 0, 1),
        };
        words![
            self.kind,
            self.keys.range.start,
            self.values.range.start,
            self.size,
            lists,
            budget,
            group
        ]
    }
}

impl Seen<'_> {
    fn runs(&self) -> Range<usize> {
        let (first, tokens) = (&self.views[0], self.first_position + self.rows.len());
        let hidden = if first.kind == View::Causal {
            (self.first_position + 1).saturating_sub(first.size)
        } else {
            0
        };
        let longest: usize = self.views.iter().map(|view| view.longest(tokens)).sum();
        hidden / RUN..longest.div_ceil(RUN).max(1)
    }
}

fn address(rows: Option<&CardRows>, row: usize) -> usize {
    rows.map_or(NONE as usize, |rows| rows.row(row))
}

impl Recording<'_> {
    /// Writes each query's attended values to `out`.
    pub fn attend(&mut self, op: &Attend, sequences: &[Seen], queries: &CardRows, out: &CardRows) {
        let (group, value_width) = (op.heads / op.cache.heads, op.value.len());
        assert_eq!((queries.width, out.width), (op.heads * op.key_width, op.heads * value_width));
        let is_causal = sequences[0].views[0].kind == View::Causal;
        let slots = if is_causal { group } else { group.next_multiple_of(QUERIES) };
        let tiles = |seen: &Seen| op.cache.heads * (seen.rows.len() * slots).div_ceil(QUERIES);
        let longest = sequences.iter().map(|seen| seen.runs().len()).max().unwrap_or(1);

        let (count, record) = (queries.rows * op.heads, 2 + value_width);
        let run_work = count * RUN * (op.key_width + value_width);
        let mut wave = (self.card.work_limit / run_work).clamp(1, longest);
        let room = self.workspace() / (count * record);
        let splits =
            wave.min(room) > 1 && sequences.iter().map(tiles).sum::<usize>() < ENOUGH_GROUPS;
        let partials = splits
            .then(|| self.try_rows(queries.rows, op.heads * wave.min(room) * record))
            .flatten();
        wave = if partials.is_some() { wave.min(room) } else { wave };
        let carried = self.rows(queries.rows, 2 * op.heads);

        let views = || sequences.iter().flat_map(|seen| &seen.views);
        let biases = op
            .bias
            .iter()
            .flat_map(|bias| [&bias.profiles, &bias.weights].into_iter().chain(&bias.factors));
        let selections = views().filter_map(|view| Some(&view.selection.as_ref()?.0));
        let tensors = [queries].into_iter().chain(op.sinks).chain(biases).chain(selections);
        let reads: Vec<&Block> = tensors
            .map(|rows| &*rows.block)
            .chain(views().flat_map(|view| [view.keys, view.values]))
            .collect();
        let writes: Vec<&Block> =
            [out, &carried].into_iter().chain(&partials).map(|rows| &*rows.block).collect();
        let access = Access { reads: &reads, writes: &writes };

        for done in (0..longest).step_by(wave) {
            let (mut jobs, mut folds) = (Vec::new(), Vec::new());
            for seen in sequences.iter().filter(|seen| done < seen.runs().len()) {
                let (row, all) = (seen.rows.start, seen.runs());
                let runs = wave.min(all.len() - done);
                let ends = usize::from(done == 0) | usize::from(done + runs == all.len()) << 1;
                let wave = words![
                    out.row(row),
                    op.heads,
                    value_width,
                    all.start + done,
                    runs,
                    ends,
                    carried.row(row),
                    address(partials.as_ref(), row),
                    address(op.sinks, 0)
                ];
                let shape = words![
                    queries.row(row),
                    seen.rows.len(),
                    seen.first_position,
                    group,
                    slots,
                    op.key_width,
                    op.value.start,
                    op.cache.card_entry_words(),
                    op.query_scale.to_bits(),
                    op.score_scale.to_bits()
                ];
                let bias = op.bias.as_ref().map_or(
                    [NONE; 5],
                    |Bias { profiles, extent, weights, factors }| {
                        words![
                            profiles.address,
                            *extent,
                            profiles.width / extent,
                            weights.row(row),
                            address(factors.as_ref(), row)
                        ]
                    },
                );
                let absent = words![View::Absent, 0, 0, 1, NONE, 0, 1];
                let [first, second]: [_; MAX_VIEWS] = std::array::from_fn(|index| {
                    seen.views.get(index).map_or(absent, CardView::words)
                });
                let groups = tiles(seen) * if partials.is_some() { runs } else { 1 };
                jobs.push(Job {
                    groups,
                    args: [&wave[..], &shape, &bias, &first, &second].concat(),
                });
                folds.push(Job { groups: seen.rows.len() * op.heads, args: wave.into() });
            }
            self.dispatch(
                Kernel::Attention(op.cache.element.into()),
                Some(op.bank),
                jobs,
                run_work * wave,
                access,
            );
            if partials.is_some() {
                self.dispatch(Kernel::FoldRuns, None, folds, 0, access);
            }
        }
    }

    /// Lists in `out` the best keys of each row that has more than the budget, unless there is no room
    /// for even one row's scores.
    pub fn top_k(&mut self, op: &Index, seen: &Seen, out: &CardRows) -> Option<()> {
        let (TopK { group, budget, .. }, keys) = (op.top_k, seen.views[0].keys);
        let stride =
            ((seen.first_position + seen.rows.len()) / group).next_multiple_of(RUN).max(RUN);
        let row_work = stride * op.queries.width;
        let band = (self.workspace() / stride).min(self.card.work_limit / row_work).max(1);
        for first in seen.rows.clone().step_by(band) {
            let (rows, position) =
                (band.min(seen.rows.end - first), seen.first_position + first - seen.rows.start);
            let scores = self.try_rows(rows, stride)?;
            let (lists, size) =
                (op.within.map(|(_, lists)| lists), op.within.map(|(own, _)| own.size));
            let args = words![
                op.queries.row(first),
                op.queries.width / op.cache.width,
                op.cache.width,
                keys.range.start,
                op.cache.card_entry_words(),
                position,
                group,
                budget,
                scores.address,
                stride,
                address(op.head_weights, first),
                address(lists, first),
                lists.map_or(0, |lists| lists.width),
                size.unwrap_or(1)
            ];
            let tensors = [op.queries].into_iter().chain(op.head_weights).chain(lists);
            let reads: Vec<&Block> = tensors.map(|rows| &*rows.block).chain([keys]).collect();
            let (kernel, jobs) = (
                Kernel::IndexScores(Number::from(op.cache.element)),
                vec![Job { groups: rows * stride / RUN, args: args.into() }],
            );
            self.dispatch(
                kernel,
                Some(keys.buffer),
                jobs,
                rows * row_work,
                Access { reads: &reads, writes: &[&scores.block] },
            );
            let own = first..first + rows;
            self.select_top(&scores, position, group, &out.band(own.clone()));
            if let Some((Blocks { size, .. }, nominees)) = op.nominees {
                let peaks = self.try_rows(rows, stride.div_ceil(size))?;
                let args = words![
                    scores.address,
                    stride,
                    group,
                    position,
                    size,
                    peaks.address,
                    peaks.width
                ];
                self.instruct(
                    instruction(Opcode::BlockPeaks, rows, args),
                    Access { reads: &[&scores.block], writes: &[&peaks.block] },
                );
                // The shift makes a block count from its first key on.
                let position = position + group * (size - 1);
                self.select_top(&peaks, position, group * size, &nominees.band(own));
            }
        }
        Some(())
    }

    /// A row has a score for each whole `group` of tokens, and the first is at `position`.
    fn select_top(&mut self, scores: &CardRows, position: usize, group: usize, out: &CardRows) {
        let CardRows { address, rows, width, .. } = *scores;
        let args = words![address, width, group, out.width, out.address, 0, rows, position, 0];
        self.instruct(
            instruction(Opcode::SelectTop, rows, args),
            Access { reads: &[&scores.block], writes: &[&out.block] },
        );
    }
}

/// What an indexer ranks keys by.
pub struct Index<'a> {
    pub top_k: TopK,
    pub cache: KvShape,
    pub queries: &'a CardRows,
    pub head_weights: Option<&'a CardRows>,
    /// Each row's list of the blocks that it chooses in.
    pub within: Option<(Blocks, &'a CardRows)>,
    /// Where each row's best blocks are to be listed.
    pub nominees: Option<(Blocks, &'a CardRows)>,
}
