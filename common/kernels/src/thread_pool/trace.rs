//! The times of a step's tasks on one core, and their replay on any number of simulated cores.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::panic::Location;
use std::time::{Duration, Instant};

use coli_host::Topology;

use super::layout::Layout;

/// What one thread did in turn, with work that was cut for `threads`.
#[derive(Clone, Debug)]
pub struct Trace {
    pub threads: usize,
    pub regions: Vec<Region>,
    /// The serial work after the last region.
    pub end: Duration,
}

#[derive(Clone, Debug)]
pub struct Region {
    /// The line that started it.
    pub site: &'static Location<'static>,
    /// The serial work since the region before.
    pub before: Duration,
    pub tasks: Vec<Duration>,
}

/// Where the simulated time of all the regions of one site went.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SiteTime {
    pub site: String,
    pub regions: usize,
    pub tasks: usize,
    /// The time if the tasks were shared perfectly.
    pub busy: Duration,
    /// What the last thread took beyond that.
    pub uneven: Duration,
    pub barriers: Duration,
    /// The work on one thread that came before the regions.
    pub serial: Duration,
}

impl SiteTime {
    pub fn lost(&self) -> Duration {
        self.uneven + self.barriers + self.serial
    }
}

/// Times laps, less whatever time the thread has spent without a core.
struct Stopwatch {
    lap_start: Instant,
    /// When the thread's own clock was last read, and what it said.
    checked: (Instant, Option<Duration>),
}

impl Stopwatch {
    /// The thread's clock is a system call, and a shorter lap cannot have lost its core for long.
    const LONG_LAP: Duration = Duration::from_micros(200);

    fn start() -> Self {
        Self { checked: (Instant::now(), coli_host::thread_time()), lap_start: Instant::now() }
    }

    fn lap(&mut self) -> Duration {
        let now = Instant::now();
        let lap = now - std::mem::replace(&mut self.lap_start, now);
        if lap < Self::LONG_LAP {
            return lap;
        }
        let (then, earlier) = std::mem::replace(self, Self::start()).checked;
        let running = self.checked.1.zip(earlier).map(|(own, earlier)| own - earlier);
        lap.saturating_sub(
            running.map_or(Duration::ZERO, |running| (now - then).saturating_sub(running)),
        )
    }
}

/// Which of a matmul's tasks a recording runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recorded {
    AllTasks,
    /// The results are wrong, but the serial work finds the caches as that thread would.
    OneThreadsShare,
}

pub(super) struct Recorder {
    pub recorded: Recorded,
    regions: Vec<Region>,
    stopwatch: Stopwatch,
}

impl Recorder {
    pub fn start(recorded: Recorded) -> Self {
        Self { recorded, regions: Vec::new(), stopwatch: Stopwatch::start() }
    }

    pub fn run(&mut self, site: &'static Location<'static>, count: usize, task: impl Fn(usize)) {
        let before = self.stopwatch.lap();
        self.regions.push(Region { site, before, tasks: vec![Duration::MAX; count] });
        let tasks = self.regions.last_mut().into_iter().flat_map(|region| &mut region.tasks);
        // The recorder's own work belongs to no lap.
        self.stopwatch.lap();
        for (index, time) in tasks.enumerate() {
            task(index);
            *time = self.stopwatch.lap();
        }
    }

    pub fn finish(mut self, threads: usize) -> Trace {
        Trace { threads, end: self.stopwatch.lap(), regions: self.regions }
    }
}

impl Trace {
    /// The time that it took on the one core.
    pub fn total(&self) -> Duration {
        let regions = self.regions.iter();
        self.end + regions.flat_map(|region| region.tasks.iter().chain([&region.before])).sum()
    }

    fn is_cut_like(&self, other: &Self) -> bool {
        let cut = |region: &Region| (region.site, region.tasks.len());
        self.regions.iter().map(cut).eq(other.regions.iter().map(cut))
    }

    /// Takes the times of the serial work from a trace that is cut alike.
    pub fn take_serial_times(&mut self, other: &Self) {
        if self.is_cut_like(other) {
            self.end = other.end;
            let regions = self.regions.iter_mut().zip(&other.regions);
            regions.for_each(|(own, other)| own.before = other.before);
        }
    }

