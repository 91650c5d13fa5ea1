// Panels of f32, f16 and bf16. The host declares `Quad`, which is one column of four rows, and `widen`.

@group(0) @binding(2) var<storage, read> bank: array<Quad>;

fn column(panel: u32, col: u32, quad: u32) -> vec4<f32> {
    return widen(bank[panel / QUAD_WORDS + 4u * col + quad]);
}

fn run_scale(panel: u32, run: u32, quad: u32) -> vec4<f32> {
    return vec4(1.0);
}
