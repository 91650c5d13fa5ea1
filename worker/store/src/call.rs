//! One call's way through the store: the card starts on the experts that it has, and whatever is in
//! RAM computes while the rest is read.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow, bail};
use coli_checkpoint::expert::ExpertId;
use coli_device::Rounded;
use coli_device::gpu::{CardOutputs, ExpertJob, ExpertWork, Gpu, ReadRows};
use coli_host::Pages;

use super::Store;
use crate::meeting::meet;
use crate::tier::{Tier, card_shape};
use crate::{Collected, ExpertCall, ExpertOutputs, Job, Pending, compute};

/// Experts are promoted only after calls of at most this many tokens, which decode.
const PROMOTING_ROWS: usize = 64;

pub struct Call {
    store: Arc<Store>,
    call: ExpertCall,
    whole_rows: usize,
    /// The groups whose experts the card had, and their bank there.
    on_card: Vec<Part>,
    bank: usize,
    /// The groups not yet computed; each is a use of its expert.
    waiting: Vec<Part>,
    /// The groups being computed, with their records.
    running: Vec<(Part, Arc<Pages>)>,
}

#[derive(Clone, Copy)]
struct Part {
    key: usize,
    group: usize,
    first_output: usize,
    /// The card computes it, and the CPU repeats its first row.
    is_recheck: bool,
}

pub fn submit(store: Arc<Store>, call: ExpertCall, whole_rows: usize) -> Result<Box<dyn Pending>> {
    let loader = Arc::clone(&store.loader);
    let parts = call.groups.iter().zip(call.first_outputs()).enumerate();
    let parts = parts.map(|(index, (group, first_output))| {
        let key = loader.keys.key(ExpertId { layer: call.layer, expert: group.expert })?;
        Ok(Part { key, group: index, first_output, is_recheck: false })
    });
    let mut parts: Vec<Part> = parts.collect::<Result<_>>()?;
    let mut own = Call {
        store,
        call,
        whole_rows,
        on_card: Vec::new(),
        bank: 0,
        waiting: Vec::new(),
        running: Vec::new(),
    };
    let mut served = Vec::new();
    if let Some(tier) = &own.store.tier
        && let Some((bank, held)) =
            tier.note_call(&crate::state::weighted(&loader.keys, &own.uses(&parts), whole_rows))
    {
        own.bank = bank;
        own.on_card = parts.extract_if(.., |part| held[part.group]).collect();
        served = own.on_card.clone();
        parts.extend(
            tier.count_results(served.len())
                .map(|index| Part { is_recheck: true, ..served.remove(index) }),
        );
    }
    let (mut state, now) = (loader.state.lock(), Instant::now());
    state.note_served(&own.uses(&served));
    state.acquire(&own.uses(&parts), whole_rows, now);
    if own.store.lookahead {
        let hints: Vec<_> =
            own.call.hints.iter().filter_map(|&id| loader.keys.key(id).ok()).collect();
        state.hint(&hints, now);
    }
    loader.wake_readers(&state);
    drop(state);
    own.waiting = parts;
    Ok(Box::new(own))
}

impl Pending for Call {
    fn collect(mut self: Box<Self>) -> Result<ExpertOutputs> {
        Ok(self.run(None)?.host)
    }

    fn collect_beside(mut self: Box<Self>, gpu: &Gpu, input: &Rounded) -> Result<Collected> {
        if self.store.tier.is_none() {
            gpu.submit();
        }
        self.run(Some(input))
    }
}

impl Call {
    /// Each part's key and number of tokens.
    fn uses(&self, parts: &[Part]) -> Vec<(usize, usize)> {
        parts.iter().map(|part| (part.key, self.call.groups[part.group].rows.len())).collect()
    }