    /// The median of each time, over those traces that are cut as the last is. An interrupt in one
    /// task would otherwise hold up all of a region's simulated threads.
    pub fn median(traces: &[Self]) -> Option<Self> {
        let mut merged = traces.last()?.clone();
        let alike: Vec<_> = traces.iter().filter(|trace| trace.is_cut_like(&merged)).collect();
        let median = |time: &dyn Fn(&Self) -> Duration| {
            let mut times: Vec<_> = alike.iter().map(|trace| time(trace)).collect();
            times.sort_unstable();
            times[(times.len() - 1) / 2]
        };
        merged.end = median(&|trace| trace.end);
        for (at, region) in merged.regions.iter_mut().enumerate() {
            region.before = median(&|trace| trace.regions[at].before);
            for (task, time) in region.tasks.iter_mut().enumerate() {
                *time = median(&|trace| trace.regions[at].tasks[task]);
            }
        }
        Some(merged)
    }

    /// Replays the regions on equal cores, with the pool's own queues and stealing, and with the
    /// cost `barrier` for starting and ending each. The sites that lose most come first.
    pub fn replay(&self, barrier: Duration) -> Vec<SiteTime> {
        let layout = Layout::new(&Topology::uniform(self.threads), self.threads);
        let orders: Vec<_> =
            (0..self.threads).map(|rank| layout.visiting_order(layout.queue_of(rank))).collect();
        let end = SiteTime { site: "the end".into(), serial: self.end, ..SiteTime::default() };
        let (mut sites, mut shares) = (vec![end], Vec::new());
        for Region { site, before, tasks } in &self.regions {
            layout.share_out(&[tasks.len()], self.threads, &mut shares);
            let mut free: BinaryHeap<_> =
                (0..self.threads).map(|rank| Reverse((Duration::ZERO, rank))).collect();
            let mut last = Duration::ZERO;
            while let Some(Reverse((time, rank))) = free.pop() {
                last = time;
                let task = orders[rank].iter().find_map(|&queue| shares[queue].next());
                free.extend(task.map(|task| Reverse((time + tasks[task], rank))));
            }

            let site = format!("{}:{}", site.file(), site.line());
            let at = sites.iter().position(|known| known.site == site).unwrap_or_else(|| {
                sites.push(SiteTime { site, ..SiteTime::default() });
                sites.len() - 1
            });
            let (time, busy) =
                (&mut sites[at], tasks.iter().sum::<Duration>() / self.threads as u32);
            time.regions += 1;
            time.tasks += tasks.len();
            time.busy += busy;
            time.uneven += last - busy;
            time.barriers += if self.threads > 1 { barrier } else { Duration::ZERO };
            time.serial += *before;
        }
        sites.sort_by_key(|time| Reverse(time.lost()));
        sites
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICRO: Duration = Duration::from_micros(1);

    fn trace(threads: usize, before: u32, tasks: &[u32]) -> Trace {
        let tasks = tasks.iter().map(|&time| time * MICRO).collect();
        let region = Region { site: Location::caller(), before: before * MICRO, tasks };
        Trace { threads, regions: vec![region], end: MICRO }
    }

    #[test]
    fn a_replay_follows_a_schedule_worked_by_hand() {
        // The second thread does its own three tasks, and steals the first one's other two.
        let trace = trace(2, 5, &[10, 1, 1, 2, 2, 2]);
        let sites = trace.replay(3 * MICRO);
        let SiteTime { busy, uneven, barriers, serial, tasks, .. } = sites[0];
        assert_eq!([busy, uneven, barriers, serial], [9, 1, 3, 5].map(|time| time * MICRO));
        assert_eq!((tasks, sites[1].lost(), trace.total()), (6, MICRO, 24 * MICRO));
    }

    #[test]
    fn one_task_more_than_the_threads_doubles_a_region() {
        for (count, rounds) in [(4, 1), (128, 1), (129, 2)] {
            let sites = trace(128, 2, &vec![50; count]).replay(Duration::ZERO);
            assert_eq!(sites[0].busy + sites[0].uneven, rounds * 50 * MICRO);
        }
    }

    #[test]
    fn serial_times_come_only_from_a_trace_of_the_same_cut() {
        let mut own = trace(2, 9, &[4, 5]);
        own.take_serial_times(&trace(2, 1, &[4]));
        assert_eq!(own.total(), 19 * MICRO);
        own.take_serial_times(&trace(2, 2, &[7, 0]));
        assert_eq!(own.total(), 12 * MICRO);
    }

    #[test]
    fn the_median_drops_an_interrupt_and_a_trace_of_another_cut() {
        let traces = [&[9][..], &[900, 4], &[3, 5], &[2, 700]].map(|tasks| trace(2, 1, tasks));
        assert_eq!(Trace::median(&traces).unwrap().regions[0].tasks, [3 * MICRO, 5 * MICRO]);
    }
}
