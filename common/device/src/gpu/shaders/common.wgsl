// What every kernel starts with: its bindings, and arithmetic that has the CPU's bits.
//
// The host declares UNFUSED and the names in `codes.rs`, and checks every shape. Addresses count 32-bit words.

@group(0) @binding(0) var<storage, read_write> scratch: array<u32>;
@group(0) @binding(1) var<storage, read> args: array<u32>;

struct Launch {
    // Where this dispatch's arguments start.
    args: u32,
}

var<immediate> launch: Launch;

const NONE = 0xffffffffu;
const MAGNITUDE = 0x7fffffffu;
const INFINITY = 0x7f800000u;
const LOWEST = -0x1.fffffep127f;
// Adding this leaves the nearest integer in the low bits of the sum.
const ROUNDER = 12582912.0f;

fn workgroup_index(id: vec3<u32>) -> u32 {
    return id.y * GRID_WIDTH + id.x;
}

// One of the independent jobs that share a dispatch, and this workgroup's number within it.
struct Job {
    args: u32,
    group: u32,
}

// The arguments are the counts of workgroups and jobs, and each job's first workgroup and address.
// The first job starts at workgroup 0, so that word is left out.
fn find_job(index: u32) -> Job {
    let table = launch.args + 1u;
    var low = 0u;
    var high = args[launch.args + 1u];
    while high - low > 1u {
        let middle = (low + high) / 2u;
        if args[table + 2u * middle] <= index { low = middle; } else { high = middle; }
    }
    return Job(args[table + 2u * low + 1u], index - select(args[table + 2u * low], 0u, low == 0u));
}

fn is_spare(index: u32) -> bool {
    return index >= args[launch.args];
}

fn ceil_div(a: u32, b: u32) -> u32 {
    return (a + b - 1u) / b;
}

fn load(at: u32) -> f32 {
    return bitcast<f32>(scratch[at]);
}

fn store(at: u32, value: f32) {
    scratch[at] = bitcast<u32>(value);
}

fn float_arg(at: u32) -> f32 {
    return bitcast<f32>(args[at]);
}

// Values below 2^-40 become +0, so that no later sum of products is subnormal.
fn flush(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    return bitcast<f32>(select(bits, 0u, (bits & MAGNITUDE) < (87u << 23u)));
}

// The rounding error of `sum`, which is a + b.
fn sum_error(a: f32, b: f32, sum: f32) -> f32 {
    let from_b = sum - a;
    return (a - (sum - from_b)) + (b - from_b);
}

// A fused multiply-add. Where the driver's is not fused, the product's and the sum's errors are
// found exactly and added with rounding to odd, after Boldo and Melquiond.
fn fused(a: f32, b: f32, c: f32) -> f32 {
    if !UNFUSED { return fma(a, b, c); }
    let a_high = bitcast<f32>(bitcast<u32>(a) & 0xfffff000u);
    let b_high = bitcast<f32>(bitcast<u32>(b) & 0xfffff000u);
    let a_low = a - a_high;
    let b_low = b - b_high;
    let product = a * b;
    let of_product = (((a_high * b_high - product) + a_high * b_low) + a_low * b_high) + a_low * b_low;
    let sum = product + c;
    let of_sum = sum_error(product, c, sum);
    let errors = of_sum + of_product;
    let lost = sum_error(of_sum, of_product, errors);
    let bits = bitcast<u32>(errors);
    let toward_zero = (bits ^ bitcast<u32>(lost)) >> 31u;
    let odd = bitcast<f32>(select(bits, (bits - toward_zero) | 1u, lost != 0.0));
    return select(sum + odd, sum, (bitcast<u32>(sum) & INFINITY) == INFINITY);
}

fn fused4(a: vec4<f32>, b: vec4<f32>, c: vec4<f32>) -> vec4<f32> {
    if !UNFUSED { return fma(a, b, c); }
    return vec4(fused(a.x, b.x, c.x), fused(a.y, b.y, c.y), fused(a.z, b.z, c.z), fused(a.w, b.w, c.w));
}

fn exponent(x: f32) -> i32 {
    return i32((bitcast<u32>(x) >> 23u) & 255u);
}

