//! When a read may start and which copy serves it. Time is passed in; nothing here waits.

use std::time::{Duration, Instant};

/// Assumed until a drive has been timed; high, so that every drive is tried.
const UNTIMED_SPEED: f64 = 20e9;
/// A drive that has been passed over this long is timed afresh.
const RETIME_AFTER: Duration = Duration::from_secs(10);
/// After this many failures in a row, a drive is the last resort until it is timed afresh.
const FAILURES_TOLERATED: u32 = 3;

pub struct Drives {
    /// The most that each drive may deliver, in bytes a second.
    limit: Option<f64>,
    drives: Vec<Drive>,
}

#[derive(Clone)]
struct Drive {
    /// When the limit has been paid for everything booked so far.
    paid_until: Instant,
    /// The bytes of the reads that are booked and not yet finished.
    queued_bytes: u64,
    last_finish: Instant,
    /// The bytes of recent reads, and the time for which they kept the drive busy. Both decay.
    timed_bytes: f64,
    timed_seconds: f64,
    failures: u32,
}

#[derive(Clone, Copy)]
pub enum Ending {
    Delivered,
    GivenUp,
    Failed,
}

/// A read's place on a drive, to be handed back to [`Drives::finish`].
#[derive(Debug)]
pub struct Booking {
    pub drive: usize,
    pub start: Instant,
    bytes: u64,
}

impl Drives {
    pub fn new(count: usize, limit: Option<f64>, now: Instant) -> Self {
        let idle = Drive {
            paid_until: now,
            queued_bytes: 0,
            last_finish: now,
            timed_bytes: 0.0,
            timed_seconds: 0.0,
            failures: 0,
        };
        Self { limit, drives: vec![idle; count] }
    }

    /// Books a read on whichever of `copies` would be done with it first.
    pub fn book(&mut self, copies: &[usize], bytes: u64, now: Instant) -> Option<Booking> {
        let index = copies.iter().copied().min_by_key(|&index| {
            let drive = &self.drives[index];
            let failing = drive.failures >= FAILURES_TOLERATED && !drive.is_forgotten(now);
            (failing, self.done_at(drive, bytes, now))
        })?;
        let cost = self.cost(bytes);
        let drive = &mut self.drives[index];
        // A read is paid for after it starts, which allows one record of burst and no more.
        let start = drive.paid_until.max(now);
        drive.paid_until = start + cost;
        drive.queued_bytes += bytes;
        Some(Booking { drive: index, start, bytes })
    }

    /// When the limit lets some drive start another read.
    pub fn free_at(&self) -> Option<Instant> {
        self.drives.iter().map(|drive| drive.paid_until).min()
    }

    /// Bytes a second from all drives that have been timed.
    pub fn speed(&self) -> Option<f64> {
        let limit = self.limit.unwrap_or(f64::INFINITY);
        let speeds = self.drives.iter().filter_map(Drive::speed);
        speeds.map(|speed| speed.min(limit)).reduce(|sum, speed| sum + speed)
    }

    /// The number of drives, if they are under a limit.
    pub fn limited_count(&self) -> Option<usize> {
        self.limit.map(|_| self.drives.len())
    }

    /// The drive time lost by starting a read of `bytes` and giving it up after `piece`.
    pub fn commitment(&self, bytes: u64, piece: u64) -> Duration {
        let fastest = self.drives.iter().filter_map(Drive::speed).reduce(f64::max);
        Duration::from_secs_f64(piece as f64 / fastest.unwrap_or(UNTIMED_SPEED))
            .max(self.cost(bytes))
    }

    pub fn finish(&mut self, booking: Booking, ending: Ending, now: Instant) {
        let drive = &mut self.drives[booking.drive];
        drive.queued_bytes -= booking.bytes;
        match ending {
            Ending::Delivered => {
                // Overlapping reads share the drive, so each is charged from the last one's end.
                let busy = now.saturating_duration_since(booking.start.max(drive.last_finish));
                drive.timed_bytes = drive.timed_bytes * 0.9 + booking.bytes as f64;
                drive.timed_seconds = drive.timed_seconds * 0.9 + busy.as_secs_f64();
                drive.failures = 0;
            }
            Ending::GivenUp => {}
            Ending::Failed => drive.failures = drive.failures.saturating_add(1),
        }
        drive.last_finish = now;
    }

    fn done_at(&self, drive: &Drive, bytes: u64, now: Instant) -> Instant {
        let speed = drive.speed().filter(|_| !drive.is_forgotten(now)).unwrap_or(UNTIMED_SPEED);
        let reading = Duration::from_secs_f64((drive.queued_bytes + bytes) as f64 / speed);
        (now + reading).max(drive.paid_until.max(now) + self.cost(bytes))
    }

    fn cost(&self, bytes: u64) -> Duration {
        self.limit.map_or(Duration::ZERO, |limit| Duration::from_secs_f64(bytes as f64 / limit))
    }
}

impl Drive {
    fn speed(&self) -> Option<f64> {
        (self.timed_seconds > 0.0).then(|| self.timed_bytes / self.timed_seconds)
    }

    fn is_forgotten(&self, now: Instant) -> bool {
        self.queued_bytes == 0 && now > self.last_finish + RETIME_AFTER
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1_000_000;

    fn after(origin: Instant, millis: u64) -> Instant {
        origin + Duration::from_millis(millis)
    }

    #[test]
    fn the_limit_allows_one_record_of_burst_however_long_the_pause() {
        let origin = Instant::now();
        let mut drives = Drives::new(1, Some(100e6), origin);
        let late = after(origin, 60_000);
        let starts = [(); 3].map(|()| drives.book(&[0], MB, late).unwrap().start);
        assert_eq!(starts, [late, after(late, 10), after(late, 20)]);
        assert_eq!(drives.free_at(), Some(after(late, 30)));
    }

    #[test]
    fn limited_copies_take_turns_and_a_lone_copy_takes_all() {
        let now = Instant::now();
        let mut drives = Drives::new(2, Some(100e6), now);
        assert_eq!([(); 4].map(|()| drives.book(&[0, 1], MB, now).unwrap().drive), [0, 1, 0, 1]);
        assert_eq!([(); 2].map(|()| drives.book(&[1], MB, now).unwrap().drive), [1, 1]);
        assert!(drives.book(&[], MB, now).is_none());
    }

    #[test]
    fn a_failing_drive_is_the_last_resort_for_a_while() {
        let now = Instant::now();
        let mut drives = Drives::new(2, None, now);
        let mut attempt = |copies: &[usize], now| {
            let booking = drives.book(copies, MB, now).unwrap();
            let drive = booking.drive;
            drives.finish(booking, [Ending::Failed, Ending::GivenUp][drive], now);
            drive
        };
        assert_eq!([(); 5].map(|()| attempt(&[0, 1], now)), [0, 0, 0, 1, 1]);
        assert_eq!([attempt(&[0], now), attempt(&[0, 1], after(now, 11_000))], [0, 0]);
    }

    #[test]
    fn reads_are_shared_by_measured_speed() {
        let mut now = Instant::now();
        let mut drives = Drives::new(2, None, now);
        let millis_per_read = [1, 3];
        let mut served = [0; 2];
        for _ in 0..50 {
            served = [0; 2];
            for booking in [(); 8].map(|()| drives.book(&[0, 1], MB, now).unwrap()) {
                served[booking.drive] += 1;
                let end = after(now, served[booking.drive] * millis_per_read[booking.drive]);
                drives.finish(booking, Ending::Delivered, end);
            }
            now = after(now, 30);
        }
        assert_eq!(served, [6, 2]);
    }
}
