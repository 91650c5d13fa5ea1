//! The operations on a sequence's state. Each gives `None`, and has changed nothing that matters, if
//! the state has no room on the card.

use std::sync::Arc;

use super::Gpu;
use crate::gpu::attention::{Attend, Bias, CardView, Index, MAX_VIEWS, Seen};
use crate::gpu::card::Recording;
use crate::gpu::codes::{Function, View};
use crate::gpu::instructions::{Map, Operand};
use crate::gpu::memory::{Block, CardRows};
use crate::gpu::paging::{self, Pager};
use crate::gpu::recurrent::{CardSegment, DELTA_WIDTH, Delta};
use crate::ops::{
    Attention, AttentionShape, Candidates, CardSelection, Conv1d, DeltaInput, DeltaRule, KvView,
    Pooling, RelativeBias, Selection, SparseAttention, TopK,
};
use crate::sequence::StateLayout;
use crate::{Batch, Device, KvId, RecurrentId, Segment, Tensor};

/// For each segment, the table of each cache.
type Tables = Vec<Vec<Arc<Block>>>;

/// Where a layer's state lies, and how much room the batch needs there.
struct Home {
    /// The index among the shared banks.
    bank: usize,
    need: usize,
}

fn layout<'a>(batch: &'a Batch) -> &'a StateLayout {
    batch.segments[0].sequence.layout()
}

/// One cache as a whole.
fn whole<'a>(kind: View, size: usize, tables: &'a [Arc<Block>]) -> CardView<'a> {
    CardView { kind, keys: &tables[0], values: &tables[tables.len() - 1], size, selection: None }
}

fn seen<'a>(batch: &Batch, segment: &Segment, view: CardView<'a>) -> Seen<'a> {
    Seen {
        rows: segment.rows.clone(),
        first_position: batch.positions[segment.rows.start],
        views: vec![view],
    }
}

impl Gpu {
    fn home(&self, batch: &Batch, layer: usize) -> Option<Home> {
        let part = self.placement.part(layer);
        let bank = self.placement.bank_of(part).filter(|_| part < self.placement.parts)?;
        Some(Home {
            bank,
            need: paging::need(batch, self.placement.banks[bank].parts.start..=layer),
        })
    }

    fn admit<T>(
        &self,
        recording: &mut Recording,
        home: Home,
        prepare: impl FnMut(&mut Pager) -> Option<T>,
    ) -> Option<T> {
        self.pages.lock()[home.bank].admit(
            &self.card,
            recording,
            Self::buffer_of(home.bank),
            home.need,
            prepare,
        )
    }

    fn tables(&self, recording: &mut Recording, batch: &Batch, caches: &[KvId]) -> Option<Tables> {
        self.admit(recording, self.home(batch, layout(batch).kv_layer(caches[0]))?, |pager| {
            let of_segment = |segment: &Segment| {
                caches.iter().map(|&id| pager.table(segment.sequence.kv(id))).collect()
            };
            batch.segments.iter().map(of_segment).collect()
        })
    }

    fn states(
        &self,
        recording: &mut Recording,
        batch: &mut Batch,
        id: RecurrentId,
    ) -> Option<Vec<CardSegment>> {
        let (layer, values) =
            (layout(batch).recurrent_layer(id), layout(batch).recurrent_values(id));
        self.admit(recording, self.home(batch, layer)?, |pager| {
            let positions = batch.positions;
            let segments = batch.segments.iter_mut().map(|Segment { rows, sequence }| {
                sequence.depend_on(&self.card);
                let state = pager.recurrent(sequence.recurrent_page(id), values)?;
                Some(CardSegment {
                    rows: rows.clone(),
                    first_position: positions[rows.start],
                    state,
                })
            });
            segments.collect()
        })
    }

