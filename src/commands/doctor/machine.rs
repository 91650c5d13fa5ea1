//! The checks that need no model.

use coli_device::gpu::{Choice, Rates};
use coli_kernels::simd::Kernel;
use coli_store::budget;
use indicatif::DecimalBytes;

use super::{Args, Findings};

/// This leaves room for the experts' heat and a few saved prefixes.
const LEAST_STATE_SPACE: u64 = 1_000_000_000;

/// Returns the RAM ceiling that a run would have.
pub fn check(args: &Args, findings: &mut Findings) -> u64 {
    cpu(args, findings);
    gpu(args, findings);
    let ceiling = memory(args, findings);
    state(args, findings);
    ceiling
}

fn cpu(args: &Args, findings: &mut Findings) {
    let Some(kernel) = findings.unless_failed("cpu", Kernel::from_env()) else { return };
    let (name, cores) = (kernel.name(), coli_host::default_threads());
    let threads = args.resources.threads().unwrap_or(cores);
    let (trials, fastest) = (Kernel::trials(), Kernel::fastest().name());
    let timed = trials.iter().filter_map(|trial| {
        Some(format!("{} {} µs", trial.kernel.name(), trial.time?.as_micros()))
    });
    let summary = match timed.collect::<Vec<_>>().join(", ") {
        times if times.is_empty() => format!("{threads} threads, {name} kernels"),
        times => format!("{threads} threads, {name} kernels (a sample took: {times})"),
    };
    if let Some(wrong) = trials.iter().find(|trial| !trial.agrees) {
        let wrong = wrong.kernel.name();
        let fault = "kernels give wrong results on this CPU and are not used; please report it";
        findings.warning("cpu", format!("{summary}; the {wrong} {fault}"));
    } else if trials.is_empty() {
        let advice = "without AVX2 or NEON dot products it is several times slower; in a virtual \
                      machine, pass the host's CPU through";
        findings.warning("cpu", format!("{summary}: {advice}"));
    } else if name != fastest {
        findings.warning("cpu", format!("{summary}; unset COLI_KERNEL to use {fastest}"));
    } else if threads > cores {
        findings.warning("cpu", format!("{summary}, on {cores} usable cores; drop --threads"));
    } else {
        findings.ok("cpu", summary);
    }
}

fn gpu(args: &Args, findings: &mut Findings) {
    let settings = args.resources.gpu.settings(args.model.state_dir());
    let Some(found) = findings.unless_failed("gpu", settings.device()) else { return };
    let Some((device, profile)) = found else {
        let reason = if settings.choice == Choice::Off {
            "turned off"
        } else {
            "no Vulkan or Metal card was found"
        };
        return findings.ok("gpu", format!("{reason}, so the CPU runs everything"));
    };
    let vram = DecimalBytes(settings.vram.unwrap_or(device.default_vram()));
    let summary = format!("{device}, {vram} of {} to use", DecimalBytes(device.total_bytes));
    match (profile.fault, profile.rates) {
        (Some(fault), _) => {
            let advice = "update the driver, or test it again with `coli bench gpu`";
            findings.warning("gpu", format!("{summary}, failed its self-test: {fault}; {advice}"));
        }
        (None, Some(Rates { card, cpu, .. })) => {
            let decode = card.decode_bytes_per_s / cpu.decode_bytes_per_s;
            let prefill = card.prefill_multiply_adds_per_s / cpu.prefill_multiply_adds_per_s;
            findings.ok("gpu", format!("{summary}; its kernels decode {decode:.1} and prefill {prefill:.1} times as fast as the CPU"));
        }
        (None, None) => {
            findings.ok("gpu", format!("{summary}; `coli bench gpu` tests and times it"))
        }
    }
}

fn memory(args: &Args, findings: &mut Findings) -> u64 {
    let (total, available) = (coli_host::total_memory(), coli_host::available_memory());
    let ceiling = args.resources.ram_bytes().unwrap_or(budget::default_ceiling(available));
    let mut summary = format!(
        "{} of {} available, ceiling {}",
        DecimalBytes(available),
        DecimalBytes(total),
        DecimalBytes(ceiling)
    );
    let topology = coli_host::Topology::current();
    if topology.nodes() > 1 {
        summary += &format!(", spread over {} NUMA nodes", topology.nodes());
    }
    if ceiling > available {
        let advice = "the system may swap or kill coli; lower --ram or close other programs";
        findings.warning("memory", format!("{summary}: {advice}"));
    } else {
        findings.ok("memory", summary);
    }
    ceiling
}

fn state(args: &Args, findings: &mut Findings) {
    let folder = args.model.state_dir();
    let (shown, remedy) = (folder.display(), "choose another --state-dir");
    let writable = std::fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder));
    match writable.map_err(Into::into).and_then(|_| coli_host::free_space(&folder)) {
        Err(error) => findings.warning(
            "state",
            format!("cannot write in {shown} ({error:#}), so nothing is remembered; {remedy}"),
        ),
        Ok(free) if free < LEAST_STATE_SPACE => findings.warning(
            "state",
            format!("{shown} has only {} free; make room or {remedy}", DecimalBytes(free)),
        ),
        Ok(free) => findings.ok("state", format!("{shown}, {} free", DecimalBytes(free))),
    }
}