    fn card_job(&self, part: &Part) -> ExpertJob<'_> {
        ExpertJob { rows: &self.call.groups[part.group].rows, first_output: part.first_output }
    }

    /// With the input on the card, the card's outputs stay there.
    fn run(&mut self, input_on_card: Option<&Rounded>) -> Result<Collected> {
        let (store, input) = (Arc::clone(&self.store), Arc::clone(&self.call.input));
        let mut host = ExpertOutputs::zeros_on(
            &store.thread_pool,
            input.form(),
            self.call.output_rows(),
            input.cols(),
        );
        let Some(tier) = store.tier.as_deref() else {
            self.compute_waiting(None, &mut host)?;
            return Ok(Collected { host, on_card: CardOutputs::default() });
        };
        let streams = self
            .waiting
            .iter()
            .any(|part| tier.gpu.placement().streams(self.card_job(part).rows.len()));
        let layer = store.loader.keys.catalog().layer(self.call.layer);
        let shape = layer
            .and_then(card_shape)
            .filter(|_| (streams || !self.on_card.is_empty()) && tier.gpu.failure().is_none());
        let work = shape.and_then(|shape| tier.gpu.expert_work(shape, &input, input_on_card));

        let mut given = std::mem::take(&mut self.on_card);
        let jobs: Vec<_> = given.iter().map(|part| (part.key, self.card_job(part))).collect();
        let mut ran = work
            .as_ref()
            .map(|work| work.run_cached(self.bank, &jobs))
            .unwrap_or_default()
            .into_iter();
        let gone: Vec<Part> = given.extract_if(.., |_| ran.next() != Some(true)).collect();
        self.demand(gone);
        if self.waiting.iter().any(|part| !part.is_recheck) {
            tier.gpu.submit();
        }
        given.extend(self.compute_waiting(work.as_ref().map(|work| (tier, work)), &mut host)?);

        let (on_card, read) = match work.map(|work| work.finish(input_on_card.is_some())) {
            Some(Ok(results)) => results,
            Some(Err(_)) => {
                tier.gpu.retire();
                self.demand(given);
                self.compute_waiting(None, &mut host)?;
                Default::default()
            }
            None => Default::default(),
        };
        for ReadRows { first_output, words } in read {
            let rows = first_output..first_output + 4 * words.len() / host.row_bytes();
            host.bytes_mut(rows).copy_from_slice(bytemuck::cast_slice(&words));
        }
        Ok(Collected { host, on_card })
    }

    /// Leaves to the CPU some parts that were meant for the card.
    fn demand(&mut self, parts: Vec<Part>) {
        if !parts.is_empty() {
            let mut state = self.store.loader.state.lock();
            state.acquire(&self.uses(&parts), self.whole_rows, Instant::now());
            self.store.loader.wake_readers(&state);
            self.waiting.extend(parts);
        }
    }

    /// Computes the waiting parts as they arrive, and returns those that were streamed to the card.
    fn compute_waiting(
        &mut self,
        card: Option<(&Tier, &ExpertWork)>,
        outputs: &mut ExpertOutputs,
    ) -> Result<Vec<Part>> {
        let mut streamed = Vec::new();
        while !self.waiting.is_empty() {
            self.take_arrivals()?;
            let (mut rechecks, mut parts): (Vec<_>, Vec<_>) = self
                .running
                .iter()
                .map(|(part, record)| (*part, &record[..]))
                .partition(|(part, _)| part.is_recheck);
            let mut on_cpu = |parts: &[(Part, &[u8])]| {
                let jobs = parts.iter().map(|(part, record)| {
                    let (expert, rows) = (
                        self.store.loader.keys.layer(part.key).view(record),
                        self.card_job(part).rows,
                    );
                    Job {
                        expert,
                        rows: if part.is_recheck { &rows[..1] } else { rows },
                        first_output: part.first_output,
                    }
                });
                compute(
                    &self.store.thread_pool,
                    &self.call.input,
                    &jobs.collect::<Vec<_>>(),
                    outputs,
                );
            };
            match card {
                None => on_cpu(&parts),
                Some((tier, work)) => {
                    let tokens = |part: &Part| self.card_job(part).rows.len();
                    parts.sort_by_key(|(part, _)| tokens(part));
                    let light = parts
                        .partition_point(|(part, _)| !tier.gpu.placement().streams(tokens(part)));
                    let at_once = parts
                        .first()
                        .map_or(1, |(_, record)| work.records_per_parcel(record.len()));
                    let on_card = |parts: &[(Part, &[u8])]| {
                        work.run_streamed(
                            &parts
                                .iter()
                                .map(|(part, record)| (*record, self.card_job(part)))
                                .collect::<Vec<_>>(),
                        )
                    };
                    let sent = meet(&parts, light, at_once, &mut on_cpu, on_card);
                    let repeated = tier.count_results(sent.len()).map(|index| sent[index]);
                    rechecks.extend(
                        repeated.map(|(part, record)| (Part { is_recheck: true, ..part }, record)),
                    );
                    streamed.extend(sent.into_iter().map(|(part, _)| part));
                    on_cpu(&rechecks);
                    for (Part { first_output: row, .. }, _) in rechecks {
                        work.expect(row, outputs.bytes(row..row + 1));
                    }
                }
            }
            self.finish_running();
        }
        Ok(streamed)
    }

    /// Ends the uses of the experts just computed, unless the card takes one over to promote it.
    fn finish_running(&mut self) {
        let tier = self.store.tier.as_ref().filter(|_| self.call.input.rows() <= PROMOTING_ROWS);
        let kept = self.running.drain(..).filter_map(|(part, record)| {
            let tokens = self.call.groups[part.group].rows.len();
            match tier.filter(|tier| !tier.gpu.placement().streams(tokens)) {
                Some(tier) => tier.offer(part.key, record).map(|_| part.key),
                None => Some(part.key),
            }
        });
        let keys: Vec<usize> = kept.collect();
        let mut state = self.store.loader.state.lock();
        keys.into_iter().for_each(|key| state.release(key));
        self.store.loader.wake_readers(&state);
    }

    /// Waits until at least one more expert is in memory.
    fn take_arrivals(&mut self) -> Result<()> {
        let loader = &self.store.loader;
        let mut state = loader.state.lock();
        loop {
            for index in (0..self.waiting.len()).rev() {
                let record = state.record(self.waiting[index].key).map_err(|error| anyhow!(error));
                self.running.extend(record?.map(|record| (self.waiting.remove(index), record)));
            }
            if self.running.is_empty() {
                state.hurry(self.waiting.iter().map(|part| part.key));
            }
            loader.wake_readers(&state);
            if !self.running.is_empty() {
                return Ok(());
            }
            let start = Instant::now();
            let hung = loader.arrived.wait_for(&mut state, loader.deadline).timed_out();
            state.stats.disk_wait += start.elapsed();
            if hung {
                let (id, seconds) =
                    (loader.keys.id(self.waiting[0].key), loader.deadline.as_secs());
                bail!("no read has ended in {seconds} s while waiting for {id}; check the drive");
            }
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.waiting.extend(self.running.drain(..).map(|(part, _)| part));
        let mut state = self.store.loader.state.lock();
        self.waiting.iter().for_each(|part| state.release(part.key));
        self.store.loader.wake_readers(&state);
    }
}
