//! A job inside the scheduler: its tokens, its state and its sampler.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coli_text::sampling::{Choice, Sampler, Spread};
use coli_text::{Constraint, TextModel};

use super::cache::{self, PrefixCache, Query, Tags};
use super::job::{Event, Finish, Job};
use super::policy::{Chunk, FEW_TOKENS, Lengths};
use super::reporter::Reporter;
use crate::draft::{Leeway, Pacer, Speculator, Tally};
use crate::vision::{Encoded, Shown};
use crate::{Engine, Entry, Images, Output, Sequence};

/// Fewer shared tokens are not worth the extra step that their snapshot takes.
const MIN_SHARED_SNAPSHOT: usize = 256;

pub struct Task {
    /// The prompt, then the reply. Prefill and decode alike compute those that the state lacks.
    pub tokens: Vec<u32>,
    pub images: Images,
    /// The rows of the images in its next step, which stay in memory while they are held.
    image_rows: Vec<Arc<Encoded>>,
    /// The image that must be encoded before its next step.
    pub awaited_image: Option<Shown>,
    /// The length at which the reply is cut off.
    limit: usize,
    /// What its states are cached with; absent if they must not be.
    pub tags: Option<Tags>,
    /// The lengths at which other jobs can use its state, in ascending order.
    snapshot_lengths: Vec<usize>,
    /// The KV cache and recurrent state; absent while the job is queued or in a step.
    pub sequence: Option<Sequence>,
    /// The latest state of the prompt. It outlives a step that fails or is discarded.
    pub snapshot: Option<Sequence>,
    /// Time spent computing since the state was last saved.
    unsaved_work: Duration,
    speculator: Speculator,
    sampler: Sampler,
    constraint: Option<Constraint>,
    ignore_eos: bool,
    /// The tokens of the prompt whose log-probabilities have yet to be reported.
    unscored: Range<usize>,
    /// How many of the likeliest tokens are reported with each.
    alternatives: usize,
    /// Absent once the job has ended. The task lives on while its step may still be of use.
    pub reporter: Option<Reporter>,
}

impl Task {
    pub fn new(job: Job, reporter: Reporter, engine: &Engine, text: &TextModel) -> Self {
        let Job { prompt, turn_start, params, constraint, max_tokens, ignore_eos, caching, .. } =
            job;
        let message_ends = cache::message_ends(&prompt, text.stop_ids());
        let snapshot_lengths = if caching.disabled {
            Vec::new()
        } else if engine.new_sequence().can_truncate() {
            vec![prompt.len()]
        } else {
            // The last token is left out, since a repeated prompt needs its logits.
            let turn_start = turn_start.min(prompt.len() - 1);
            system_prompt_end(&message_ends, turn_start).into_iter().chain([turn_start]).collect()
        };
        let boundaries = message_ends.into_iter().chain([turn_start, prompt.len()]);
        let threads = engine.thread_pool().clone();
        let spread: Spread = Box::new(move |count, task| threads.run(count, task));
        let seen: Vec<_> = prompt.iter().map(|&token| engine.in_vocabulary(token)).collect();
        Self {
            sampler: Sampler::new(params, &seen).spread_by(spread),
            limit: prompt.len().saturating_add(max_tokens).min(engine.context()),
            tags: (!caching.disabled).then(|| Tags::new(&caching, boundaries)),
            unscored: 0..job.prompt_logprobs.map_or(0, |_| prompt.len()),
            alternatives: job.prompt_logprobs.unwrap_or(0),
            tokens: prompt,
            images: job.images,
            image_rows: Vec::new(),
            awaited_image: None,
            snapshot_lengths,
            sequence: None,
            snapshot: None,
            unsaved_work: Duration::ZERO,
            speculator: Speculator::new(engine),
            constraint,
            ignore_eos,
            reporter: Some(reporter),
        }
    }

    pub fn lengths(&self) -> Lengths {
        let snapshots = self.snapshot_lengths.clone();
        Lengths { tokens: self.tokens.len(), limit: self.limit, snapshots }
    }

