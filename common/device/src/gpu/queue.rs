//! The card's buffers, and sending commands and bytes through them.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::codes::GRID_WIDTH;
use super::driver::{Driver, LOST, Staging};
use super::fault::Fault;
use super::kernel::{Kernel, Variant};
use super::memory::SCRATCH;
use super::schedule::{Command, Commands, Source, Transfer};

/// One submission is written while these others run.
const STAGING_BUFFERS: u64 = 3;

/// The bytes of everything that is allocated.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    pub scratch: u64,
    /// Weights travel in parcels of this size, and the transit bank holds one.
    pub parcel: u64,
    pub parcels: usize,
    /// The banks after the transit bank.
    pub banks: Vec<u64>,
}

impl Sizes {
    pub fn args(&self) -> u64 {
        (self.scratch / 16).clamp(4 << 10, 4 << 20) / 256 * 256
    }

    /// The most tensor bytes that go up with one submission.
    pub fn staged(&self) -> u64 {
        (self.scratch / 16).clamp(1 << 10, 16 << 20) / 256 * 256
    }

    pub fn read_back(&self) -> u64 {
        (self.scratch / 2).clamp(16 << 10, 32 << 20) / 256 * 256
    }

    /// The buffers for uploads, which lie in RAM or on the card as the driver likes.
    fn uploads(&self) -> u64 {
        STAGING_BUFFERS * (self.args() + self.staged()) + self.parcels as u64 * self.parcel
    }

    pub fn card_bytes(&self) -> u64 {
        self.bound().sum::<u64>() + self.args() + self.uploads()
    }

    pub fn ram_bytes(&self, unified: bool) -> u64 {
        self.read_back() + self.staged() + if unified { self.card_bytes() } else { self.uploads() }
    }

    /// The scratch buffer and the banks, in the order of their numbers.
    pub fn bound(&self) -> impl Iterator<Item = u64> {
        [self.scratch, self.parcel].into_iter().chain(self.banks.iter().copied())
    }
}

/// Words to copy back from a buffer.
#[derive(Clone, Copy)]
pub struct Span {
    pub buffer: usize,
    pub address: usize,
    pub words: usize,
}

pub struct Queue {
    driver: Arc<Driver>,
    buffers: Vec<wgpu::Buffer>,
    args: wgpu::Buffer,
    /// One for each bank.
    bind_groups: Vec<wgpu::BindGroup>,
    staging: VecDeque<Staging>,
    read_back: Staging,
    /// Only these have passed the self-test, and none is compiled later.
    pipelines: Vec<(Kernel, wgpu::ComputePipeline)>,
}

