//! One call's way through the store: whatever is in memory computes while the rest is read.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow, bail};
use coli_checkpoint::expert::ExpertId;
use coli_host::Pages;

use super::Store;
use crate::{ExpertCall, ExpertOutputs, Job, Pending, compute};

pub struct Call {
    store: Arc<Store>,
    call: ExpertCall,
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
}

pub fn submit(store: Arc<Store>, call: ExpertCall, whole_rows: usize) -> Result<Box<dyn Pending>> {
    let loader = &store.loader;
    let parts = call.groups.iter().zip(call.first_outputs()).enumerate();
    let parts = parts.map(|(index, (group, first_output))| {
        let key = loader.keys.key(ExpertId { layer: call.layer, expert: group.expert })?;
        Ok(Part { key, group: index, first_output })
    });
    let waiting: Vec<Part> = parts.collect::<Result<_>>()?;
    let uses: Vec<_> =
        waiting.iter().map(|part| (part.key, call.groups[part.group].rows.len())).collect();
    let (mut state, now) = (loader.state.lock(), Instant::now());
    state.acquire(&uses, whole_rows, now);
    if store.lookahead {
        let hints: Vec<_> = call.hints.iter().filter_map(|&id| loader.keys.key(id).ok()).collect();
        state.hint(&hints, now);
    }
    loader.wake_readers(&state);
    drop(state);
    Ok(Box::new(Call { store, call, waiting, running: Vec::new() }))
}

impl Pending for Call {
    fn collect(mut self: Box<Self>) -> Result<ExpertOutputs> {
        let (input, rows) = (&self.call.input, self.call.output_rows());
        let mut outputs =
            ExpertOutputs::zeros_on(&self.store.thread_pool, input.form(), rows, input.cols());
        while !self.waiting.is_empty() {
            self.take_arrivals()?;
            let jobs = self.running.iter().map(|(part, record)| Job {
                expert: self.store.loader.keys.layer(part.key).view(record),
                rows: &self.call.groups[part.group].rows,
                first_output: part.first_output,
            });
            compute(
                &self.store.thread_pool,
                &self.call.input,
                &jobs.collect::<Vec<_>>(),
                &mut outputs,
            );
        }
        Ok(outputs)
    }
}

impl Call {
    /// Releases the experts just computed, and waits until at least one more is in memory.
    fn take_arrivals(&mut self) -> Result<()> {
        let loader = &self.store.loader;
        let mut state = loader.state.lock();
        for (part, record) in self.running.drain(..) {
            drop(record);
            state.release(part.key);
        }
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
