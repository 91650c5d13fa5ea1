//! Putting recorded operations into as few dispatches as their dependencies allow. This does no I/O.
//!
//! An operation joins the earliest dispatch of its kernel that runs after whatever it depends on.
//! Dispatch `i` has three times: its transfers happen at `3i`, its row instructions at `3i + 1`, where
//! each sees what earlier ones did to the same row, and it is over at `3i + 2`.

use std::sync::atomic::Ordering::Relaxed;

use super::kernel::Kernel;
use super::memory::{Block, TRANSIT};

/// The blocks that an operation touches.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub reads: &'a [&'a Block],
    pub writes: &'a [&'a Block],
}

/// Independent work for some workgroups of a kernel.
pub struct Job {
    pub groups: usize,
    pub args: Vec<u32>,
}

pub struct Instruction {
    pub rows: usize,
    pub bank: Option<usize>,
    pub words: Vec<u32>,
    /// It touches what belongs to other rows than its own.
    pub crosses_rows: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Zeros,
    /// An address among the words that go up with the submission.
    Staged(usize),
    /// The start of the submission's parcel.
    Parcel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub source: Source,
    pub buffer: usize,
    pub address: usize,
    pub words: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Command {
    Transfer(Transfer),
    Dispatch { kernel: Kernel, bank: usize, args: usize, groups: usize },
}

/// What one submission does.
#[derive(Default)]
pub struct Commands {
    pub list: Vec<Command>,
    pub args: Vec<u32>,
}

impl Commands {
    pub fn dispatches(&self) -> u64 {
        self.list.iter().filter(|command| matches!(command, Command::Dispatch { .. })).count()
            as u64
    }
}

struct Dispatch {
    transfers: Vec<Transfer>,
    kernel: Kernel,
    bank: Option<usize>,
    /// A list of instructions is one job, with a workgroup for each row.
    jobs: Vec<Job>,
}

#[derive(Default)]
pub struct Schedule {
    /// The number of the first dispatch that has not been submitted.
    first: u64,
    dispatches: Vec<Dispatch>,
    /// The transfers after the last dispatch.
    trailing: Vec<Transfer>,
    arg_words: usize,
}

impl Access<'_> {
    fn ready(self) -> u64 {
        let written = self.reads.iter().chain(self.writes).map(|block| block.written.load(Relaxed));
        written.chain(self.writes.iter().map(|block| block.read.load(Relaxed))).max().unwrap_or(0)
    }

    fn happens(self, time: u64) {
        self.reads.iter().for_each(|block| _ = block.read.fetch_max(time, Relaxed));
        self.writes.iter().for_each(|block| block.written.store(time, Relaxed));
    }
}

impl Schedule {
    /// The arguments that [`Self::jobs`] adds to a job's own, at most.
    pub const JOB_OVERHEAD: usize = 4;

    /// The time after all that has been recorded.
    pub fn now(&self) -> u64 {
        self.time(self.dispatches.len())
    }

    fn time(&self, index: usize) -> u64 {
        3 * (self.first + index as u64)
    }

    /// The first dispatch whose transfers happen no earlier than `time`.
    fn index(&self, time: u64) -> usize {
        time.div_ceil(3).saturating_sub(self.first) as usize
    }

    pub fn arg_words(&self) -> usize {
        self.arg_words
    }

    pub fn is_empty(&self) -> bool {
        self.dispatches.is_empty() && self.trailing.is_empty()
    }

    pub fn transfer(&mut self, transfer: Transfer, access: Access) {
        let index = self.index(access.ready());
        self.dispatches
            .get_mut(index)
            .map_or(&mut self.trailing, |own| &mut own.transfers)
            .push(transfer);
        access.happens(self.time(index));
    }

    pub fn jobs(&mut self, kernel: Kernel, bank: Option<usize>, jobs: Vec<Job>, access: Access) {
        self.arg_words += jobs.iter().map(|job| job.args.len() + Self::JOB_OVERHEAD).sum::<usize>();
        let index = self.join(access.ready(), kernel, bank, |_| true);
        self.dispatches[index].jobs.extend(jobs);
        access.happens(self.time(index) + 2);
    }

