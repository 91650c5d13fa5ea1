//! The kernel sets for x86-64 with VNNI, which adds four products of bytes in one instruction.
//!
//! `sets.rs` takes its instructions from its parent. So tests compile it a second time, beside
//! instructions that are emulated with AVX2.

#[cfg(test)]
pub(super) mod emulated;
mod sets;

pub(super) use sets::{detect_avx_vnni, detect_avx512};

mod instructions {
    pub use std::arch::x86_64::*;

    pub const AVX_VNNI_NAME: &str = "avx-vnni";
    pub const AVX512_NAME: &str = "avx512";

    pub fn has_avx_vnni() -> bool {
        crate::cpu::has_avx2() && is_x86_feature_detected!("avxvnni")
    }

    pub fn has_avx512() -> bool {
        crate::cpu::has_avx512() && is_x86_feature_detected!("avx512vnni")
    }

    #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
    pub fn with_avx_vnni(work: impl FnOnce()) {
        work();
    }

    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vnni")]
    pub fn with_avx512(work: impl FnOnce()) {
        work();
    }
}
