//! Results on stdout, and the figures that follow them on stderr.

use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use coli_engine::Stats;
use coli_engine::card::CardStats;
use comfy_table::{Row, Table, presets};
use indicatif::DecimalBytes;
use serde::Serialize;
use serde_json::{Map, Value};

/// Prints a line of results. Unlike `println!`, it does not panic on a closed pipe.
pub fn line(text: impl Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string(value)?)
}

/// Lays rows out in columns without borders. A heading is just the first row, and a cell may hold
/// several lines.
pub fn table(rows: impl IntoIterator<Item: Into<Row>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// Tells the user something on stderr, whatever the level of the logs.
pub fn note(text: impl Display) {
    // Nobody is left to tell if stderr is closed.
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// The part of a footer that says how an answer may differ from the model's own.
pub fn lossy_warning(experts_changed: Option<f64>, lossy_past: Option<usize>) -> Option<String> {
    let experts = experts_changed.map(|share| format!("{:.1}% of experts changed", share * 100.0));
    let indexer = lossy_past.map(|limit| format!("no indexer past {limit} tokens"));
    let causes: Vec<_> = experts.into_iter().chain(indexer).collect();
    (!causes.is_empty()).then(|| format!("LOSSY: {}", causes.join(", ")))
}

/// Tokens, and the time that they took.
#[derive(Clone, Copy, Default)]
pub struct Pace {
    pub tokens: usize,
    pub time: Duration,
}

impl Pace {
    pub fn per_second(self) -> Option<f64> {
        (self.tokens > 0 && !self.time.is_zero())
            .then(|| self.tokens as f64 / self.time.as_secs_f64())
    }
}

/// The `stats` object of `--json`.
#[derive(Serialize)]
pub struct Report {
    pub prefill_tokens: usize,
    pub decode_tokens: usize,
    pub prefill_tok_s: Option<f64>,
    pub decode_tok_s: Option<f64>,
    pub hit_rate: Option<f64>,
    pub bytes_read: u64,
    pub remote_share: Option<f64>,
    /// The share of dense weight bytes that workers multiplied.
    pub dense_remote_share: f64,
    pub gpu: Option<CardStats>,
    pub peak_rss_bytes: u64,
    /// The share of routed experts that a shortcut replaced or dropped.
    pub experts_changed: Option<f64>,
    /// The number of tokens past which the weights depart from the model, if the context is longer.
    pub lossy_past: Option<usize>,
    /// The engine's time by phase.
    pub seconds: Map<String, Value>,
    #[serde(skip)]
    stats: Stats,
}

impl Report {
    pub fn new(prefill: Pace, decode: Pace, stats: Stats) -> Self {
        let seconds = stats
            .phases()
            .map(|(phase, time)| (phase.replace(' ', "_"), time.as_secs_f64().into()));
        Self {
            prefill_tokens: prefill.tokens,
            decode_tokens: decode.tokens,
            prefill_tok_s: prefill.per_second(),
            decode_tok_s: decode.per_second(),
            hit_rate: stats.experts.hit_rate(),
            bytes_read: stats.experts.bytes_read,
            remote_share: stats.experts.remote_share(),
            dense_remote_share: stats.dense.remote_share(),
            gpu: stats.gpu,
            peak_rss_bytes: coli_host::peak_rss_bytes(),
            experts_changed: stats.routes.share_changed(),
            lossy_past: stats.lossy_past,
            seconds: seconds.into_iter().collect(),
            stats,
        }
    }

    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    /// Tokens, speed, hit rate and memory in one line.
    pub fn footer(&self) -> String {
        let pace = |name, tokens, speed: Option<f64>| match speed {
            Some(speed) => Some(format!(
                "{name}{tokens} tok · {speed:.*} tok/s",
                if speed < 10.0 { 2 } else { 1 }
            )),
            None => (tokens > 0).then(|| format!("{name}{tokens} tok")),
        };
        let parts = [
            pace("", self.decode_tokens, self.decode_tok_s),
            pace("prefill ", self.prefill_tokens, self.prefill_tok_s),
            self.hit_rate.map(|rate| format!("hit {:.0}%", rate * 100.0)),
            self.remote_share
                .filter(|share| *share > 0.0)
                .map(|share| format!("remote {:.0}%", share * 100.0)),
            (self.dense_remote_share > 0.0)
                .then(|| format!("dense remote {:.0}%", self.dense_remote_share * 100.0)),
            self.gpu.map(|gpu| {
                let hits = gpu.counts.expert_hits as f64 / self.stats.experts.uses.max(1) as f64;
                if gpu.failed {
                    "GPU failed".into()
                } else {
                    format!("GPU hit {:.0}%", hits * 100.0)
                }
            }),
            lossy_warning(self.experts_changed, self.lossy_past),
            Some(format!("RSS {}", DecimalBytes(self.peak_rss_bytes))),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" · ")
    }

    /// Writes the footer to stderr, and with `profile` the time by phase.
    pub fn show(&self, profile: bool) {
        note(self.footer());
        if profile {
            let phases = self.stats.phases().map(|(phase, time)| (phase, time.as_secs_f64()));
            let total = phases.iter().map(|(_, seconds)| seconds).sum::<f64>().max(1e-9);
            note(table(phases.map(|(phase, seconds)| {
                let percent = seconds / total * 100.0;
                [format!("  {phase}"), format!("{seconds:9.3} s"), format!("{percent:5.1}%")]
            })));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_table_aligns_by_width_on_the_screen_and_has_no_margins() {
        let rows = [["name", "state"], ["工作者", "ready\nagain"]];
        assert_eq!(super::table(rows), "name    state\n工作者  ready\n        again");
    }
}
