// The row instructions that work value by value, and those that sum groups of values.

// Where an instruction finds a value, from its place in the row and the group that it lies in.
struct Operand {
    first: u32,
    step: u32,
    mode: u32,
}

// Reads the operand at `at`, and moves that past it. Only one in groups has a third word.
fn operand(at: ptr<function, u32>) -> Operand {
    let mode = args[*at] >> 30u;
    var own = Operand((args[*at] & 0x3fffffffu) + row * args[*at + 1u], 0u, mode);
    if mode == CONSTANT { own.first = args[*at + 1u]; }
    *at += 2u;
    if mode == STRIDED || mode == PER_GROUP {
        own.step = args[*at];
        *at += 1u;
    }
    return own;
}

fn address(own: Operand, i: u32, group: u32, within: u32) -> u32 {
    let grouped = group * own.step + select(0u, within, own.mode == STRIDED);
    return own.first + select(grouped, i, own.mode == FLAT);
}

fn fetch(own: Operand, i: u32, group: u32, within: u32) -> f32 {
    if own.mode == CONSTANT { return bitcast<f32>(own.first); }
    return load(address(own, i, group, within));
}

fn hyperbolic_tangent(x: f32) -> f32 {
    let square = x * x;
    let series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - divide(square * 17.0, 315.0))));
    return select(1.0 - divide(2.0, exponential(2.0 * x) + 1.0), series, abs(x) < 0.125);
}

fn softplus(x: f32) -> f32 {
    let small = exponential(-abs(x));
    let ratio = divide(small, 2.0 + small);
    var series = 2.0f / 15.0f * ratio * ratio + 2.0 / 13.0;
    series = (series * ratio * ratio + 2.0 / 11.0) * ratio * ratio + 2.0 / 9.0;
    series = (series * ratio * ratio + 2.0 / 7.0) * ratio * ratio + 2.0 / 5.0;
    series = (series * ratio * ratio + 2.0 / 3.0) * ratio * ratio + 2.0;
    return series * ratio + select(0.0, x, x > 0.0);
}

fn gelu(x: f32) -> f32 {
    let t = divide(1.0, 1.0 + 0.23164189 * abs(x));
    let series = (((0.5307027 * t - 0.726576) * t + 0.7107069) * t - 0.14224837) * t + 0.1274148;
    let tail = series * t * exponential(-0.5 * (x * x));
    return x * select(1.0 - tail, tail, x < 0.0);
}

// Unlike `min`, this lets a NaN through to be noticed.
fn below(x: f32, limit: f32) -> f32 {
    return select(x, limit, x > limit);
}

fn soft_cap(x: f32, cap: f32) -> f32 {
    return cap * hyperbolic_tangent(divide(x, cap));
}

// The functions that end in a product with a sigmoid. They share one copy of its code.
fn gated(function: u32, a: f32, b: f32, c: f32, d: f32) -> f32 {
    var logit = a;
    var before = 1.0;
    var after = b;
    switch function {
        case SWIGLU: { before = a; }
        case CLAMPED_SWIGLU: {
            logit = below(a, c);
            before = logit;
            after = -below(-below(b, c), c);
        }
        case SITU: {
            before = soft_cap(a, c);
            after = soft_cap(b, d);
        }
        case OFFSET_SWIGLU: {
            before = below(a, c);
            logit = d * before;
            after = -below(-below(b, c), c) + 1.0;
        }
        case GEGLU: {
            before = a;
            logit = a * (1.5957692 + 0.071354814 * (a * a));
        }
        case AGREEMENT: {
            let score = divide(a, c);
            let size = root(select(1e-6, abs(score), abs(score) > 1e-6));
            logit = select(select(size, -size, score < 0.0), 0.0, score == 0.0);
        }
        case BOUNDED_DECAY: {
            logit = exponential(c) * (a + b);
            after = d;
        }
        default: {}
    }
    return before * sigmoid(logit) * after;
}

