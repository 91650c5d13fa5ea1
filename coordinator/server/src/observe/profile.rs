//! One sentence on where a turn's time went. Every panel that names a bottleneck shows this one.

use coli_cluster::{Wait, Waits};
use coli_engine::Stats;

/// Names the largest part of the time and what would shrink it, unless nothing was computed. The
/// wait for workers is divided among its causes in the proportions of `waits`.
pub fn bottleneck(work: &Stats, waits: &Waits) -> Option<String> {
    let waited = waits.disk.seconds + waits.compute.seconds + waits.network.seconds;
    let share = |wait: &Wait| if waited > 0.0 { wait.seconds / waited } else { 0.0 };
    let for_workers = |share: f64| share * work.experts.network_wait.as_secs_f64();
    let parts = [
        (
            (work.attention + work.head).as_secs_f64(),
            ("Attention and the other dense layers", &None),
            "a faster coordinator or --quant would help, and workers only over fast links",
        ),
        (
            work.expert_compute.as_secs_f64(),
            ("Computing experts", &None),
            "more cores, --quant or workers would help",
        ),
        (
            work.experts.disk_wait.as_secs_f64(),
            ("Waiting for the disk", &None),
            "more RAM, --mirror or workers would help",
        ),
        (
            for_workers(share(&waits.disk)),
            ("Waiting for workers' disks", &waits.disk.worker),
            "more RAM or workers would help",
        ),
        (
            for_workers(share(&waits.compute)),
            ("Waiting for workers' arithmetic", &waits.compute.worker),
            "more cores or workers would help",
        ),
        (
            for_workers(1.0 - share(&waits.disk) - share(&waits.compute)),
            ("Waiting for the network", &waits.network.worker),
            "faster, wired links would help",
        ),
    ];
    let total: f64 = parts.iter().map(|part| part.0).sum();
    let (seconds, (what, worker), remedy) = parts.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
    let percent = 100.0 * seconds / total;
    let most = worker.as_ref().map(|name| format!(", above all for {name}")).unwrap_or_default();
    (total > 0.0).then(|| format!("{what} took {percent:.0}% of the time{most}; {remedy}."))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_largest_part_is_named_with_its_share() {
        let (mut work, mut waits) = (Stats::default(), Waits::default());
        assert_eq!(bottleneck(&work, &waits), None);
        (work.attention, work.head) = (Duration::from_secs(2), Duration::from_secs(2));
        work.expert_compute = Duration::from_secs(3);
        work.experts.network_wait = Duration::from_secs(1);
        assert!(bottleneck(&work, &waits).unwrap().contains("dense layers took 50%"));
        work.experts.disk_wait = Duration::from_secs(24);
        assert!(bottleneck(&work, &waits).unwrap().starts_with("Waiting for the disk took 75%"));

        work.experts.network_wait = Duration::from_secs(69);
        waits.disk = Wait { seconds: 2.0, worker: Some("attic".into()) };
        waits.network.seconds = 1.0;
        let expected = "Waiting for workers' disks took 46% of the time, above all for attic;";
        assert!(bottleneck(&work, &waits).unwrap().starts_with(expected));
    }
}
