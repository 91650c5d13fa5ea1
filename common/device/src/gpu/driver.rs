//! An open device: its buffers, its pipelines, waiting for it, and whether it has failed.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;

use super::adapter::{Adapter, Description, FEATURES, Kind};
use super::fault::Fault;
use super::kernel::{Kernel, Variant};
use super::shader::{BINDINGS, Shader};

/// A card that has finished nothing for this long has hung.
pub const PATIENCE: Duration = Duration::from_secs(30);
pub const LOST: &str = "the device was lost";
/// Waking from a driver's wait takes longer than a decode layer, so short waits spin.
const SPIN: Duration = Duration::from_millis(2);

pub struct Driver {
    pub description: Description,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub bindings: wgpu::BindGroupLayout,
    pub fault: Fault,
    layout: wgpu::PipelineLayout,
    cache: Option<wgpu::PipelineCache>,
    pipelines: Mutex<Vec<Compiled>>,
    failure: Arc<OnceLock<String>>,
}

struct Compiled {
    kernel: Kernel,
    variant: Variant,
    pipeline: wgpu::ComputePipeline,
}

impl Driver {
    /// `cached` is what [`Self::compiled_pipelines`] gave in an earlier run.
    pub fn open(adapter: &Adapter, cached: Option<&[u8]>, fault: Fault) -> Result<Arc<Self>> {
        let caching = adapter.raw.features() & wgpu::Features::PIPELINE_CACHE;
        let request = adapter.raw.request_device(&wgpu::DeviceDescriptor {
            required_features: FEATURES | caching,
            required_limits: adapter.raw.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        });
        let (device, queue) = pollster::block_on(request)?;
        let failure = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (Arc::clone(&failure), Arc::clone(&failure));
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            on_error
                .get_or_init(|| error.to_string().split_whitespace().collect::<Vec<_>>().join(" "));
        }));
        device.set_device_lost_callback(move |_, _| drop(on_loss.set(LOST.into())));

        let entry = |binding| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: binding == 1 },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let entries: Vec<_> = (0..BINDINGS).map(entry).collect();
        let bindings = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: None,
            entries: &entries,
        });
        let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &[Some(&bindings)],
            immediate_size: 4,
        });
        let descriptor =
            wgpu::PipelineCacheDescriptor { label: None, data: cached, fallback: true };
        // SAFETY: the data is this driver's own, and the caller has checked its checksum.
        let cache =
            (!caching.is_empty()).then(|| unsafe { device.create_pipeline_cache(&descriptor) });
        let (description, pipelines) = (adapter.description.clone(), Mutex::default());
        Ok(Arc::new(Self {
            description,
            device,
            queue,
            bindings,
            fault,
            layout,
            cache,
            pipelines,
            failure,
        }))
    }

    /// Why the device can be used no longer, if so.
    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    pub fn fail(&self, reason: impl Into<String>) {
        self.failure.get_or_init(|| reason.into());
    }

    pub fn check(&self) -> Result<()> {
        self.failure().map_or(Ok(()), |reason| bail!("{} failed: {reason}", self.description.name))
    }

    /// Runs calls to wgpu, which panics in some of them once the device is lost.
    pub fn guarded<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check()?;
        let outcome = catch_unwind(AssertUnwindSafe(calls));
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!(LOST)));
        if let Err(error) = &outcome {
            self.fail(format!("{error:#}"));
        }
        self.check().and(outcome)
    }

    /// Running out of memory here leaves the device usable.
    pub fn buffer(&self, bytes: u64, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let buffer = self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: bytes.max(256).next_multiple_of(16),
            usage,
            mapped_at_creation: false,
        });
        match pollster::block_on(scope.pop()) {
            Some(_) => bail!("{} is out of memory", self.description.name),
            None => self.check().map(|()| buffer),
        }
    }

    pub fn pipeline(&self, kernel: Kernel, variant: Variant) -> Result<wgpu::ComputePipeline> {
        let mut all = self.pipelines.lock();
        if let Some(known) =
            all.iter().find(|known| (known.kernel, known.variant) == (kernel, variant))
        {
            return Ok(known.pipeline.clone());
        }
        let compiled = self.guarded(|| self.compile(kernel, variant));
        let pipeline = compiled.with_context(|| format!("cannot compile the kernel {kernel}"))?;
        all.push(Compiled { kernel, variant, pipeline: pipeline.clone() });
        Ok(pipeline)
    }

    fn compile(&self, kernel: Kernel, variant: Variant) -> Result<wgpu::ComputePipeline> {
        let mut source = kernel.source(variant);
        if self.fault == Fault::Driver {
            source = source.replace("(u32(guess) + 1u) >> 1u", "u32(guess) >> 1u");
        }
        let shader = Shader::parse(&source)?;
        let mut descriptor = wgpu::ShaderModuleDescriptorPassthrough::default();
        let mut entry = "main".to_owned();
        if cfg!(target_vendor = "apple") {
            let (source, name) = shader.msl()?;
            (descriptor.msl, entry) = (Some(source.into()), name);
        } else {
            descriptor.spirv = Some(shader.spirv()?.into());
        }
        let workgroup_size = (shader.workgroup_size(), 1, 1);
        descriptor.entry_points =
            vec![wgpu::PassthroughShaderEntryPoint { name: Cow::Borrowed(&entry), workgroup_size }]
                .into();
        // SAFETY: naga has validated the shader, its bindings are those of the layout, and the host
        // keeps every address within its buffer.
        let module = unsafe { self.device.create_shader_module_passthrough(descriptor) };
        Ok(self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&self.layout),
            module: &module,
            entry_point: Some(&entry),
            compilation_options: Default::default(),
            cache: self.cache.as_ref(),
        }))
    }

    pub fn compiled_pipelines(&self) -> Option<Vec<u8>> {
        self.cache.as_ref()?.get_data()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if self.failure().is_some() {
            // Dropping the queue waits for it, and a hung card may never answer.
            std::mem::forget(self.queue.clone());
        }
    }
}