fn is_normal(x: f32) -> bool {
    return exponent(x) != 0 && exponent(x) != 255;
}

fn significand(x: f32) -> u32 {
    return (bitcast<u32>(x) & 0x7fffffu) | 0x800000u;
}

// Correctly rounded division. The driver's quotient is corrected by its integer remainder.
fn divide(a: f32, b: f32) -> f32 {
    if !is_normal(a) || !is_normal(b) { return a / b; }
    let divisor = significand(b);
    let shift = u32(significand(a) < divisor);
    let dividend = significand(a) << shift;
    var quotient = i32(f32(dividend) / f32(divisor) * 16777216.0);
    quotient += i32(floor(f32(bitcast<i32>((dividend << 24u) - u32(quotient) * divisor)) / f32(divisor)));
    let remainder = bitcast<i32>((dividend << 24u) - u32(quotient) * divisor);
    quotient += i32(remainder >= i32(divisor)) - i32(remainder < 0);
    // No quotient of two floats lies halfway between two others.
    let biased = exponent(a) - exponent(b) - i32(shift) + 127;
    let rounded = (u32(biased - 1) << 23u) + ((u32(quotient) + 1u) >> 1u);
    let size = select(select(rounded, 0u, biased < 1), INFINITY, biased > 254);
    return bitcast<f32>(size | ((bitcast<u32>(a) ^ bitcast<u32>(b)) & ~MAGNITUDE));
}

// The correctly rounded square root, found like the quotient.
fn root(x: f32) -> f32 {
    if !is_normal(x) || x < 0.0 { return sqrt(x); }
    let power = exponent(x) - 127;
    let square = significand(x) << u32(power & 1);
    var guess = i32(sqrt(f32(square) * 33554432.0));
    guess += i32(floor(f32(bitcast<i32>((square << 25u) - u32(guess) * u32(guess))) / f32(2 * guess)));
    let remainder = bitcast<i32>((square << 25u) - u32(guess) * u32(guess));
    guess += i32(remainder > 2 * guess) - i32(remainder < 0);
    return bitcast<f32>((u32((power >> 1u) + 126) << 23u) + ((u32(guess) + 1u) >> 1u));
}

// The polynomial of `vector::exp`.
fn exponential(x: f32) -> f32 {
    let capped = select(select(x, 88.0, x > 88.0), -88.0, x < -88.0);
    let shifted = fused(capped, 1.4426950408889634, ROUNDER);
    let power = shifted - ROUNDER;
    let rest = fused(power, 355.0 / 512.0 - 0.6931471805599453, fused(power, -355.0 / 512.0, capped));
    var series = fused(rest, 1.0 / 5040.0, 1.0 / 720.0);
    series = fused(rest, fused(rest, series, 1.0 / 120.0), 1.0 / 24.0);
    series = fused(rest, fused(rest, series, 1.0 / 6.0), 0.5);
    series = fused(rest, fused(rest, series, 1.0), 1.0);
    let scale = bitcast<f32>((bitcast<u32>(shifted) + 127u) << 23u);
    return select(series * scale, 0.0, x < -87.0);
}

fn sigmoid(x: f32) -> f32 {
    return divide(1.0, 1.0 + exponential(-x));
}

fn widen_bf16(pair: u32) -> vec2<f32> {
    return bitcast<vec2<f32>>(vec2(pair << 16u, pair & 0xffff0000u));
}

// Widens four FP8 bytes to 1/256 of their values, which makes each the top of an f16.
fn widen_fp8(bytes: u32) -> vec4<f32> {
    let even = unpack2x16float(((bytes & 0x007f007fu) << 7u) | ((bytes & 0x00800080u) << 8u));
    let odd = unpack2x16float(((bytes & 0x7f007f00u) >> 1u) | (bytes & 0x80008000u));
    return vec4(even.x, odd.x, even.y, odd.y);
}

// Adds sixteen partial sums as `vector::sum` folds its lanes.
fn fold_lanes(a: vec4<f32>, b: vec4<f32>, c: vec4<f32>, d: vec4<f32>) -> f32 {
    let four = (a + c) + (b + d);
    return (four.x + four.z) + (four.y + four.w);
}
