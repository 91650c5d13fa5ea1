//! Progress of long work: a bar on a terminal, a log line every few seconds elsewhere.

use std::fmt::Write;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use indicatif::{
    DecimalBytes, HumanDuration, ProgressBar, ProgressDrawTarget, ProgressState, ProgressStyle,
};
use parking_lot::Mutex;
use serde::Serialize;

/// Work shorter than this shows nothing.
const QUIET_START: Duration = Duration::from_millis(700);
const LOG_INTERVAL: Duration = Duration::from_secs(5);

static RUNNING: LazyLock<Mutex<Vec<Weak<Task>>>> = LazyLock::new(Mutex::default);

/// One piece of long work. Clones share it, and it ends when the last is dropped.
#[derive(Clone)]
pub struct Progress(Arc<Task>);

struct Task {
    label: String,
    in_bytes: bool,
    bar: ProgressBar,
    next_report: Mutex<Instant>,
    /// The caller's own forecast of the time left.
    left: Arc<Mutex<Option<Duration>>>,
}

/// How far a piece of work has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Snapshot {
    pub label: String,
    pub done: u64,
    pub total: u64,
}

/// The most recently started work that is still running.
pub fn current() -> Option<Snapshot> {
    let task = RUNNING.lock().iter().rev().find_map(Weak::upgrade)?;
    Some(Snapshot {
        label: task.label.clone(),
        done: task.bar.position(),
        total: task.bar.length().unwrap_or(0),
    })
}

impl Progress {
    pub fn bytes(label: impl Into<String>, total: u64) -> Self {
        let template = "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec}, {left} left";
        Self::start(label.into(), total, true, template)
    }

    pub fn items(label: impl Into<String>, total: u64) -> Self {
        let template = "{msg} {wide_bar} {pos}/{len} {per_sec:1}, {left} left";
        Self::start(label.into(), total, false, template)
    }

    fn start(label: String, total: u64, in_bytes: bool, template: &str) -> Self {
        let style = ProgressStyle::with_template(template).expect("the templates are constant");
        let left = Arc::<Mutex<Option<Duration>>>::default();
        let forecast = Arc::clone(&left);
        let style = style.with_key("left", move |state: &ProgressState, out: &mut dyn Write| {
            let _ = write!(out, "{:#}", HumanDuration(forecast.lock().unwrap_or(state.eta())));
        });
        let bar = ProgressBar::with_draw_target(Some(total), ProgressDrawTarget::hidden())
            .with_style(style)
            .with_message(label.clone());
        let next_report = Mutex::new(Instant::now() + QUIET_START);
        let task = Arc::new(Task { label, in_bytes, bar, next_report, left });
        let mut running = RUNNING.lock();
        running.retain(|task| task.strong_count() > 0);
        running.push(Arc::downgrade(&task));
        Self(task)
    }

    pub fn add(&self, amount: u64) {
        self.0.bar.inc(amount);
        self.0.report();
    }

    /// Gives the time left, for work that does not go on at the pace so far.
    pub fn set_left(&self, left: Duration) {
        *self.0.left.lock() = Some(left);
    }

    /// Counts work that an earlier run did, without it inflating the rate.
    pub fn skip(&self, amount: u64) {
        self.0.bar.inc(amount);
        self.0.bar.reset_eta();
    }
}

impl Task {
    fn report(&self) {
        let now = Instant::now();
        let Some(mut next) = self.next_report.try_lock().filter(|next| now >= **next) else {
            return;
        };
        *next = now + LOG_INTERVAL;
        if self.bar.is_hidden() {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        if !self.bar.is_hidden() {
            return;
        }
        let (done, total) = (self.bar.position(), self.bar.length().unwrap_or(0));
        let forecast = *self.left.lock();
        let (rate, left) = (self.bar.per_sec(), HumanDuration(forecast.unwrap_or(self.bar.eta())));
        let label = &self.label;
        if self.in_bytes {
            let [done, total, rate] = [done, total, rate as u64].map(DecimalBytes);
            tracing::info!("{label}: {done} of {total}, {rate}/s, {left} left");
        } else {
            tracing::info!("{label}: {done} of {total}, {rate:.1}/s, {left} left");
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn running_work_can_be_observed_until_it_ends() {
        let progress = Progress::items("counting", 10);
        progress.skip(3);
        progress.clone().add(2);
        assert_eq!(current(), Some(Snapshot { label: "counting".into(), done: 5, total: 10 }));
        drop(progress);
        assert_eq!(current(), None);
    }
}
