//! Bringing the worker's slices into RAM. They come from the coordinator's own, so they have its
//! bytes whatever files either machine reads, and rows that are already here are not sent again.

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coli_host::Buffer;
use coli_kernels::format::{Format, PANEL};
use coli_proto::wire::{self, Purpose};
use coli_proto::{Dialer, Link, Message, SILENCE_LIMIT};
use coli_store::{Experts, Store};
use tokio::sync::watch;

use super::{Shape, Slice, Slices};

const RETRY: Duration = Duration::from_secs(1);
/// No model is this wide, and the bound keeps sizes from overflowing.
const MAX_COLS: u32 = 1 << 24;

/// The slices that the worker should hold, in the order in which to fetch them.
pub struct Share {
    key: String,
    wanted: Vec<(u32, Shape)>,
}

impl Share {
    pub fn check(share: wire::SliceShare, slices: &Slices) -> Result<Self> {
        let mut room = slices.budget.slice_bytes();
        let check = |described: wire::DescribedSlice| {
            let slice = described.slice.context("a slice has no rows")?;
            let format: Format =
                serde_json::from_str(&described.format).context("a slice has an unknown format")?;
            let (rows, cols) = (slice.range(), described.cols);
            let is_whole = rows.start.is_multiple_of(PANEL) && rows.end.is_multiple_of(PANEL);
            let is_possible =
                format.is_valid() && (1..=MAX_COLS).contains(&cols) && !rows.is_empty();
            ensure!(is_whole && is_possible, "a slice is impossible");
            let shape = Shape { format, cols: cols as usize, rows };
            room =
                room.checked_sub(shape.bytes() as u64).context("the slices do not fit the RAM")?;
            Ok((slice.matrix, shape))
        };
        Ok(Self {
            key: share.key,
            wanted: share.slices.into_iter().map(check).collect::<Result<_>>()?,
        })
    }
}

pub struct Fetcher<'a> {
    pub dialer: &'a Dialer,
    pub session: u64,
    pub slices: &'a Slices,
    /// Its cache gives up the RAM that slices take.
    pub store: &'a Store,
    pub reports: &'a watch::Sender<wire::HeldSlices>,
}

impl Fetcher<'_> {
    pub async fn run(&self, mut shares: watch::Receiver<Option<Arc<Share>>>) -> Infallible {
        loop {
            let share = shares.borrow_and_update().clone();
            let follow = async {
                let mut has_warned = false;
                while let Some(share) = &share
                    && let Err(error) = self.fetch_all(share).await
                {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(
                            "cannot fetch its dense slices, and will try again: {error:#}"
                        );
                    }
                    tokio::time::sleep(RETRY).await;
                }
                std::future::pending().await
            };
            tokio::select! {
                Ok(()) = shares.changed() => {}
                never = follow => return never,
            }
        }
    }

    async fn fetch_all(&self, share: &Share) -> Result<()> {
        let replaced_bytes = self.drop_unwanted(share);
        let bytes: usize = share.wanted.iter().map(|(_, shape)| shape.bytes()).sum();
        let leave_room =
            |bytes: usize| self.store.set_cache_bytes(self.slices.budget.cache_bytes(bytes as u64));
        leave_room(bytes + replaced_bytes);
        self.report();
        let mut link = None;
        for (matrix, shape) in &share.wanted {
            let earlier = self.slices.held.lock().by_matrix.get(matrix).cloned();
            if earlier.as_ref().is_some_and(|earlier| earlier.shape == *shape) {
                continue;
            }
            let mut panels = Buffer::zeroed(shape.bytes())?;
            let kept = earlier.map_or(shape.rows.start..shape.rows.start, |earlier| {
                keep(&earlier, shape, &mut panels)
            });
            for rows in [shape.rows.start..kept.start, kept.end..shape.rows.end] {
                let place = shape.place(&rows);
                self.download(&mut link, wire::Slice::new(*matrix, rows), &mut panels[place])
                    .await?;
            }
            let slice = Arc::new(Slice { shape: shape.clone(), panels });
            self.slices.held.lock().by_matrix.insert(*matrix, slice);
            self.report();
        }
        leave_room(bytes);
        if link.is_some() {
            tracing::info!("holding {:.2} GB of dense slices", bytes as f64 / 1e9);
        }
        Ok(())
    }

    /// Returns the size of the slices that stay only until others have taken their place.
    fn drop_unwanted(&self, share: &Share) -> usize {
        let wanted: HashMap<u32, &Shape> =
            share.wanted.iter().map(|(matrix, shape)| (*matrix, shape)).collect();
        let mut held = self.slices.held.lock();
        let is_same_model = std::mem::replace(&mut held.key, share.key.clone()) == share.key;
        held.by_matrix.retain(|matrix, slice| {
            let is_alike = |shape: &&Shape| {
                (shape.format, shape.cols) == (slice.shape.format, slice.shape.cols)
            };
            is_same_model && wanted.get(matrix).is_some_and(is_alike)
        });
        let replaced =
            held.by_matrix.iter().filter(|(matrix, slice)| *wanted[matrix] != slice.shape);
        replaced.map(|(_, slice)| slice.shape.bytes()).sum()
    }

    fn report(&self) {
        let held = self.slices.held.lock();
        let slices = held
            .by_matrix
            .iter()
            .map(|(&matrix, slice)| wire::Slice::new(matrix, slice.shape.rows.clone()));
        self.reports.send_replace(wire::HeldSlices { slices: slices.collect() });
    }

    async fn download(
        &self,
        link: &mut Option<Link>,
        slice: wire::Slice,
        mut panels: &mut [u8],
    ) -> Result<()> {
        if panels.is_empty() {
            return Ok(());
        }
        let link = match link {
            Some(link) => link,
            None => link.insert(self.dialer.dial(Purpose::Weights, self.session).await?),
        };
        link.sender.send(Message::FetchSlice(slice)).await?;
        while !panels.is_empty() {
            let Message::Piece(piece) = link.receiver.recv_within(SILENCE_LIMIT).await? else {
                bail!("the coordinator sent an unexpected message");
            };
            let next =
                panels.split_off_mut(..piece.data.len()).context("a slice arrived too long")?;
            next.copy_from_slice(&piece.data);
        }
        Ok(())
    }
}

