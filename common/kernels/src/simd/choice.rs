//! Choosing a kernel set: each must give the scalar set's bits on a sample, and the fastest wins.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::{Kernel, Lanes, Tile};
use crate::format::{Codes, Element, Format, Integer, PANEL, Planar, Scale};
use crate::{Activations, Precision};

/// A later set in [`Kernel::supported`] wins unless it takes this much longer, so that noise
/// seldom changes the choice.
const MARGIN: f64 = 1.1;
/// Each set's time is its least in this many rounds. The first also wakes the wide vector units.
const ROUNDS: usize = 6;

/// How a set that this CPU offers did on the sample.
#[derive(Clone, Copy, Debug)]
pub struct Trial {
    pub kernel: Kernel,
    /// Whether it gave the scalar set's bits.
    pub agrees: bool,
    /// The time of a small workload, if there was a choice to make.
    pub time: Option<Duration>,
}

impl Kernel {
    /// The trials of the sets besides the scalar one. They run once in a process.
    pub fn trials() -> &'static [Trial] {
        static TRIALS: OnceLock<Vec<Trial>> = OnceLock::new();
        TRIALS.get_or_init(|| run_trials(&Self::supported()[1..]))
    }

    /// The fastest set that is right.
    pub fn fastest() -> Self {
        fastest(Self::trials())
    }

    /// The set that `COLI_KERNEL` names, or else the fastest.
    pub fn from_env() -> Result<Self> {
        let wanted = std::env::var("COLI_KERNEL").unwrap_or_default().trim().to_ascii_lowercase();
        if wanted == Self::SCALAR.name() {
            Ok(Self::SCALAR)
        } else {
            named(&wanted, Self::trials())
        }
    }

    /// The process's kernel set. A program reports [`Self::from_env`]'s error when it starts.
    pub fn selected() -> Self {
        static SELECTED: OnceLock<Kernel> = OnceLock::new();
        *SELECTED.get_or_init(|| {
            let kernel = Self::from_env().unwrap_or(Self::SCALAR);
            #[cfg(target_arch = "x86_64")]
            if super::vnni::detect_avx512().map(Self) == Some(kernel) {
                crate::cpu::use_avx512();
            }
            kernel
        })
    }
}

fn fastest(trials: &[Trial]) -> Kernel {
    let right = || trials.iter().filter(|trial| trial.agrees);
    let limit = right().filter_map(|trial| trial.time).min().map(|least| least.mul_f64(MARGIN));
    right().rfind(|trial| trial.time <= limit).map_or(Kernel::SCALAR, |trial| trial.kernel)
}

fn named(wanted: &str, trials: &[Trial]) -> Result<Kernel> {
    if matches!(wanted, "" | "auto") {
        return Ok(fastest(trials));
    }
    let Some(trial) = trials.iter().find(|trial| trial.kernel.name() == wanted) else {
        let right = trials.iter().filter(|trial| trial.agrees).map(|trial| trial.kernel);
        let names: Vec<_> = [Kernel::SCALAR].into_iter().chain(right).map(Kernel::name).collect();
        bail!("COLI_KERNEL={wanted} cannot run here; unset it or choose from {}", names.join(", "));
    };
    ensure!(trial.agrees, "COLI_KERNEL={wanted} gives wrong results on this CPU; unset it");
    Ok(trial.kernel)
}

fn run_trials(kernels: &[Kernel]) -> Vec<Trial> {
    let sample = Sample::new();
    let expected = sample.results(Kernel::SCALAR);
    let trial = |&kernel| Trial { kernel, agrees: sample.results(kernel) == expected, time: None };
    let mut trials: Vec<Trial> = kernels.iter().map(trial).collect();
    if trials.iter().filter(|trial| trial.agrees).count() > 1 {
        for _ in 0..ROUNDS {
            for trial in trials.iter_mut().filter(|trial| trial.agrees) {
                let time = sample.time(trial.kernel);
                trial.time = Some(trial.time.map_or(time, |least| least.min(time)));
            }
        }
    }
    trials
}

/// Arbitrary bytes that serve as weights of any format and as activations.
struct Sample(Vec<u32>);

