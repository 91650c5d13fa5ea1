// Panels of MXFP8, in which each run starts with sixteen E8M0 scales.

@group(0) @binding(2) var<storage, read> bank: array<u32>;

fn column(panel: u32, col: u32, quad: u32) -> vec4<f32> {
    return widen_fp8(bank[panel + (col / RUN + 1u + col) * 4u + quad]);
}

fn run_scale(panel: u32, run: u32, quad: u32) -> vec4<f32> {
    let bytes = vec4(bank[panel + run * (1u + RUN) * 4u + quad]) >> vec4(0u, 8u, 16u, 24u);
    return bitcast<vec4<f32>>((bytes & vec4(255u)) << vec4(23u));
}