    pub(super) fn try_kv_append(
        &self,
        id: KvId,
        batch: &mut Batch,
        entries: &Tensor,
    ) -> Option<()> {
        let (home, mut recording) =
            (self.home(batch, layout(batch).kv_layer(id))?, self.card.record());
        let (positions, shape) = (batch.positions, *batch.segments[0].sequence.kv(id).shape());
        let (segments, pages) = self.admit(&mut recording, home, |pager| {
            let (mut segments, mut pages, mut first) = (Vec::new(), Vec::new(), 0);
            for Segment { rows, sequence } in &mut batch.segments {
                sequence.depend_on(&self.card);
                let (cache, len) =
                    (sequence.kv_mut(id), (positions[rows.end - 1] + 1) / shape.tokens_per_entry);
                pages.extend(pager.extend(cache, len)?);
                let rows = first..first + len - cache.len();
                first = rows.end;
                segments.push(CardSegment {
                    rows,
                    first_position: cache.len(),
                    state: pager.table(cache)?,
                });
            }
            Some((segments, pages))
        })?;
        let entries = recording.input(entries);
        recording.kv_append(&shape, &entries, &segments, &pages);
        for (segment, own) in batch.segments.iter_mut().zip(&segments) {
            segment.sequence.kv_mut(id).advance(own.rows.len());
        }
        Some(())
    }

    pub(super) fn try_attention(
        &self,
        op: &Attention,
        batch: &Batch,
        queries: &Tensor,
        bias: Option<RelativeBias>,
    ) -> Option<Tensor> {
        let (AttentionShape { heads, head_dim, scale, window, .. }, mut recording) =
            (op.shape, self.card.record());
        let tables = self.tables(&mut recording, batch, &[op.keys, op.values])?;
        let bias = bias.map(|bias| {
            let factors = bias.log_scaling.map(|scaling| {
                let factors =
                    batch.positions.iter().map(|position| scaling.factor(position + 1).to_bits());
                recording.uploaded(1, &factors.collect::<Vec<_>>())
            });
            let (profiles, weights) =
                (recording.vector(bias.profiles), recording.input(bias.profile_weights));
            Bias { profiles, extent: bias.extent, weights, factors }
        });
        let sinks = op.sinks.as_ref().map(|sinks| recording.vector(sinks));
        let attend = Attend {
            bank: tables[0][0].buffer,
            cache: *batch.segments[0].sequence.kv(op.values).shape(),
            heads,
            key_width: head_dim,
            value: 0..head_dim,
            query_scale: 1.0,
            score_scale: scale,
            sinks: sinks.as_ref(),
            bias,
        };
        let causal = |tables| whole(View::Causal, window.unwrap_or(usize::MAX), tables);
        let sequences: Vec<_> = batch
            .segments
            .iter()
            .zip(&tables)
            .map(|(own, tables)| seen(batch, own, causal(tables)))
            .collect();
        let queries = recording.input(queries);
        let out = recording.rows(queries.rows, queries.width);
        recording.attend(&attend, &sequences, &queries, &out);
        Some(Tensor::on_card(out))
    }

    pub(super) fn selection_on_host(&self, selection: &Selection) -> Selection {
        let lists = self.card.record().read(selection.only_on_card().as_slice());
        selection.on_host(lists.unwrap_or_default().first())
    }

    /// Sparse attention for the batch's rows from `first_row` on, on the card or else on the CPU.
    pub(super) fn attend_band(
        &self,
        op: &SparseAttention,
        batch: &Batch,
        first_row: usize,
        queries: CardRows,
        views: &[KvView],
    ) -> Tensor {
        self.try_attend_band(op, batch, first_row, &queries, views).unwrap_or_else(|| {
            let rows = queries.rows;
            let selections = views
                .iter()
                .map(|view| Some(self.selection_on_host(view.selection()?).skip_rows(first_row)));
            let selections: Vec<Option<Selection>> = selections.collect();
            let [queries] = self.on_host([&Tensor::on_card(queries)]);
            batch.fetch_kv(&views.iter().map(KvView::cache).collect::<Vec<_>>());
            let views: Vec<_> =
                views.iter().zip(&selections).map(|(view, own)| view.with(own.as_ref())).collect();
            // The CPU takes a batch that it may change, and a clone of a sequence shares its pages.
            let mut sequences: Vec<_> =
                batch.segments.iter().map(|segment| segment.sequence.clone()).collect();
            let segments = batch.segments.iter().zip(&mut sequences).map(|(own, sequence)| {
                let [start, end] = [own.rows.start, own.rows.end]
                    .map(|row| row.saturating_sub(first_row).min(rows));
                Segment { rows: start..end, sequence }
            });
            let (own, segments) = (
                first_row..first_row + rows,
                segments.filter(|own| !own.rows.is_empty()).collect(),
            );
            let band = Batch {
                tokens: &batch.tokens[own.clone()],
                positions: &batch.positions[own],
                segments,
            };
            self.cpu.sparse_attention(op, &band, &queries, &views)
        })
    }

