//! What the coordinator knows of one worker's slices, and the one matmul that it may have open.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use coli_kernels::MatmulRate;
use coli_kernels::format::PANEL;
use coli_proto::{SliceBudget, wire};
use tokio::sync::Notify;

use crate::policy::member::Member;
use crate::policy::split::Helper;
use crate::policy::trial::Gauge;

pub struct Holder {
    pub gauge: Gauge,
    pub budget: SliceBudget,
    /// The best that its link has been seen to carry, in bytes a second.
    pub link_rate: f64,
    /// The rows that it should keep, by matrix. No two workers have the same.
    pub dealt: HashMap<u32, Slice>,
    held: HashMap<u32, Range<usize>>,
    request: Option<Request>,
}

#[derive(Clone, PartialEq)]
pub struct Slice {
    pub rows: Range<usize>,
    pub bytes: u64,
}

pub struct Request {
    pub id: u64,
    pub weight_bytes: usize,
    pub tokens: usize,
    pub answer_bytes: usize,
    pub progress: Progress,
}

pub enum Progress {
    /// Signalled when that changes.
    Awaited(Arc<Notify>),
    Answered(Bytes),
    /// The rows have been computed at home. The worker is asked for no more until it has caught up.
    Abandoned,
}

pub enum Outcome {
    Waiting,
    Answer(Bytes),
    Lost,
}

impl Default for Holder {
    fn default() -> Self {
        Self::new(MatmulRate::NONE, 0, 1.0)
    }
}

impl Holder {
    pub fn new(rate: MatmulRate, ram_bytes: u64, link_rate: f64) -> Self {
        let (gauge, budget) = (Gauge::new(rate), SliceBudget { ram_bytes });
        Self {
            gauge,
            budget,
            link_rate,
            dealt: HashMap::new(),
            held: HashMap::new(),
            request: None,
        }
    }

    /// The worker as a split sees it, if it is idle and holds every row.
    pub fn helper(&self, member: &Member) -> Helper {
        let (rate, round_trip) = (self.gauge.current, member.speed.round_trip());
        Helper { rate, round_trip, link_rate: self.link_rate, wait: 0.0, most: 1.0 }
    }

    /// The rows of a matrix that it has been dealt and has fetched.
    pub fn usable(&self, matrix: u32) -> Option<Range<usize>> {
        let (dealt, held) = (&self.dealt.get(&matrix)?.rows, self.held.get(&matrix)?);
        Some(dealt.start.max(held.start)..dealt.end.min(held.end)).filter(|rows| !rows.is_empty())
    }

    pub fn dealt_bytes(&self) -> u64 {
        self.dealt.values().map(|slice| slice.bytes).sum()
    }

    /// The part of [`Self::dealt_bytes`] that it has fetched.
    pub fn held_bytes(&self) -> u64 {
        let is_held = |(matrix, slice): &(&u32, &Slice)| self.held.get(matrix) == Some(&slice.rows);
        self.dealt.iter().filter(is_held).map(|(_, slice)| slice.bytes).sum()
    }

    /// The RAM that its slices leave to its expert cache.
    pub fn cache_room(&self) -> u64 {
        self.budget.cache_bytes(self.dealt_bytes())
    }

    pub fn update(&mut self, report: &wire::HeldSlices) -> Result<()> {
        let is_whole =
            |rows: Range<usize>| rows.start.is_multiple_of(PANEL) && rows.end.is_multiple_of(PANEL);
        ensure!(
            report.slices.iter().all(|slice| is_whole(slice.range())),
            "its slices are impossible"
        );
        self.held = report.slices.iter().map(|slice| (slice.matrix, slice.range())).collect();
        Ok(())
    }

    pub fn is_free(&self) -> bool {
        self.request.is_none()
    }

    pub fn open(&mut self, request: Request) {
        self.request = Some(request);
    }

    pub fn hear(&mut self, answer: wire::Products) -> Result<()> {
        let request = self.request.as_mut().filter(|request| request.id == answer.id);
        let request = request.context("it answered a matmul that it was not asked for")?;
        if !answer.data.is_empty() {
            ensure!(answer.data.len() == request.answer_bytes, "its answer has the wrong length");
            let seconds = answer.busy_nanos as f64 / 1e9;
            self.gauge.learn(request.weight_bytes as f64, request.tokens, seconds);
        }
        match std::mem::replace(&mut request.progress, Progress::Answered(answer.data)) {
            Progress::Awaited(wake) => wake.notify_one(),
            _ => self.request = None,
        }
        Ok(())
    }

    /// What has become of request `id`. It is over unless the result is `Waiting`.
    pub fn outcome(&mut self, id: u64, gives_up: bool) -> Outcome {
        let Some(request) = self.request.as_mut().filter(|request| request.id == id) else {
            return Outcome::Lost;
        };
        match &mut request.progress {
            Progress::Answered(data) => {
                let data = std::mem::take(data);
                self.request = None;
                if data.is_empty() { Outcome::Lost } else { Outcome::Answer(data) }
            }
            Progress::Awaited(_) if !gives_up => Outcome::Waiting,
            progress => {
                *progress = Progress::Abandoned;
                Outcome::Lost
            }
        }
    }

    pub fn disconnect(&mut self) {
        self.held.clear();
        if let Some(Request { progress: Progress::Awaited(wake), .. }) = self.request.take() {
            wake.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn asked() -> Holder {
        let mut holder = Holder::default();
        let progress = Progress::Awaited(Arc::default());
        holder.open(Request { id: 7, weight_bytes: 100, tokens: 1, answer_bytes: 64, progress });
        holder
    }

    fn answer(id: u64, bytes: usize) -> wire::Products {
        wire::Products { id, data: vec![1; bytes].into(), busy_nanos: 0 }
    }

    #[test]
    fn a_late_worker_is_not_asked_again_until_it_has_answered() {
        let mut holder = asked();
        assert!(matches!(holder.outcome(7, false), Outcome::Waiting));
        assert!(matches!(holder.outcome(7, true), Outcome::Lost) && !holder.is_free());
        holder.hear(answer(7, 64)).unwrap();
        assert!(holder.is_free());
    }

    #[test]
    fn only_a_whole_answer_to_the_open_request_is_used() {
        assert!(asked().hear(answer(8, 64)).is_err() && asked().hear(answer(7, 60)).is_err());
        let outcome = |act: fn(&mut Holder)| {
            let mut holder = asked();
            act(&mut holder);
            (holder.outcome(7, false), holder.is_free())
        };
        assert!(matches!(outcome(|h| h.hear(answer(7, 64)).unwrap()), (Outcome::Answer(_), true)));
        assert!(matches!(outcome(|h| h.hear(answer(7, 0)).unwrap()), (Outcome::Lost, true)));
        assert!(matches!(outcome(Holder::disconnect), (Outcome::Lost, true)));
    }

    #[test]
    fn rows_are_usable_where_they_are_both_dealt_and_held() {
        let mut holder = Holder::default();
        holder.dealt.insert(3, Slice { rows: 32..96, bytes: 1 });
        let report = |rows| wire::HeldSlices { slices: vec![wire::Slice::new(3, rows)] };
        assert_eq!(holder.usable(3), None);
        holder.update(&report(0..64)).unwrap();
        assert_eq!((holder.usable(3), holder.held_bytes()), (Some(32..64), 0));
        assert!(holder.update(&report(8..64)).is_err());
    }
}
