//! From the user's settings to a tested card with its memory allocated.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coli_kernels::ThreadPool;
use coli_kernels::format::PANEL;

use super::adapter::{self, Adapter, Choice, Description, Kind};
use super::card::Card;
use super::device::Gpu;
use super::driver::Driver;
use super::fault::Fault;
use super::kernel::Kernel;
use super::matmul::Panels;
use super::placement::{Demand, Placement, Tuning};
use super::profile::{Profile, ProfileFiles, Request};
use super::queue::Sizes;
use super::self_test::Check;
use crate::{Cpu, Weight};

/// The RAM that a driver takes for itself.
pub const DRIVER_BYTES: u64 = 256_000_000;
/// A submission should take about this long, in seconds.
const SUBMISSION_S: f64 = 0.1;
/// The multiply-adds of a submission on a card that has not been timed, and the least on any.
const LEAST_WORK: usize = 1 << 30;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub choice: Choice,
    /// A cap on all that is allocated on the card, in bytes.
    pub vram: Option<u64>,
    /// Where the self-test's results and the compiled pipelines are kept.
    pub state_dir: Option<PathBuf>,
    /// The program that runs the self-test. Without one it runs in this process.
    pub tester: Option<PathBuf>,
}

/// A dense matrix that may go on the card.
pub struct DenseWeight {
    pub weight: Weight,
    pub part: usize,
    /// The host reads it too, as it does a head that is also the embedding.
    pub stays_in_ram: bool,
}

/// What a model or a worker asks of a card.
pub struct Workload {
    pub demand: Demand,
    pub weights: Vec<DenseWeight>,
    pub checks: Vec<Check>,
    pub exact: bool,
}

/// What a placement does to the RAM budget, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct RamChange {
    pub taken: u64,
    /// The dense weights that leave RAM.
    pub freed: u64,
    /// The largest of those, which is in RAM for a moment, before any that stay.
    pub passing: u64,
    /// The experts that need no place in RAM.
    pub experts: u64,
}

impl Workload {
    pub fn ram_change(&self, placement: &Placement, unified: bool) -> RamChange {
        let leaving = self.weights.iter().filter(|own| own.leaves_ram(placement));
        let sizes = leaving.map(|own| own.weight.region.range().len() as u64);
        RamChange {
            taken: DRIVER_BYTES + placement.ram_bytes(unified),
            freed: sizes.clone().sum(),
            passing: sizes.max().unwrap_or(0),
            experts: placement.expert_bytes,
        }
    }
}

impl DenseWeight {
    fn leaves_ram(&self, placement: &Placement) -> bool {
        self.part < placement.parts && !self.stays_in_ram && !placement.decode_only
    }

    /// The bytes that a matrix of this size takes on a card.
    pub fn card_bytes(bytes: u64) -> u64 {
        bytes.next_multiple_of(64)
    }
}

impl Settings {
    pub(super) fn adapter(&self, fault: Fault) -> Result<Option<Adapter>> {
        let looks =
            self.choice != Choice::Auto || fault == Fault::Hardware || adapter::may_have_hardware();
        if self.choice == Choice::Off || !looks {
            return Ok(None);
        }
        let mut all = adapter::enumerate();
        let mut devices: Vec<_> = all.iter().map(|adapter| adapter.description.clone()).collect();
        devices
            .iter_mut()
            .filter(|_| fault == Fault::Hardware)
            .for_each(|device| device.kind = Kind::Discrete);
        Ok(adapter::choose(&self.choice, &devices)?.map(|index| all.swap_remove(index)))
    }

    /// The chosen device, with what earlier runs found out about it. Nothing is opened or tested.
    pub fn device(&self) -> Result<Option<(Description, Profile)>> {
        let fault = Fault::from_env()?;
        let profile = |device: &Description| {
            ProfileFiles::new(self.state_dir.as_deref(), device, fault).profile()
        };
        Ok(self
            .adapter(fault)?
            .map(|adapter| (adapter.description.clone(), profile(&adapter.description))))
    }

    /// Tests whatever `known` lacks, and keeps the result.
    pub(super) fn test(
        &self,
        adapter: &Adapter,
        known: Profile,
        checks: &[Check],
        times: bool,
    ) -> Result<Profile> {
        let lacks = checks.iter().any(|check| !known.passed.contains(check))
            || times && known.rates.is_none();
        if known.fault.is_some() || !lacks {
            return Ok(known);
        }
        let (device, fault) = (&adapter.description, Fault::from_env()?);
        tracing::info!("testing {device}, which is done once for each driver and kind of model");
        let request = Request {
            device: device.index,
            known,
            checks: checks.to_vec(),
            times,
            folder: self.state_dir.clone(),
        };
        let profile = match &self.tester {
            Some(program) => request.run_in(program),
            None => request.run(adapter, fault),
        };
        let profile = profile.with_context(|| format!("cannot test {device}"))?;
        ProfileFiles::new(self.state_dir.as_deref(), device, fault).save(&profile);
        Ok(profile)
    }