    fn try_attend_band(
        &self,
        op: &SparseAttention,
        batch: &Batch,
        first_row: usize,
        queries: &CardRows,
        views: &[KvView],
    ) -> Option<Tensor> {
        let caches: Vec<KvId> = views.iter().map(KvView::cache).collect();
        let shapes: Vec<_> =
            caches.iter().map(|&id| *batch.segments[0].sequence.kv(id).shape()).collect();
        let alike = shapes.is_sorted_by(|a, b| (a.element, a.width) == (b.element, b.width));
        (alike && views.len() <= MAX_VIEWS && op.key.start == 0).then_some(())?;
        let mut recording = self.card.record();
        let tables = self.tables(&mut recording, batch, &caches)?;
        let lists: Vec<_> =
            views.iter().map(|view| recording.selection(view.selection()?)).collect();
        let sequences = batch.segments.iter().zip(&tables).filter_map(|(segment, tables)| {
            let rows =
                segment.rows.start.max(first_row)..segment.rows.end.min(first_row + queries.rows);
            (!rows.is_empty()).then_some(())?;
            let view = |index: usize| {
                let (kind, size) = match views[index] {
                    KvView::Window { tokens, .. } => (View::Window, tokens),
                    KvView::Groups { .. } => (View::Groups, shapes[index].tokens_per_entry),
                    KvView::Tokens { selection, .. } if selection.drops_tail => {
                        (View::Tokens, selection.group.max(1))
                    }
                    KvView::Tokens { selection, .. } => {
                        (View::TokensAndTail, selection.group.max(1))
                    }
                };
                let selection = lists[index].as_ref().zip(views[index].selection());
                let selection = selection.map(|(lists, own)| (lists.band(rows.clone()), own.group));
                CardView { selection, ..whole(kind, size, &tables[index..=index]) }
            };
            let (first_position, views) =
                (batch.positions[rows.start], (0..views.len()).map(view).collect());
            Some(Seen { rows: rows.start - first_row..rows.end - first_row, first_position, views })
        });
        let sinks = op.sinks.as_ref().map(|sinks| recording.vector(sinks));
        let attend = Attend {
            bank: tables[0][0].buffer,
            cache: shapes[0],
            heads: op.heads,
            key_width: op.key.len(),
            value: op.value.clone(),
            query_scale: op.scale,
            score_scale: 1.0,
            sinks: sinks.as_ref(),
            bias: None,
        };
        let out = recording.rows(queries.rows, op.heads * op.value.len());
        recording.attend(&attend, &sequences.collect::<Vec<_>>(), queries, &out);
        Some(Tensor::on_card(out))
    }

