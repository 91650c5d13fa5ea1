//! Testing and timing a card from scratch, for `coli bench gpu`.

use anyhow::{Context, Result};
use coli_kernels::format::{Codes, Format, Integer, Planar, Scale};
use serde::Serialize;

use super::adapter::Description;
use super::driver::Driver;
use super::fault::Fault;
use super::kernel::Variant;
use super::placement::{Rates, Speeds};
use super::profile::{Profile, ProfileFiles};
use super::self_test::Check;
use super::speed::Stopwatch;
use super::start::Settings;

/// The formats in which most models come.
const FORMATS: [Format; 8] = [
    Format::INT4,
    Format::INT8,
    Format::Integer(Integer { codes: Codes::Fp4, group: 32, scale: Scale::E8m0 }),
    Format::Planar(Planar::Q4K),
    Format::Planar(Planar::Iq2Xs),
    Format::Fp8,
    Format::Bf16,
    Format::F32,
];

#[derive(Serialize)]
pub struct Report {
    pub device: Description,
    pub self_test: SelfTest,
    pub read_bytes_per_s: Option<f64>,
    /// There are none for a card that fails the self-test.
    pub formats: Vec<FormatSpeeds>,
    /// The figures by which `auto` decides.
    pub rates: Option<Rates>,
}

#[derive(Serialize)]
pub struct SelfTest {
    pub passed: bool,
    pub fault: Option<String>,
    pub variant: Option<Variant>,
}

#[derive(Serialize)]
pub struct FormatSpeeds {
    pub format: String,
    #[serde(flatten)]
    pub speeds: Speeds,
    /// Decode's share of the plain read bandwidth.
    pub bandwidth_share: f64,
}

impl Settings {
    /// Tests and times the chosen card, and replaces what was known of it.
    pub fn report(&self) -> Result<Report> {
        let fault = Fault::from_env()?;
        let adapter = self.adapter(fault)?.context(
            "no GPU was found; install its driver, or name a software device with --gpu",
        )?;
        let others = [
            Check::Rows,
            Check::Recurrences,
            Check::Attention(Format::F16),
            Check::Indexer(Format::F16),
        ];
        let checks =
            [&others[..], &FORMATS.map(|format| Check::Matmul(format, format.input_form(false)))]
                .concat();
        let Profile { variant, fault: found, rates, read_bytes_per_s, .. } =
            self.test(&adapter, Profile::default(), &checks, true)?;
        let mut formats = Vec::new();
        if let (Some(variant), Some(bandwidth), None) = (variant, read_bytes_per_s, &found) {
            let pipelines =
                ProfileFiles::new(self.state_dir.as_deref(), &adapter.description, fault)
                    .pipelines();
            let stopwatch = Stopwatch::new(
                &Driver::open(&adapter, pipelines.as_deref(), fault)?,
                variant,
                &FORMATS,
            )?;
            for format in FORMATS {
                let (speeds, _) = stopwatch.speeds(format)?;
                let bandwidth_share = speeds.decode_bytes_per_s / bandwidth;
                formats.push(FormatSpeeds { format: format.to_string(), speeds, bandwidth_share });
            }
        }
        let self_test = SelfTest { passed: found.is_none(), fault: found, variant };
        Ok(Report { device: adapter.description, self_test, read_bytes_per_s, formats, rates })
    }
}