/// Copies the rows that an earlier slice has in common with `shape`, and returns which they are.
fn keep(earlier: &Slice, shape: &Shape, panels: &mut [u8]) -> Range<usize> {
    let [start, end] = [earlier.shape.rows.start, earlier.shape.rows.end]
        .map(|row| row.clamp(shape.rows.start, shape.rows.end));
    if start < end {
        panels[shape.place(&(start..end))]
            .copy_from_slice(&earlier.panels[earlier.shape.place(&(start..end))]);
    }
    start..end
}

#[cfg(test)]
mod tests {
    use coli_kernels::ThreadPool;
    use coli_proto::SliceBudget;
    use prost::Message as _;

    use super::*;

    #[test]
    fn rows_that_are_already_held_are_kept_in_their_new_place() {
        let shape = |rows| Shape { format: Format::Bf16, cols: 1, rows };
        let mut panels = Buffer::zeroed(3 * 32).unwrap();
        panels.chunks_mut(32).zip(1..).for_each(|(panel, mark)| panel.fill(mark));
        let earlier = Slice { shape: shape(32..80), panels };
        let moved_to = |first: usize| {
            let mut panels = [0; 3 * 32];
            let kept = keep(&earlier, &shape(first..first + 48), &mut panels);
            (kept, [panels[0], panels[32], panels[64]])
        };
        assert_eq!(moved_to(16), (32..64, [0, 1, 2]));
        assert_eq!(moved_to(64), (64..80, [3, 0, 0]));
        assert_eq!(moved_to(96), (96..96, [0; 3]));
    }

    #[test]
    fn a_fuzzed_share_is_refused_or_describes_slices_that_fit_and_run() {
        let format = serde_json::to_string(&Format::INT4).unwrap();
        let slice =
            wire::DescribedSlice { slice: Some(wire::Slice::new(1, 16..48)), cols: 100, format };
        let share = wire::SliceShare { key: "k".into(), slices: vec![slice] };
        let (slices, thread_pool) =
            (Slices::new(SliceBudget { ram_bytes: 1 << 20 }), ThreadPool::new(1));
        coli_testkit::fuzz::run(2000, [share.encode_to_vec()], |bytes| {
            let Ok(share) = wire::SliceShare::decode(bytes) else { return false };
            let Ok(share) = Share::check(share, &slices) else { return false };
            for (matrix, shape) in share.wanted {
                let input = vec![0; shape.format.input_form(false).wire_bytes(shape.cols)];
                let slice =
                    Some(wire::Slice::new(matrix, shape.rows.start..shape.rows.start + PANEL));
                let panels = Buffer::zeroed(shape.bytes()).unwrap();
                slices.held.lock().by_matrix.insert(matrix, Arc::new(Slice { shape, panels }));
                let products = vec![wire::Product { slice, input: 0 }];
                let matmul =
                    wire::Matmul { inputs: vec![input.into()], products, ..Default::default() };
                assert_eq!(slices.answer(&thread_pool, &matmul).data.len(), 4 * PANEL);
            }
            true
        });
    }
}
