//! The tests that are ignored need a device: the first software one, or the one that `COLI_TEST_GPU`
//! names. `tests/system/test_gpu.py` runs them.

use std::sync::{Arc, LazyLock};

use coli_kernels::format::{Codes, Format, Integer, Planar, Scale};

use super::driver::Driver;
use super::fault::Fault;
use super::kernel::{Kernel, Variant};
use super::shader::Shader;
use super::{Check, Settings, self_test};

const PLAIN: Variant = Variant { unfused: false, float_dot: false, row_threads: 64 };

fn formats() -> Vec<Format> {
    let integer = |codes, group, scale| Format::Integer(Integer { codes, group, scale });
    let own = [
        Format::F32,
        Format::F16,
        Format::Bf16,
        Format::Fp8,
        Format::Mxfp8,
        Format::INT4,
        Format::INT8,
        integer(Codes::Int4, 0, Scale::F32),
        integer(Codes::Int8, 128, Scale::F32),
        integer(Codes::Int4, 32, Scale::F16),
        integer(Codes::Fp4, 32, Scale::E8m0),
        integer(Codes::Fp4, 16, Scale::E4m3),
        integer(Codes::Lattice, 32, Scale::F32),
    ];
    own.into_iter().chain(Planar::ALL.map(Format::Planar)).collect()
}

fn matmul(format: Format, exact: bool) -> Check {
    Check::Matmul(format, format.input_form(exact))
}

fn other_checks() -> Vec<Check> {
    let attention = [Format::F32, Format::F16, Format::Bf16].map(Check::Attention);
    [&[Check::Rows, Check::Recurrences, Check::Indexer(Format::F16)][..], &attention].concat()
}

/// One kernel of each source file.
fn some_kernels() -> Vec<Kernel> {
    let formats =
        [Format::INT4, Format::Planar(Planar::Iq3S), Format::Fp8, Format::Mxfp8, Format::Bf16];
    let checks = [Check::Recurrences, Check::Attention(Format::F16), Check::Indexer(Format::F16)];
    let all = checks
        .into_iter()
        .chain(formats.map(|format| matmul(format, false)))
        .flat_map(Check::kernels);
    all.filter(|kernel| *kernel != Kernel::Rows)
        .chain([Kernel::Rows, Kernel::ReadBank, Kernel::UnmaskedAttention])
        .collect()
}

#[test]
fn metals_source_has_exact_maths_and_only_the_arguments_that_wgpu_sets() {
    for kernel in some_kernels() {
        let (source, entry) = Shader::parse(&kernel.source(Variant { float_dot: true, ..PLAIN }))
            .unwrap()
            .msl()
            .unwrap();
        assert!(
            source
                .starts_with("#pragma METAL fp math_mode(safe)\n#pragma METAL fp contract(off)\n")
        );
        let (arguments, body) = source
            .split_once(&format!("kernel void {entry}("))
            .unwrap()
            .1
            .split_once(") {\n")
            .unwrap();
        let slots: Vec<_> = arguments
            .lines()
            .filter_map(|line| line.split_once("[[buffer(")?.1.chars().next())
            .collect();
        assert!(
            slots.contains(&'0') && slots.iter().all(|slot| ('0'..='3').contains(slot)),
            "{kernel}: {arguments}"
        );
        assert!(
            !arguments.contains("threadgroup ") && !body.contains("_buffer_sizes."),
            "{kernel}"
        );
        if kernel == Kernel::DeltaRule {
            assert!(body.starts_with("    threadgroup "), "{body}");
        }
    }
}

fn driver() -> &'static Arc<Driver> {
    static DRIVER: LazyLock<Arc<Driver>> = LazyLock::new(|| {
        let choice = std::env::var("COLI_TEST_GPU").unwrap_or("llvmpipe".into()).parse().unwrap();
        let adapter =
            Settings { choice, ..Settings::default() }.adapter(Fault::None).unwrap().unwrap();
        Driver::open(&adapter, None, Fault::None).unwrap()
    });
    &DRIVER
}

/// The variant that the driver needs.
fn own_variant() -> Variant {
    let variant = Variant { float_dot: !driver().description.packed_dot, ..PLAIN };
    Variant { unfused: !self_test::fuses(driver(), variant).unwrap(), ..variant }
}

fn passes(checks: impl IntoIterator<Item = Check>, variant: Variant) {
    let failures: Vec<_> =
        checks.into_iter().filter_map(|check| check.run(driver(), variant).unwrap()).collect();
    assert_eq!(failures, Vec::<String>::new());
}

#[test]
#[ignore = "needs a device"]
fn every_operation_has_the_cpus_bits() {
    passes(other_checks(), own_variant());
}

#[test]
#[ignore = "needs a device"]
fn a_towers_operations_have_the_cpus_bits() {
    passes([Check::Vision], own_variant());
}

#[test]
#[ignore = "needs a device"]
fn every_format_has_the_cpus_bits() {
    let exact = [Format::INT4, Format::Planar(Planar::Q2K)].map(|format| matmul(format, true));
    passes(formats().into_iter().map(|format| matmul(format, false)).chain(exact), own_variant());
}

#[test]
#[ignore = "needs a device"]
fn the_other_variants_have_the_cpus_bits() {
    let formats = [Format::INT4, Format::Planar(Planar::Q2K), Format::Bf16];
    let checks = formats.map(|format| matmul(format, false)).into_iter().chain([Check::Rows]);
    passes(checks, Variant { unfused: true, float_dot: true, row_threads: 512 });
}

#[test]
#[ignore = "needs spirv-val"]
fn the_patched_spirv_is_valid() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for kernel in some_kernels() {
        let words = Shader::parse(&kernel.source(PLAIN)).unwrap().spirv().unwrap();
        std::fs::write(&file, bytemuck::cast_slice(&words)).unwrap();
        let output = std::process::Command::new("spirv-val")
            .args(["--target-env", "vulkan1.1"])
            .arg(file.path())
            .output()
            .unwrap();
        assert!(output.status.success(), "{kernel}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
