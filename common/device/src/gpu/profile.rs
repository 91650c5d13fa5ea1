//! What is known of a driver: which kernels have passed, how they must be written and how fast they
//! are. It is found in a child process, in case the driver crashes, and kept in the state folder.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use coli_kernels::format::Format;
use coli_kernels::{NUMERICS_VERSION, ThreadPool};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::adapter::{self, Adapter, Description, Kind};
use super::driver::Driver;
use super::fault::Fault;
use super::kernel::Variant;
use super::placement::Rates;
use super::self_test::Check;
use super::speed::Stopwatch;

/// The subcommand by which the program tests a driver; it must call [`serve_self_test`].
pub const SELF_TEST_COMMAND: &str = "gpu-self-test";
/// A driver's compiler may be slow, but not this slow.
const DEADLINE: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Profile {
    pub variant: Option<Variant>,
    pub passed: Vec<Check>,
    /// What went wrong in the self-test, after which the driver is not used.
    pub fault: Option<String>,
    pub rates: Option<Rates>,
    /// The bandwidth of its memory for plain reads.
    pub read_bytes_per_s: Option<f64>,
}

/// What the child process is asked.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub device: usize,
    pub known: Profile,
    pub checks: Vec<Check>,
    pub times: bool,
    pub folder: Option<PathBuf>,
}

/// A driver's two files, which are named after it and after the kernels.
pub struct ProfileFiles(Option<PathBuf>);

impl ProfileFiles {
    pub fn new(folder: Option<&Path>, device: &Description, fault: Fault) -> Self {
        let variant = Variant { unfused: false, float_dot: false, row_threads: 64 };
        let formats = [
            Format::INT4,
            Format::Fp8,
            Format::Bf16,
            Format::Planar(coli_kernels::format::Planar::Q4K),
        ];
        let matmuls = formats.map(|format| Check::Matmul(format, format.input_form(false)));
        let checks =
            [Check::Recurrences, Check::Attention(Format::F16), Check::Indexer(Format::F16)];
        let sources = checks
            .into_iter()
            .chain(matmuls)
            .flat_map(Check::kernels)
            .map(|kernel| kernel.source(variant));
        let is_broken = matches!(fault, Fault::Driver | Fault::Crash).then_some(fault);
        let all = format!(
            "{device} {} {NUMERICS_VERSION} {is_broken:?} {}",
            env!("CARGO_PKG_VERSION"),
            sources.collect::<String>()
        );
        Self(
            folder
                .map(|folder| folder.join("gpu").join(format!("{:016x}", xxh3_64(all.as_bytes())))),
        )
    }

    fn path(&self, extension: &str) -> Option<PathBuf> {
        self.0.as_ref().map(|stem| stem.with_extension(extension))
    }

    pub fn profile(&self) -> Profile {
        self.path("json").and_then(|path| coli_host::json::read(&path).ok()).unwrap_or_default()
    }

    /// The compiled pipelines. A driver may crash on damaged ones, so they end in a checksum.
    pub fn pipelines(&self) -> Option<Vec<u8>> {
        let bytes = std::fs::read(self.path("pipelines")?).ok()?;
        let (data, checksum) = bytes.split_last_chunk()?;
        (xxh3_64(data) == u64::from_le_bytes(*checksum)).then(|| data.to_vec())
    }

    fn write(&self, extension: &str, bytes: &[u8]) {
        if let Some(Err(error)) =
            self.path(extension).map(|path| coli_host::write_atomic(&path, bytes))
        {
            tracing::warn!("the GPU will be tested again at the next start: {error:#}");
        }
    }

    pub fn save(&self, profile: &Profile) {
        self.write("json", &serde_json::to_vec(profile).unwrap_or_default());
    }
}