impl Queue {
    pub fn new(
        driver: &Arc<Driver>,
        sizes: &Sizes,
        kernels: &[Kernel],
        variant: Variant,
    ) -> Result<Self> {
        use wgpu::BufferUsages as Usage;
        let too_much = matches!(driver.fault, Fault::Memory(bytes) if sizes.card_bytes() > bytes);
        ensure!(!too_much, "{} is out of memory", driver.description.name);
        let storage =
            |bytes| driver.buffer(bytes, Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST);
        let buffers: Vec<_> = sizes.bound().map(storage).collect::<Result<_>>()?;
        let args = storage(sizes.args())?;
        let bind = |bank: &wgpu::Buffer| {
            let entries = (0..).zip([&buffers[SCRATCH], &args, bank]);
            let entries = entries.map(|(binding, buffer)| wgpu::BindGroupEntry {
                binding,
                resource: buffer.as_entire_binding(),
            });
            let (layout, entries) = (&driver.bindings, &entries.collect::<Vec<_>>());
            driver.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout,
                entries,
            })
        };
        let staging = |_| Staging::for_uploads(driver, sizes.args() + sizes.staged());
        let pipeline = |&kernel: &Kernel| Ok((kernel, driver.pipeline(kernel, variant)?));
        Ok(Self {
            bind_groups: buffers[1..].iter().map(bind).collect(),
            staging: (0..STAGING_BUFFERS).map(staging).collect::<Result<_>>()?,
            read_back: Staging::for_read_backs(driver, sizes.read_back())?,
            pipelines: kernels.iter().map(pipeline).collect::<Result<_>>()?,
            driver: Arc::clone(driver),
            buffers,
            args,
        })
    }

    /// Submits the commands. If `reads` are given, it waits and returns their words.
    pub fn submit(
        &mut self,
        commands: &Commands,
        staged: &[u32],
        parcel: Option<&mut Staging>,
        reads: &[Span],
    ) -> Result<Vec<u32>> {
        let mut staging = self.staging.pop_front().context("an earlier submission failed")?;
        staging.wait(&self.driver)?;
        let staged_at = (4 * commands.args.len()).next_multiple_of(8);
        staging.write(0, bytemuck::cast_slice(&commands.args))?;
        staging.write(staged_at, bytemuck::cast_slice(staged))?;
        staging.buffer.unmap();
        parcel.iter().for_each(|parcel| parcel.buffer.unmap());

        let mut encoder = self.driver.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(
            &staging.buffer,
            0,
            &self.args,
            0,
            4 * commands.args.len() as u64,
        );
        let is_dispatch = |command: &Command| matches!(command, Command::Dispatch { .. });
        for run in commands.list.chunk_by(|a, b| is_dispatch(a) && is_dispatch(b)) {
            let Command::Transfer(Transfer { source, buffer, address, words }) = run[0] else {
                self.dispatch(&mut encoder.begin_compute_pass(&Default::default()), run)?;
                continue;
            };
            let (to, at, bytes) = (&self.buffers[buffer], 4 * address as u64, 4 * words as u64);
            match source {
                Source::Zeros => encoder.clear_buffer(to, at, Some(bytes)),
                Source::Staged(from) => {
                    encoder.copy_buffer_to_buffer(
                        &staging.buffer,
                        (staged_at + 4 * from) as u64,
                        to,
                        at,
                        bytes,
                    );
                }
                Source::Parcel => {
                    encoder.copy_buffer_to_buffer(
                        &parcel.as_ref().context("no parcel")?.buffer,
                        0,
                        to,
                        at,
                        bytes,
                    );
                }
            }
        }
        let mut end = 0;
        for &Span { buffer, address, words } in reads {
            let (from, bytes) = (&self.buffers[buffer], 4 * words as u64);
            encoder.copy_buffer_to_buffer(
                from,
                4 * address as u64,
                &self.read_back.buffer,
                end,
                bytes,
            );
            end += bytes;
        }

        let submission = self.driver.queue.submit([encoder.finish()]);
        self.driver.check()?;
        let submission = submission.context(LOST)?;
        for used in parcel.into_iter().chain([&mut staging]) {
            used.map_after(Some(submission.clone()), wgpu::MapMode::Write, used.buffer.size());
        }
        self.staging.push_back(staging);
        if end == 0 {
            return Ok(Vec::new());
        }
        self.read_back.map_after(Some(submission), wgpu::MapMode::Read, end);
        self.read_back.wait(&self.driver)?;
        let words = bytemuck::pod_collect_to_vec(
            &self.read_back.buffer.get_mapped_range(..end).ok().context(LOST)?,
        );
        self.read_back.buffer.unmap();
        Ok(words)
    }

    fn dispatch(&self, pass: &mut wgpu::ComputePass, commands: &[Command]) -> Result<()> {
        for command in commands {
            let &Command::Dispatch { kernel, bank, args, groups } = command else { continue };
            let known = self.pipelines.iter().find(|(own, _)| *own == kernel);
            pass.set_pipeline(
                &known.with_context(|| format!("the kernel {kernel} was not tested"))?.1,
            );
            pass.set_bind_group(0, &self.bind_groups[bank - 1], &[]);
            pass.set_immediates(0, &(args as u32).to_le_bytes());
            let groups = groups as u32;
            pass.dispatch_workgroups(groups.min(GRID_WIDTH), groups.div_ceil(GRID_WIDTH), 1);
        }
        Ok(())
    }

    /// Gives the memory back, after a failure.
    pub fn release(&mut self) {
        self.buffers.iter().for_each(wgpu::Buffer::destroy);
    }
}
