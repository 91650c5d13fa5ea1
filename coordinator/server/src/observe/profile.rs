//! One sentence on where a turn's time went.

use std::time::Duration;

use coli_engine::Stats;

struct Part {
    time: Duration,
    what: &'static str,
    remedy: &'static str,
}

/// Names the largest part of the time and what would shrink it, unless nothing was computed.
pub fn bottleneck(work: &Stats) -> Option<String> {
    let parts = [
        Part {
            time: work.attention + work.head,
            what: "Attention and the other dense layers",
            remedy: "a faster coordinator or --quant would help, and more workers would not",
        },
        Part {
            time: work.expert_compute,
            what: "Computing experts",
            remedy: "more cores, --quant or workers would help",
        },
        Part {
            time: work.experts.disk_wait,
            what: "Waiting for the disk",
            remedy: "more RAM, --mirror or workers would help",
        },
        Part {
            time: work.experts.network_wait,
            what: "Waiting for workers",
            remedy: "the cluster's own bottleneck says if that is their disks, their cores or the network",
        },
    ];
    let total: f64 = parts.iter().map(|part| part.time.as_secs_f64()).sum();
    let Part { time, what, remedy } = parts.into_iter().max_by_key(|part| part.time)?;
    let percent = 100.0 * time.as_secs_f64() / total;
    (total > 0.0).then(|| format!("{what} took {percent:.0}% of the time; {remedy}."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_part_is_named_with_its_share() {
        let mut work = Stats::default();
        assert_eq!(bottleneck(&work), None);
        (work.attention, work.head) = (Duration::from_secs(2), Duration::from_secs(2));
        work.expert_compute = Duration::from_secs(3);
        work.experts.network_wait = Duration::from_secs(1);
        assert!(bottleneck(&work).unwrap().contains("dense layers took 50%"));
        work.experts.disk_wait = Duration::from_secs(24);
        assert!(bottleneck(&work).unwrap().starts_with("Waiting for the disk took 75%"));
    }
}