/// A buffer that the host writes or reads, and that the card uses in between.
pub struct Staging {
    pub buffer: wgpu::Buffer,
    mapping: Option<Mapping>,
}

struct Mapping {
    after: Option<wgpu::SubmissionIndex>,
    done: Receiver<Result<(), wgpu::BufferAsyncError>>,
}

impl Staging {
    pub fn for_uploads(driver: &Driver, bytes: u64) -> Result<Self> {
        let buffer =
            driver.buffer(bytes, wgpu::BufferUsages::MAP_WRITE | wgpu::BufferUsages::COPY_SRC)?;
        let mut staging = Self { buffer, mapping: None };
        staging.map_after(None, wgpu::MapMode::Write, bytes);
        Ok(staging)
    }

    pub fn for_read_backs(driver: &Driver, bytes: u64) -> Result<Self> {
        let buffer =
            driver.buffer(bytes, wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST)?;
        Ok(Self { buffer, mapping: None })
    }

    /// Asks for the first `bytes` to be mapped once a submission is done.
    pub fn map_after(
        &mut self,
        after: Option<wgpu::SubmissionIndex>,
        mode: wgpu::MapMode,
        bytes: u64,
    ) {
        let (sender, done) = mpsc::channel();
        self.buffer.map_async(mode, ..bytes, move |outcome| drop(sender.send(outcome)));
        self.mapping = Some(Mapping { after, done });
    }

    /// Waits until the buffer is mapped.
    pub fn wait(&mut self, driver: &Driver) -> Result<()> {
        let Some(Mapping { after, done }) = self.mapping.take() else { return Ok(()) };
        // A software device needs the core itself.
        let spin = if driver.description.kind == Kind::Software { Duration::ZERO } else { SPIN };
        let (start, hung) =
            (Instant::now(), || anyhow!("it did not answer in {} s", PATIENCE.as_secs()));
        let outcome = loop {
            if let Ok(outcome) = done.try_recv() {
                break outcome;
            } else if start.elapsed() >= spin {
                let wait =
                    wgpu::PollType::Wait { submission_index: after, timeout: Some(PATIENCE) };
                driver.device.poll(wait).map_err(|_| hung())?;
                // Another thread's poll may be the one that calls back.
                break done.recv_timeout(PATIENCE).map_err(|_| hung())?;
            }
            driver.device.poll(wgpu::PollType::Poll)?;
        };
        outcome.map_err(|_| anyhow!(LOST))
    }

    /// Writes whole words into the mapped buffer.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() {
            let range = offset as u64..(offset + bytes.len()) as u64;
            self.buffer.get_mapped_range_mut(range).ok().context(LOST)?.copy_from_slice(bytes);
        }
        Ok(())
    }
}
