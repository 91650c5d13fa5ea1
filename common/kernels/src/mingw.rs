//! Fused multiply-adds that round once, in place of MinGW's, which do not.
//!
//! `mul_add` calls the C library wherever the instruction is not compiled in. With MinGW's, the
//! scalar kernels would miss every other machine's bits.
#![allow(unsafe_code)]

#[unsafe(no_mangle)]
extern "C" fn fmaf(x: f32, y: f32, z: f32) -> f32 {
    libm::fmaf(x, y, z)
}

#[unsafe(no_mangle)]
extern "C" fn fma(x: f64, y: f64, z: f64) -> f64 {
    libm::fma(x, y, z)
}