impl Sample {
    fn new() -> Self {
        let word = |index: u32| {
            let mixed = index.wrapping_mul(0x9e37_79b9);
            // Whatever float a pair of these bytes begins, it is finite and not subnormal.
            (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) & 0x87ff_87ff | 0x3800_3800
        };
        Self((0..16 * 1024).map(word).collect())
    }

    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }

    /// The bits of a product in every format, on both the path for few tokens and that for many.
    fn results(&self, kernel: Kernel) -> Vec<u32> {
        let integers = [
            (Codes::Int4, 64, Scale::F16),
            (Codes::Int4, 32, Scale::F32),
            (Codes::Int8, 64, Scale::F16),
            (Codes::Int8, 32, Scale::F16),
            (Codes::Int8, 16, Scale::F32),
            (Codes::Fp4, 32, Scale::F16),
            (Codes::Fp4, 16, Scale::E4m3),
        ]
        .map(|(codes, group, scale)| Format::Integer(Integer { codes, group, scale }));
        let mut results = Vec::new();
        for tokens in [1, 5] {
            for format in integers.into_iter().chain(Planar::ALL.map(Format::Planar)) {
                let input = self.activations(format, tokens, 64);
                results.extend(self.quantised(kernel, format, PANEL, &input));
            }
            for format in [Format::F32, Format::F16, Format::Bf16, Format::Fp8] {
                results.extend(self.floats(kernel, format, tokens + 2, 5, 9));
            }
        }
        results.into_iter().map(f32::to_bits).collect()
    }

    /// Times a little of decoding, of prefill and of attention.
    fn time(&self, kernel: Kernel) -> Duration {
        let inputs = [1, 1, 1, 1, 24].map(|tokens| self.activations(Format::INT4, tokens, 1024));
        let start = Instant::now();
        for input in &inputs {
            std::hint::black_box(self.quantised(kernel, Format::INT4, 6 * PANEL, input));
        }
        std::hint::black_box(self.floats(kernel, Format::F16, 8, 4, 256));
        start.elapsed()
    }

    fn activations(&self, format: Format, tokens: usize, cols: usize) -> Activations {
        let form = format.input_form(false);
        // Setting the lowest bit leaves no code of -128.
        let wire = self.bytes()[..tokens * form.wire_bytes(cols)].iter().map(|byte| byte | 1);
        Activations::from_wire(form, cols, &wire.collect::<Vec<_>>()).expect("valid activations")
    }

    fn quantised(
        &self,
        kernel: Kernel,
        format: Format,
        rows: usize,
        input: &Activations,
    ) -> Vec<f32> {
        let Precision::Int8 { block } = input.form().precision else { unreachable!("{format}") };
        let inputs: Vec<_> = (0..input.rows()).map(|token| input.row(token)).collect();
        let mut out = vec![0.0; inputs.len() * rows];
        let mut tile = Tile::new(&mut out, rows);
        kernel.matmul_int8(format, input.cols(), self.bytes(), block.into(), &inputs, &mut tile);
        out
    }

    fn floats(
        &self,
        kernel: Kernel,
        format: Format,
        tokens: usize,
        groups: usize,
        depth: usize,
    ) -> Vec<f32> {
        let element = format.element().unwrap_or(Element::F32);
        let (bytes, depth_stride) = (self.bytes(), PANEL * element.bytes());
        let group_stride = depth * depth_stride;
        let lanes =
            Lanes { element, bytes, depth, groups, depth_stride, group_stride, prefetch: 0 };
        let inputs: Vec<&[f32]> =
            bytemuck::cast_slice(&self.0).chunks(depth).take(tokens).collect();
        let mut out = vec![0.0; tokens * groups * PANEL];
        let tile = &mut Tile::new(&mut out, groups * PANEL);
        kernel.accumulate(&lanes, &inputs, 0, tile);
        kernel.add_panels(format, &lanes, &inputs, tile);
        out
    }
}

#[cfg(test)]
mod tests {
    use super::super::{FloatProduct, KernelSet, Panels, Tiling};
    use super::*;

    /// The scalar set, but for one bit of the products in one format.
    struct Faulty(Format);

    impl KernelSet for Faulty {
        fn name(&self) -> &'static str {
            "faulty"
        }

        fn tiling(&self) -> &'static Tiling {
            Kernel::SCALAR.tiling()
        }

        unsafe fn accumulate(&self, product: FloatProduct, out: &mut Tile<f32>) {
            Kernel::SCALAR.float_matmul(product, out);
            self.spoil(self.0.element() == Some(product.lanes.element), out);
        }

        unsafe fn matmul_int8(&self, weights: &Panels, inputs: &[&[u32]], mut out: Tile<f32>) {
            let Panels { format, cols, bytes, block, .. } = *weights;
            Kernel::SCALAR.matmul_int8(format, cols, bytes, block, inputs, &mut out);
            self.spoil(self.0 == format, &mut out);
        }
    }

    impl Faulty {
        fn spoil(&self, wanted: bool, out: &mut Tile<f32>) {
            let sum = &mut out.row(0)[3];
            *sum = f32::from_bits(sum.to_bits() ^ u32::from(wanted));
        }
    }

    #[test]
    fn every_set_passes_its_trial_on_finite_sums() {
        let results = Sample::new().results(Kernel::SCALAR);
        assert!(results.iter().all(|&bits| f32::from_bits(bits).is_normal()));
        let trials = run_trials(&Kernel::testable());
        assert!(trials.iter().all(|trial| trial.agrees), "{trials:?}");
        assert!(trials.len() == 1 || trials.iter().all(|trial| trial.time.is_some()));
    }

    #[test]
    fn a_set_with_one_wrong_bit_is_neither_chosen_nor_accepted_by_name() {
        for faulty in [&Faulty(Format::F16), &Faulty(Format::Planar(Planar::Iq2S))] {
            let trials = run_trials(&[Kernel(faulty)]);
            assert_eq!(named("auto", &trials).unwrap(), Kernel::SCALAR);
            assert!(named("faulty", &trials).unwrap_err().to_string().contains("wrong results"));
            assert!(named("mmx", &trials).unwrap_err().to_string().ends_with("from scalar"));
        }
    }

    #[test]
    fn the_later_set_wins_unless_it_is_clearly_slower() {
        let kernels = [Kernel::SCALAR, Kernel(&Faulty(Format::F32))];
        let choice = |times: [u64; 2]| {
            let time = |index: usize| Some(Duration::from_micros(times[index]));
            fastest(&[0, 1].map(|index| Trial {
                kernel: kernels[index],
                agrees: true,
                time: time(index),
            }))
        };
        assert_eq!(
            [[100, 50], [100, 105], [100, 120]].map(choice),
            [1, 1, 0].map(|at| kernels[at])
        );
    }
}