fn apply(function: u32, a: f32, b: f32, c: f32, d: f32) -> f32 {
    switch function {
        case COPY: { return a; }
        case SUBTRACT: { return a - b; }
        case MULTIPLY: { return a * b * c; }
        case MULTIPLY_PLUS_ONE: { return a * b * (1.0 + c); }
        case CLAMP: { return -below(-below(a, b), b); }
        case SOFT_CAP: { return soft_cap(a, b); }
        case GELU: { return gelu(a); }
        case TO_BF16: { return round_to_bf16(a); }
        case SOFTPLUS_DECAY: { return exponential(-exponential(c) * softplus(a + b)); }
        default: {
            let value = gated(function, a, b, c, d);
            if function == BOUNDED_DECAY { return exponential(value); }
            return value;
        }
    }
}

// Sets a row's values to a function of up to three operands. One that is left out is 1.
fn map(at: u32) {
    let function = args[at] & 255u;
    let inputs = (args[at] >> 8u) & 3u;
    let flushes = (args[at] >> 10u) != 0u;
    let size = args[at + 2u];
    var next = at + 4u;
    let out = operand(&next);
    let a = operand(&next);
    var b = Operand(0x3f800000u, 0u, CONSTANT);
    var c = b;
    if inputs > 1u { b = operand(&next); }
    if inputs > 2u { c = operand(&next); }
    for (var i = thread; i < args[at + 1u]; i += THREADS) {
        let group = i / size;
        let within = i - group * size;
        var value = fetch(a, i, group, within);
        let second = fetch(b, i, group, within);
        let third = fetch(c, i, group, within);
        if function == MULTIPLY_ADD {
            value = fused(second, third, value);
            // Further terms lie at fixed distances from the first.
            for (var term = 1u; term < args[at + 3u]; term++) {
                let next_b = Operand(b.first + term * args[next], b.step, b.mode);
                let next_c = Operand(c.first + term * args[next + 1u], c.step, c.mode);
                value = fused(fetch(next_b, i, group, within), fetch(next_c, i, group, within), value);
            }
        } else {
            value = apply(function, value, second, third, float_arg(at + 3u));
        }
        store(address(out, i, group, within), select(value, flush(value), flushes));
    }
}

// Gives each group one number from its dot product, which sixteen threads sum as `vector::dot` does.
fn reduce(at: u32) {
    let groups = args[at + 1u];
    let size = args[at + 2u];
    var next = at + 6u;
    let a = operand(&next);
    let b = operand(&next);
    for (var first = 0u; first < groups; first += THREADS / 16u) {
        let group = first + thread / 16u;
        var sum = 0.0;
        if group < groups {
            var i = thread % 16u;
            // Four loads at a time hide some of their latency.
            for (; i + 48u < size; i += 64u) {
                let x = fetch_four(a, group, size, i);
                let y = fetch_four(b, group, size, i);
                sum = fused(x.w, y.w, fused(x.z, y.z, fused(x.y, y.y, fused(x.x, y.x, sum))));
            }
            for (; i < size; i += 16u) {
                sum = fused(fetch(a, group * size + i, group, i), fetch(b, group * size + i, group, i), sum);
            }
        }
        floats[thread] = sum;
        workgroupBarrier();
        if group < groups && thread % 16u == 0u {
            var value = fold_lanes(lanes(thread), lanes(thread + 4u), lanes(thread + 8u), lanes(thread + 12u));
            if args[at] == MEAN || args[at] == INVERSE_RMS { value = divide(value, f32(size)); }
            if args[at] == INVERSE_RMS || args[at] == INVERSE_LENGTH {
                value = divide(float_arg(at + 3u), root(value + float_arg(at + 4u)));
            }
            store(args[at + 5u] + row * groups + group, value);
        }
        workgroupBarrier();
    }
}

fn fetch_four(own: Operand, group: u32, size: u32, within: u32) -> vec4<f32> {
    if own.mode == CONSTANT { return vec4(bitcast<f32>(own.first)); }
    let at = address(own, group * size + within, group, within);
    return vec4(load(at), load(at + 16u), load(at + 32u), load(at + 48u));
}

fn lanes(first: u32) -> vec4<f32> {
    return vec4(floats[first], floats[first + 1u], floats[first + 2u], floats[first + 3u]);
}
