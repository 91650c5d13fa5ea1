//! Running plain Rust with the CPU's wide vectors, which the program is not compiled to assume.
#![allow(unsafe_code)]

/// Runs plain Rust compiled for the widest vectors at hand; its results cannot change. Only code
/// that is inlined gains, so mark the closure `#[inline(always)]`.
#[inline(always)]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if has_avx2() {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the CPU's features were just checked.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// Asks for `bytes` from `start` to be brought into the L2 cache. The address may be anything.
#[inline(always)]
pub(crate) fn prefetch(start: *const u8, bytes: usize) {
    for line in (0..bytes.div_ceil(64)).map(|line| start.wrapping_add(64 * line)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 CPU has this one.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(line.cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }
}

/// Asks for every line at once, where a stream of reads would be over before it gathered speed.
pub fn prefetch_lines(bytes: &[u8]) {
    prefetch(bytes.as_ptr(), bytes.len());
}

/// Asks for one line of each page, so that the pages' addresses are translated side by side. A
/// stream of reads would wait for them one after another.
pub fn prefetch_pages(bytes: &[u8]) {
    bytes.iter().step_by(4096).chain(bytes.last()).for_each(|byte| prefetch(byte, 1));
}

/// Whether the CPU has AVX2, and the FMA and F16C that go with it.
#[cfg(target_arch = "x86_64")]
#[inline]
pub(crate) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
}

/// Widens F16 values if the CPU can and they come in whole runs of eight, and says whether it did.
/// `half` would make a call for each eight, unless the whole program is compiled for F16C.
#[cfg(target_arch = "x86_64")]
pub(crate) fn try_widen_f16(bytes: &[u8], values: &mut [f32]) -> bool {
    #[target_feature(enable = "avx2,fma,f16c")]
    fn widen(bytes: &[u8], values: &mut [f32]) {
        for (values, bytes) in
            values.as_chunks_mut::<8>().0.iter_mut().zip(bytes.as_chunks::<16>().0)
        {
            *values = bytemuck::cast(std::arch::x86_64::_mm256_cvtph_ps(bytemuck::cast(*bytes)));
        }
    }
    let suits = has_avx2() && values.len().is_multiple_of(8);
    if suits {
        // SAFETY: the CPU's features were just checked.
        unsafe { widen(bytes, values) };
    }
    suits
}