    pub fn computed(&self) -> usize {
        self.sequence.as_ref().map_or(0, |sequence| sequence.tokens().len())
    }

    pub fn drafts(&self) -> Tally {
        self.speculator.tally
    }

    /// What it asks of the prefix cache, if it may use that. The cache holds no logits, so it cannot
    /// supply the tokens that predict those still to be scored.
    pub fn query(&self) -> Option<Query<'_>> {
        let known = self.unscored.clone().next().unwrap_or(self.tokens.len());
        Some(Query::prompt(&self.tokens[..known], self.tags.as_ref()?))
    }

    /// Starts from the state that it was given, or from none.
    pub fn admit(&mut self, engine: &Engine) {
        self.snapshot = self.sequence.clone();
        self.sequence.get_or_insert_with(|| engine.new_sequence());
        // A preempted job may come back with another state than the one its drafter followed.
        let tally = self.speculator.tally;
        self.speculator = Speculator::new(engine);
        self.speculator.tally = tally;
        let cached = self.computed();
        if let Some(reporter) = &mut self.reporter {
            reporter.admitted(cached, engine);
        }
        if self.unscored.start == 0 {
            self.score(None);
        }
    }

    /// Adds a snapshot where the prompt leaves an earlier one, since the next is likely to as well.
    pub fn snapshot_branch_point(&mut self, cache: &PrefixCache) {
        let Some(branch) = self.query().and_then(|query| cache.branch_point(query)) else { return };
        let at = self.snapshot_lengths.partition_point(|&len| len <= branch);
        let served = self.snapshot_lengths[..at].last().map_or(0, |&len| len).max(self.computed());
        if branch >= served + MIN_SHARED_SNAPSHOT && at < self.snapshot_lengths.len() {
            self.snapshot_lengths.insert(at, branch);
        }
    }

    /// The positions in `chunk` whose logits [`Self::score`] needs.
    pub fn positions_to_score(&self, chunk: &Chunk) -> Option<Range<usize>> {
        self.reporter.as_ref()?;
        let end = chunk.tokens.end.min(self.unscored.end.checked_sub(1)?);
        Some(self.unscored.start - 1..end).filter(|positions| !positions.is_empty())
    }

    /// Reports the next token of the prompt, given the logits of the one before.
    pub fn score(&mut self, logits: Option<&[f32]>) {
        let Some((position, reporter)) = self.unscored.next().zip(self.reporter.as_ref()) else {
            return;
        };
        let token = self.tokens[position];
        let logprobs = logits.map(|row| self.sampler.logprobs(row, token, self.alternatives));
        reporter.events.send(Ok(Event::Prompt(Choice { token, logprobs })));
    }

    /// Takes hold of the rows that its next step may need, and notes the first image that has none.
    pub fn gather_images(&mut self, engine: &Engine) {
        let is_next = self.sequence.is_some() && self.reporter.is_some();
        let (start, mut held) = (self.computed(), Vec::new());
        let mut next = self.images.within(start..start + engine.chunk()).filter(|_| is_next);
        let missing =
            next.find(|image| engine.cached_rows(image).map(|own| held.push(own)).is_none());
        (self.awaited_image, self.image_rows) = (missing.cloned(), held);
    }

    /// Moves the state into a step's entry for the chunk's tokens and a draft.
    pub fn entry(
        &mut self,
        chunk: &Chunk,
        alone: bool,
        engine: &Engine,
        pacer: &mut Pacer,
    ) -> Result<Entry> {
        let sequence = self.sequence.take().context("a job was scheduled without its state")?;
        let leeway = Leeway { end: chunk.tokens.end, room: chunk.draft_room, alone };
        let entry = self.speculator.entry(engine, pacer, sequence, &self.tokens, leeway)?;
        Ok(Entry { images: self.images.clone(), ..entry })
    }

    /// Samples from a step's logits for as long as the draft holds, and takes the state back.
    /// Returns how the job ends, if it does. `time` is the step's, if it served this job alone.
    pub fn finish_step(
        &mut self,
        output: Output,
        time: Option<Duration>,
        engine: &Engine,
        text: &TextModel,
        pacer: &mut Pacer,
    ) -> Option<Result<Finish>> {
        let (known, mut outcome) = (self.tokens.len(), None);
        let rows = if self.reporter.is_some() { output.logits.len() } else { 0 };
        for row in 0..rows {
            outcome = self.sample(&output.logits[row], text).transpose();
            if outcome.is_some() || self.tokens.last() != self.speculator.draft().get(row) {
                break;
            }
        }
        self.sequence =
            Some(self.speculator.finish(engine, pacer, output, time, &self.tokens[known..]));
        outcome
    }

    /// Samples the next token from one row of logits, and says whether it ends the reply.
    fn sample(&mut self, logits: &[f32], text: &TextModel) -> Result<Option<Finish>> {
        if self.tokens.len() == self.limit {
            return Ok(Some(Finish::Length));
        }
        let allowed = self.constraint.as_mut().map(Constraint::mask).transpose()?;
        let mask = allowed.as_ref().unwrap_or_else(|| text.valid_tokens());
        let choice = self.sampler.sample(logits, Some(mask))?;
        let stops = !self.ignore_eos && text.stop_ids().contains(&choice.token);
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(choice.token)?;
        }
        self.tokens.push(choice.token);
        if let Some(reporter) = &mut self.reporter {
            reporter.token(choice);
        }
        let full = self.tokens.len() >= self.limit;
        Ok(stops.then_some(Finish::Stop).or(full.then_some(Finish::Length)))
    }

    /// Takes a snapshot if `chunk`, which took `work`, lay within the prompt.
    pub fn take_snapshot(&mut self, chunk: &Chunk, work: Duration, cache: &mut PrefixCache) {
        self.unsaved_work += work;
        let (Some(sequence), Some(tags)) = (&self.sequence, &self.tags) else { return };
        let Some((&last, earlier)) = self.snapshot_lengths.split_last() else { return };
        if chunk.tokens.end > last {
            return;
        }
        if cache.save(sequence, tags, self.unsaved_work, self.is_interim(chunk.tokens.end)) {
            self.unsaved_work = Duration::ZERO;
        }
        // The next chunk replaces the task's own snapshot, so the cache takes this one now.
        if earlier.contains(&chunk.tokens.end) {
            cache.keep(sequence.clone(), tags);
        }
        self.snapshot = Some(sequence.clone());
    }

    /// Whether the state of `len` tokens is only a stage on the way to a snapshot.
    fn is_interim(&self, len: usize) -> bool {
        !self.snapshot_lengths.contains(&len) && self.snapshot_lengths.last() > Some(&len)
    }

    /// Gives up its states, and leaves them in the cache.
    pub fn release(&mut self, cache: &mut PrefixCache) {
        let sequence = self.sequence.take().filter(|sequence| !sequence.tokens().is_empty());
        let mut snapshot = self.snapshot.take();
        let Some(tags) = &self.tags else { return };
        if let Some(sequence) = sequence {
            let work = std::mem::take(&mut self.unsaved_work);
            cache.save(&sequence, tags, work, self.is_interim(sequence.tokens().len()));
            snapshot.take_if(|_| sequence.can_truncate());
            cache.keep(sequence, tags);
        }
        if let Some(snapshot) = snapshot {
            cache.keep(snapshot, tags);
        }
    }
}

/// The end of the first message, if it is long and others follow it. Many conversations begin with
/// the same one, and a recurrent state can only be shared from a snapshot.
fn system_prompt_end(message_ends: &[usize], turn_start: usize) -> Option<usize> {
    let &end = message_ends.first()?;
    let followed = message_ends.len() > 1 || end + FEW_TOKENS < turn_start;
    (followed && (MIN_SHARED_SNAPSHOT..turn_start).contains(&end)).then_some(end)
}
