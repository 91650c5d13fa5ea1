// Panels of FP8, in which each run starts with sixteen f32 scales.

@group(0) @binding(2) var<storage, read> bank: array<u32>;

fn column(panel: u32, col: u32, quad: u32) -> vec4<f32> {
    return widen_fp8(bank[panel + (col / RUN + 1u) * 16u + 4u * col + quad]);
}

fn run_scale(panel: u32, run: u32, quad: u32) -> vec4<f32> {
    let at = panel + run * (16u + 4u * RUN) + 4u * quad;
    return bitcast<vec4<f32>>(vec4(bank[at], bank[at + 1u], bank[at + 2u], bank[at + 3u]));
}
