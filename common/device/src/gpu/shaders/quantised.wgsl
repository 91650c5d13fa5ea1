// What the quantised formats share. Codes are int8, four of a row to a word.

@group(0) @binding(2) var<storage, read> bank: array<vec4<u32>>;

// Eight columns of a quad, in the order of rounded activations.
struct Unit {
    even: vec4<u32>,
    odd: vec4<u32>,
}

// A weight is its code times `scale`, plus `least`.
struct Scales {
    scale: vec4<f32>,
    least: vec4<f32>,
}

const ONES = 0x01010101u;
const NIBBLES = vec4(0x0f0f0f0fu);

// A quad's part of a line, which has a word for each row.
fn line(at: u32, quad: u32) -> vec4<u32> {
    return bank[at / 4u + quad];
}

// A quad's part of sixteen bytes.
fn bytes_at(at: u32, quad: u32) -> u32 {
    return bank[at / 4u][quad];
}

fn halves_at(at: u32, quad: u32) -> vec4<f32> {
    let pairs = bank[at / 4u + quad / 2u];
    let own = select(pairs.xy, pairs.zw, quad % 2u == 1u);
    return vec4(unpack2x16float(own.x), unpack2x16float(own.y));
}

fn signed_bytes(word: u32) -> vec4<i32> {
    return (vec4(bitcast<i32>(word)) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u);
}

fn choose(low: vec4<u32>, high: vec4<u32>, mask: vec4<u32>) -> vec4<u32> {
    return (low & ~mask) | (high & mask);
}

fn bit_mask(codes: vec4<u32>, bit: u32) -> vec4<u32> {
    return ((codes >> vec4(bit)) & vec4(ONES)) * 255u;
}

fn one_of_four(entries: vec4<u32>, codes: vec4<u32>) -> vec4<u32> {
    let spread = entries * ONES;
    let odd = bit_mask(codes, 0u);
    return choose(choose(spread.xxxx, spread.yyyy, odd), choose(spread.zzzz, spread.wwww, odd), bit_mask(codes, 1u));
}

// Turns each byte's code into its value: the code less OFFSET, or an entry of the table VALUES_0 to
// VALUES_3, which is chosen bit by bit for all bytes at once.
fn values_of(codes: vec4<u32>) -> vec4<u32> {
    if !TABULATED { return (codes + (128u - OFFSET) * ONES) ^ vec4(128u * ONES); }
    let third = bit_mask(codes, 2u);
    let low = choose(one_of_four(VALUES_0, codes), one_of_four(VALUES_1, codes), third);
    let high = choose(one_of_four(VALUES_2, codes), one_of_four(VALUES_3, codes), third);
    return choose(low, high, bit_mask(codes, 3u));
}

// Dequantised weights, which `--exact` multiplies.
fn column(panel: u32, col: u32, quad: u32) -> vec4<f32> {
    let unit = unit_codes(panel, col / 8u, quad);
    let words = bitcast<vec4<i32>>(select(unit.even, unit.odd, col % 2u == 1u));
    let values = (words << vec4(24u - col % 8u / 2u * 8u)) >> vec4(24u);
    let scales = span_scales(panel, col, quad);
    return vec4<f32>(values) * scales.scale + scales.least;
}

fn run_scale(panel: u32, run: u32, quad: u32) -> vec4<f32> {
    return vec4(1.0);
}

// A block of activations is two words of header and then its codes.
const BLOCK_WORDS = 2u + BLOCK / 4u;

// Adds one span's dot products to what a block contributes. `total` is the sum of its activations.
fn add_span(term: vec4<f32>, dots: vec4<f32>, total: f32, scales: Scales) -> vec4<f32> {
    if !SCALES_TERMS { return dots; }
    let scaled = fused4(dots, scales.scale, term);
    if !HAS_MIN { return scaled; }
    return fused4(vec4(total), scales.least, scaled);
}

// What a block's term is multiplied by as it joins the sum.
fn block_factor(scales: Scales, input_scale: f32) -> vec4<f32> {
    if SCALES_TERMS { return vec4(input_scale); }
    return scales.scale * input_scale;
}