    /// Opens the chosen card and places what fits it, and what `fits_ram` allows. Under `auto`, a
    /// card that cannot be used is passed over with a warning.
    pub fn start(
        &self,
        workload: &Workload,
        threads: &Arc<ThreadPool>,
        fits_ram: impl Fn(RamChange) -> bool,
    ) -> Result<Option<Arc<Gpu>>> {
        let fault = Fault::from_env()?;
        let Some(adapter) = self.adapter(fault)? else { return Ok(None) };
        match self.open(&adapter, workload, threads, fault, &fits_ram) {
            Err(error) if self.choice == Choice::Auto => {
                tracing::warn!("using the CPU alone: {error:#}");
                Ok(None)
            }
            outcome => {
                outcome.context("cannot use the GPU that was asked for; --gpu off runs on the CPU")
            }
        }
    }

    fn open(
        &self,
        adapter: &Adapter,
        workload: &Workload,
        threads: &Arc<ThreadPool>,
        fault: Fault,
        fits_ram: &dyn Fn(RamChange) -> bool,
    ) -> Result<Option<Arc<Gpu>>> {
        let (device, is_auto) = (&adapter.description, self.choice == Choice::Auto);
        let files = ProfileFiles::new(self.state_dir.as_deref(), device, fault);
        let profile = self.test(
            adapter,
            files.profile(),
            &workload.checks,
            is_auto || device.kind != Kind::Software,
        )?;
        if let Some(fault) = &profile.fault {
            bail!(
                "{device} failed its self-test: {fault}; update the driver, or test it again with `coli bench gpu`"
            );
        }
        let tuning = self.tuning(&profile, &workload.demand);
        let place = |vram| Placement::new(&workload.demand, vram, device.binding_bytes, tuning);
        let mut vram = self.vram.unwrap_or(device.default_vram()).min(device.total_bytes);
        if is_auto && place(vram).is_empty() {
            tracing::info!(
                "{device} is too slow or too small to help with this model, so the CPU runs all of it"
            );
            return Ok(None);
        }
        let driver = Driver::open(adapter, files.pipelines().as_deref(), fault)?;
        let mut kernels: Vec<Kernel> = Vec::new();
        for kernel in workload.checks.iter().flat_map(|check| check.kernels()) {
            kernels.extend((!kernels.contains(&kernel)).then_some(kernel));
        }
        let work = profile
            .rates
            .map_or(0.0, |rates| rates.card.prefill_multiply_adds_per_s * SUBMISSION_S);
        let variant = profile.variant.context("no kernel was tested")?;
        // Each attempt takes less: first fewer experts, and then fewer layers.
        loop {
            let placement = place(vram);
            let fits = fits_ram(workload.ram_change(&placement, device.is_unified()));
            ensure!(
                fits || !placement.is_empty(),
                "the driver of {device} does not fit in --ram beside the model"
            );
            let (sizes, pieces) = pack(&placement, &workload.weights, device.binding_bytes);
            match fits.then(|| {
                Card::new(&driver, sizes, &kernels, variant, (work as usize).max(LEAST_WORK))
            }) {
                Some(Ok(card)) => {
                    for (own, pieces) in workload.weights.iter().zip(pieces) {
                        own.weight.region.place(pieces, own.leaves_ram(&placement));
                    }
                    let cpu = Cpu::new(Arc::clone(threads), workload.exact);
                    return Ok(Some(Arc::new(Gpu::new(card, placement, cpu, workload.exact))));
                }
                Some(Err(error)) if placement.is_empty() || driver.failure().is_some() => {
                    return Err(error);
                }
                _ => vram = placement.card_bytes() / 8 * 7,
            }
        }
    }

    /// A card that was named is used for everything, and only `auto` judges it.
    pub fn tuning(&self, profile: &Profile, demand: &Demand) -> Tuning {
        match profile.rates.map(|rates| Tuning::new(&rates, demand)) {
            Some(tuning) if self.choice == Choice::Auto => tuning,
            Some(Tuning { prefills_from: from @ Some(_), .. }) => {
                Tuning { prefills_from: from, ..Tuning::ALWAYS }
            }
            _ => Tuning::ALWAYS,
        }
    }
}

/// Lays the resident weights one after another into banks, cutting a matrix by rows where one ends.
fn pack(placement: &Placement, weights: &[DenseWeight], binding: u64) -> (Sizes, Vec<Vec<Panels>>) {
    let mut sizes = Sizes {
        banks: placement.banks.iter().map(|bank| bank.bytes).collect(),
        ..placement.sizes.clone()
    };
    let mut pieces = vec![Vec::new(); weights.len()];
    sizes.banks.push(0);
    for (DenseWeight { weight, .. }, pieces) in
        weights.iter().zip(&mut pieces).filter(|(own, _)| own.part < placement.parts)
    {
        let (panel, mut left) = (weight.format.panel_bytes(weight.cols) as u64, weight.rows);
        while left > 0 {
            let last = sizes.banks.len() - 1;
            let used = sizes.banks[last];
            let rows = left.min(((binding - used) / panel) as usize * PANEL);
            if rows == 0 {
                sizes.banks.push(0);
                continue;
            }
            pieces.push(Panels { bank: Gpu::buffer_of(last), address: used as usize / 4, rows });
            sizes.banks[last] +=
                DenseWeight::card_bytes(weight.format.matrix_bytes(rows, weight.cols) as u64);
            left -= rows;
        }
    }
    (sizes, pieces)
}