    /// The chosen keys, and any nominated blocks.
    pub(super) fn try_top_k(
        &self,
        op: &TopK,
        candidates: &Candidates,
        batch: &Batch,
        queries: &Tensor,
        head_weights: Option<&Tensor>,
    ) -> Option<[Selection; 2]> {
        let mut recording = self.card.record();
        let tables = self.tables(&mut recording, batch, &[op.keys])?;
        let (queries, head_weights) =
            (recording.input(queries), head_weights.map(|own| recording.input(own)));
        let cache = *batch.segments[0].sequence.kv(op.keys).shape();
        let keys = || batch.positions.iter().map(|last| (last + 1) / op.group);
        let within = match candidates {
            Candidates::Within(blocks, nominees) => {
                Some(*blocks).zip(recording.selection(nominees))
            }
            _ => None,
        };
        let nominees = match candidates.to_nominate() {
            Some(blocks) if keys().any(|keys| blocks.leave_out_some(keys)) => {
                Some((blocks, recording.try_rows(queries.rows, blocks.count)?))
            }
            _ => None,
        };
        let index = Index {
            top_k: *op,
            cache,
            queries: &queries,
            head_weights: head_weights.as_ref(),
            within: within.as_ref().map(|(blocks, lists)| (*blocks, lists)),
            nominees: nominees.as_ref().map(|(blocks, lists)| (*blocks, lists)),
        };
        let lists = recording.try_rows(queries.rows, op.budget)?;
        for (segment, tables) in batch.segments.iter().zip(&tables) {
            recording.top_k(
                &index,
                &seen(batch, segment, whole(View::Groups, op.group, tables)),
                &lists,
            )?;
        }
        let on_card = |lists, listed| {
            let card = CardSelection { lists, listed }.into();
            Selection { rows: Vec::new(), group: op.group, drops_tail: op.drops_tail, card }
        };
        let nominees = nominees.map(|(blocks, lists)| {
            on_card(lists, keys().map(|keys| blocks.leave_out_some(keys)).collect())
        });
        let chosen = on_card(lists, keys().map(|keys| keys > op.budget).collect());
        Some([chosen, nominees.unwrap_or_default()])
    }

    pub(super) fn try_pool(
        &self,
        op: &Pooling,
        batch: &mut Batch,
        values: &Tensor,
        gates: Option<&Tensor>,
    ) -> Option<Tensor> {
        let mut recording = self.card.record();
        let segments = self.states(&mut recording, batch, op.recent)?;
        let (values, gates) = (recording.input(values), gates.map(|gates| recording.input(gates)));
        let bias = op.position_bias.as_ref().map(|bias| {
            let by_place =
                CardRows { rows: op.shape.group, width: values.width, ..recording.vector(bias) };
            recording.gather(
                &by_place,
                &batch
                    .positions
                    .iter()
                    .map(|position| position % op.shape.group)
                    .collect::<Vec<_>>(),
            )
        });
        let tokens = recording.rows(values.rows, 2 * values.width);
        let half = |function, first| Map {
            out: tokens.flat().skip(first),
            count: values.width,
            ..Map::new(function, &tokens)
        };
        recording.map(half(Function::Copy, 0), &[values.flat()]);
        let [gates, bias] =
            [&gates, &bias].map(|own| own.as_ref().map_or(Operand::constant(0.0), CardRows::flat));
        recording.map(half(Function::MultiplyAdd, values.width).unflushed(), &[gates, bias]);
        Some(Tensor::on_card(recording.pool(op.shape, &tokens, &segments)))
    }

    pub(super) fn try_conv1d(&self, op: &Conv1d, batch: &mut Batch, x: &mut Tensor) -> Option<()> {
        let mut recording = self.card.record();
        let segments = self.states(&mut recording, batch, op.history)?;
        let (weights, x) = (recording.vector(&op.weights), recording.in_place(x));
        recording.conv1d(op.shape, &weights, &x, &segments);
        Some(())
    }

    pub(super) fn try_delta_rule(
        &self,
        op: &DeltaRule,
        batch: &mut Batch,
        input: &DeltaInput,
    ) -> Option<Tensor> {
        (op.shape.key_dim <= DELTA_WIDTH).then_some(())?;
        let mut recording = self.card.record();
        let segments = self.states(&mut recording, batch, op.state)?;
        let delta = Delta {
            shape: op.shape,
            queries: recording.input(&input.queries),
            keys: recording.input(&input.keys),
            values: recording.input(&input.values),
            decays: recording.input(&input.decay_logits),
            betas: recording.input(&input.beta_logits),
            rates: recording.vector(&op.decay.rates),
            bias: recording.vector(&op.decay.bias),
            lower_bound: op.decay.lower_bound,
        };
        Some(Tensor::on_card(recording.delta_rule(&delta, &segments)))
    }
}
