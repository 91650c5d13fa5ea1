//! Running plain Rust with the CPU's wide vectors, which the program is not compiled to assume.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::sync::atomic::AtomicBool;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// By how much a GEMV lengthens its least prefetch distance. The thread pool tunes it.
static PREFETCH_FACTOR: AtomicUsize = AtomicUsize::new(1);

/// Whether the process's kernel set is AVX-512. Where that is slow or wrong, nothing else uses it.
#[cfg(target_arch = "x86_64")]
static USES_AVX512: AtomicBool = AtomicBool::new(false);

/// Lets [`vectorised`] use AVX-512, if the CPU has it.
#[cfg(target_arch = "x86_64")]
pub(crate) fn use_avx512() {
    USES_AVX512.store(has_avx512(), Relaxed);
}

/// Runs plain Rust compiled for the widest vectors in use; its results cannot change. Only code
/// that is inlined gains, so mark the closure `#[inline(always)]`.
#[inline(always)]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if USES_AVX512.load(Relaxed) {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
        fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the flag is set only on a CPU with these features.
        return unsafe { with_avx512(work) };
    }
    vectorised_narrowly(work)
}

/// As [`vectorised`], but never with AVX-512, for which the compiler turns strided loops into slow
/// gathers and scatters.
#[inline(always)]
pub(crate) fn vectorised_narrowly<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // Inlined, this rare copy would only spread its callers over more cache lines.
        #[cold]
        #[inline(never)]
        fn without<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the CPU's features are checked first.
        if has_avx2() { unsafe { with_avx2(work) } } else { without(work) }
    }
    #[cfg(not(target_arch = "x86_64"))]
    work()
}

/// Marks a loop whose every turn is whole vectors already. The compiler would else vectorise it
/// across its turns, with gathers and scatters.
#[inline(always)]
pub fn one_turn_at_a_time() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the assembly is empty.
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

pub(crate) fn prefetch_factor() -> usize {
    PREFETCH_FACTOR.load(Relaxed)
}

pub(crate) fn set_prefetch_factor(factor: usize) {
    // A store would take the cache line from every thread.
    if factor != PREFETCH_FACTOR.load(Relaxed) {
        PREFETCH_FACTOR.store(factor, Relaxed);
    }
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

#[cfg(target_arch = "x86_64")]
pub(crate) fn has_avx512() -> bool {
    has_avx2()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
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