    pub fn instruction(&mut self, instruction: Instruction, access: Access) {
        let Instruction { rows, bank, words, crosses_rows } = instruction;
        self.arg_words += words.len() + Self::JOB_OVERHEAD;
        let stays_in_row = u64::from(!crosses_rows || rows == 1);
        let ready = access.ready().saturating_sub(stays_in_row);
        let index = self.join(ready, Kernel::Rows, bank, |own| own.jobs[0].groups == rows);
        match self.dispatches[index].jobs.first_mut() {
            Some(list) => list.args.extend(words),
            None => self.dispatches[index].jobs.push(Job { groups: rows, args: words }),
        }
        access.happens(self.time(index) + 2 - stays_in_row);
    }

    fn join(
        &mut self,
        ready: u64,
        kernel: Kernel,
        bank: Option<usize>,
        suits: impl Fn(&Dispatch) -> bool,
    ) -> usize {
        let fits = |own: &Dispatch| {
            own.kernel == kernel && own.bank.zip(bank).is_none_or(|(a, b)| a == b) && suits(own)
        };
        let found =
            (self.index(ready)..self.dispatches.len()).find(|&index| fits(&self.dispatches[index]));
        let index = found.unwrap_or(self.dispatches.len());
        if found.is_none() {
            let transfers = std::mem::take(&mut self.trailing);
            self.dispatches.push(Dispatch { transfers, kernel, bank, jobs: Vec::new() });
        }
        self.dispatches[index].bank = self.dispatches[index].bank.or(bank);
        index
    }

    /// Hands over all that has been recorded.
    pub fn take(&mut self) -> Commands {
        self.first += self.dispatches.len() as u64 + 1;
        self.arg_words = 0;
        let Commands { mut list, mut args } = Commands::default();
        for Dispatch { transfers, kernel, bank, jobs } in self.dispatches.drain(..) {
            list.extend(transfers.into_iter().map(Command::Transfer));
            let (start, groups) = (args.len(), jobs.iter().map(|job| job.groups).sum());
            if kernel == Kernel::Rows {
                args.extend([groups, start + 2 + jobs[0].args.len()].map(|word| word as u32));
            } else {
                args.extend([groups, jobs.len()].map(|word| word as u32));
                let (mut group, mut address) = (0, start + 1 + 2 * jobs.len());
                for (index, job) in jobs.iter().enumerate() {
                    args.extend((index > 0).then_some(group as u32));
                    args.push(address as u32);
                    (group, address) = (group + job.groups, address + job.args.len());
                }
            }
            args.extend(jobs.into_iter().flat_map(|job| job.args));
            list.push(Command::Dispatch {
                kernel,
                bank: bank.unwrap_or(TRANSIT),
                args: start,
                groups,
            });
        }
        list.extend(self.trailing.drain(..).map(Command::Transfer));
        Commands { list, args }
    }
}

#[cfg(test)]
mod tests {
    use super::super::memory::{End, Memory};
    use super::*;

    #[test]
    fn work_joins_the_earliest_dispatch_that_follows_its_inputs() {
        let (mut memory, mut schedule) = (Memory::new([1 << 20]), Schedule::default());
        let [x, normed, product, other] =
            [(); 4].map(|()| memory.take(0, 16, End::Low, 0).unwrap());
        let mut instruct = |word, crosses_rows, read: &Block, written: &Block| {
            let instruction = Instruction { rows: 2, bank: None, words: vec![word], crosses_rows };
            schedule.instruction(instruction, Access { reads: &[read], writes: &[written] });
        };
        instruct(10, false, &x, &normed);
        instruct(11, true, &normed, &product);
        // This needs only the first, and the next overwrites what the second reads.
        instruct(12, false, &normed, &other);
        instruct(13, false, &x, &normed);
        let clear = Transfer { source: Source::Zeros, buffer: 0, address: 0, words: 16 };
        schedule.transfer(clear, Access { reads: &[], writes: &[&other] });
        let Commands { list, args } = schedule.take();
        assert_eq!(args, [2, 4, 10, 12, 2, 7, 11, 2, 10, 13]);
        assert_eq!((list.len(), &list[1]), (4, &Command::Transfer(clear)));
    }
}