impl Request {
    /// Runs the checks in this process.
    pub fn run(self, adapter: &Adapter, fault: Fault) -> Result<Profile> {
        let files = ProfileFiles::new(self.folder.as_deref(), &adapter.description, fault);
        // The other faults are meant for the run that follows.
        let fault = if fault == Fault::Driver { fault } else { Fault::None };
        let (driver, mut profile) =
            (Driver::open(adapter, files.pipelines().as_deref(), fault)?, self.known);
        let mut variant = profile.variant.map_or_else(|| first_variant(&driver), Ok)?;
        if self.times && profile.rates.is_none() {
            let threads = ThreadPool::new(coli_host::default_threads());
            let prefill = |variant| {
                anyhow::Ok(
                    Stopwatch::new(&driver, variant, &[Format::INT4])?
                        .speeds(Format::INT4)?
                        .0
                        .prefill_multiply_adds_per_s,
                )
            };
            let in_floats = Variant { float_dot: true, ..variant };
            if variant != in_floats && prefill(in_floats)? > prefill(variant)? {
                (variant, profile.passed) = (in_floats, Vec::new());
            }
            let stopwatch = Stopwatch::new(&driver, variant, &[Format::INT4])?;
            profile.read_bytes_per_s = Some(stopwatch.read_bytes_per_s()?);
            profile.rates = Some(stopwatch.rates(&threads)?);
        }
        profile.variant = Some(variant);
        for check in self.checks {
            if profile.passed.contains(&check) {
                continue;
            } else if let Some(operation) = check.run(&driver, variant)? {
                profile.fault = Some(format!("{operation} does not give the CPU's bits"));
                break;
            }
            profile.passed.push(check);
        }
        if let Some(data) = driver.compiled_pipelines() {
            files.write("pipelines", &[&data[..], &xxh3_64(&data).to_le_bytes()].concat());
        }
        Ok(profile)
    }

    /// Runs the checks in a child process. Its crash is a result, and any other failure an error.
    pub fn run_in(self, program: &Path) -> Result<Profile> {
        let mut command = Command::new(program);
        command.args([SELF_TEST_COMMAND, &serde_json::to_string(&self)?]);
        let child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut child = child.with_context(|| format!("cannot start {}", program.display()))?;
        let (mut stdout, (sender, receiver)) =
            (child.stdout.take().context("no pipe")?, mpsc::channel());
        std::thread::Builder::new().spawn(move || {
            let mut text = Vec::new();
            drop(sender.send(stdout.read_to_end(&mut text).map(|_| text)));
        })?;
        let Ok(output) = receiver.recv_timeout(DEADLINE) else {
            child.kill()?;
            return Ok(Profile { fault: Some("it hung".into()), ..self.known });
        };
        let status = child.wait()?;
        // A driver may print lines of its own.
        let lines = output?;
        let answer =
            lines.split(|&byte| byte == b'\n').find_map(|line| serde_json::from_slice(line).ok());
        match answer {
            Some(Ok::<Profile, String>(profile)) => Ok(profile),
            Some(Err(error)) => bail!(error),
            None => Ok(Profile { fault: Some(format!("it crashed ({status})")), ..self.known }),
        }
    }
}

/// The variant that suits a driver, before any timing.
fn first_variant(driver: &Arc<Driver>) -> Result<Variant> {
    let device = &driver.description;
    // Metal may allow a large kernel fewer threads than it allows any, and a software device gains nothing.
    let row_threads = match device.kind {
        Kind::Software => 64,
        _ if cfg!(target_vendor = "apple") => 256,
        _ => 1 << driver.device.limits().max_compute_invocations_per_workgroup.min(512).ilog2(),
    };
    let fused = Variant { unfused: false, float_dot: !device.packed_dot, row_threads };
    Ok(Variant { unfused: !super::self_test::fuses(driver, fused)?, ..fused })
}

/// Answers a request from the parent process, on standard output.
pub fn serve_self_test(request: &str) -> Result<()> {
    let (request, fault): (Request, _) = (serde_json::from_str(request)?, Fault::from_env()?);
    if fault == Fault::Crash {
        std::process::abort();
    }
    let adapter =
        adapter::enumerate().into_iter().nth(request.device).context("the device is gone");
    let answer = adapter
        .and_then(|adapter| request.run(&adapter, fault))
        .map_err(|error| format!("{error:#}"));
    println!("\n{}", serde_json::to_string(&answer)?);
    Ok(())
}
