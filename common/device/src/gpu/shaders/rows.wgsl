// Everything that is done to one token's row at a time. A workgroup runs a list of instructions on
// its row, so all the small operations between two matmuls cost one dispatch.
//
// An instruction's first word is its opcode and, above the low byte, its length. `instructions.rs`
// writes them.

@group(0) @binding(2) var<storage, read_write> bank: array<u32>;

var<workgroup> floats: array<f32, THREADS>;
var<workgroup> firsts: array<u32, THREADS>;
var<workgroup> seconds: array<u32, THREADS>;
var<workgroup> histogram: array<atomic<u32>, 256>;

var<private> row: u32;
var<private> thread: u32;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    row = workgroup_index(id);
    thread = local;
    if is_spare(row) { return; }
    let end = args[launch.args + 1u];
    for (var at = launch.args + 2u; at < end; at += args[at] >> 8u) {
        let own = at + 1u;
        switch args[at] & 255u {
            case MAP: { map(own); }
            case REDUCE: { reduce(own); }
            case ROUND_INT8: { round_int8(own); }
            case PACK_BF16: { pack_bf16(own); }
            case GATHER: { gather(own); }
            case ADD_BIASES: { add_biases(own); }
            case COMBINE: { combine(own); }
            case ROPE: { rope(own); }
            case HADAMARD: { hadamard(own); }
            case SOFTMAX: { if thread == 0u { softmax(args[own] + row * args[own + 1u], args[own + 1u]); } }
            case HYPER_GAINS: { hyper_gains(own); }
            case KV_APPEND: { kv_append(own); }
            case CONVOLVE: { convolve(own); }
            case POOL: { pool(own); }
            case SAVE_RECENT: { save_recent(own); }
            case SELECT_TOP: { select_top(own); }
            case BLOCK_PEAKS: { block_peaks(own); }
            default: {}
        }
        storageBarrier();
        workgroupBarrier();
    }
}

fn narrow_bf16(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, (bits & MAGNITUDE) > INFINITY);
}

fn round_to_bf16(value: f32) -> f32 {
    return bitcast<f32>(narrow_bf16(value) << 16u);
}

fn round_int8(at: u32) {
    let heads = args[at + 2u];
    let head_dim = args[at + 3u];
    let cols = args[at + 4u];
    let units = args[at + 5u] / 8u;
    let blocks = ceil_div(cols, 8u * units);
    // A thread takes a unit of eight values, and the threads of a block are neighbours.
    let leader = thread / units * units;
    for (var first = 0u; first < heads * blocks * units; first += THREADS) {
        let block = (first + thread) / units;
        let col = (first + thread) % (blocks * units) * 8u;
        let source = args[at] + row * args[at + 1u] + block / blocks * head_dim;
        let works = block < heads * blocks;
        var values: array<f32, 8>;
        var most = 0u;
        for (var i = 0u; i < 8u; i++) {
            values[i] = 0.0;
            if works && col + i < cols { values[i] = load(source + col + i); }
            most = max(most, bitcast<u32>(values[i]) & MAGNITUDE);
        }
        floats[thread] = bitcast<f32>(most);
        workgroupBarrier();
        for (var i = 0u; i < units; i++) { most = max(most, bitcast<u32>(floats[leader + i])); }
        var codes = vec2(0u);
        var sums = vec2(0);
        if most > 0u && most < INFINITY {
            let inverse = divide(127.0, bitcast<f32>(most));
            for (var i = 0u; i < 8u; i++) {
                let code = bitcast<i32>(values[i] * inverse + ROUNDER);
                codes[i % 2u] |= (u32(code) & 255u) << (i / 2u * 8u);
                sums[i / 4u] += (code << 24u) >> 24u;
            }
        }
        firsts[thread] = u32(sums.x);
        seconds[thread] = u32(sums.y);
        workgroupBarrier();
        let header = args[at + 6u] + (row * heads * blocks + block) * (2u + 2u * units);
        if works {
            scratch[header + 2u + 2u * (thread - leader)] = codes.x;
            scratch[header + 3u + 2u * (thread - leader)] = codes.y;
        }
        if works && thread == leader {
            var total = vec2(0u);
            for (var i = 0u; i < units; i++) { total += vec2(firsts[leader + i], seconds[leader + i]); }
            store(header, divide(bitcast<f32>(most), 127.0));
            scratch[header + 1u] = (total.x & 0xffffu) | (total.y << 16u);
        }
    }
}

fn pack_bf16(at: u32) {
    let pairs = args[at + 1u] / 2u;
    for (var i = row * pairs + thread; i < (row + 1u) * pairs; i += THREADS) {
        let source = args[at] + 2u * i;
        scratch[args[at + 2u] + i] = narrow_bf16(load(source)) | (narrow_bf16(load(source + 1u)) << 16u);
    }
}

fn gather(at: u32) {
    let width = args[at + 1u];
    for (var i = thread; i < width; i += THREADS) {
        scratch[args[at + 2u] + row * width + i] = scratch[args[at] + args[at + 3u + row] * width + i];
    }
}

// Each row has the address of its own bias in the bank.
fn add_biases(at: u32) {
    let width = args[at + 1u];
    for (var i = thread; i < width; i += THREADS) {
        let own = args[at] + row * width + i;
        store(own, flush(load(own) + bitcast<f32>(bank[args[at + 2u + row] + i])));
    }
}

// The weighted sum of a token's experts. Each term is an address, with flags, and a weight.
fn combine(at: u32) {
    let width = args[at + 1u];
    let terms = args[at + 2u];
    for (var i = thread; i < width; i += THREADS) {
        var sum = 0.0;
        for (var term = row * terms; term < (row + 1u) * terms; term++) {
            let place = args[at + 3u + 2u * term];
            if place == NONE { break; }
            let source = place & ~(PACKED | UNROUNDED);
            var value: f32;
            if (place & PACKED) != 0u {
                value = widen_bf16(scratch[source + i / 2u])[i % 2u];
            } else {
                value = load(source + i);
                if (place & UNROUNDED) != 0u { value = round_to_bf16(value); }
            }
            sum = fused(value, float_arg(at + 4u + 2u * term), sum);
        }
        store(args[at] + row * width + i, flush(sum));
    }
}

fn rope(at: u32) {
    let heads = args[at + 2u];
    let pairs = args[at + 4u];
    for (var i = thread; i < heads * pairs; i += THREADS) {
        let angle = args[at + 5u] + 2u * pairs * row + i % pairs;
        let cosine = load(angle);
        let sine = load(angle + pairs) * float_arg(at + 8u);
        let first = args[at] + row * args[at + 1u] + i / pairs * args[at + 3u] + i % pairs * args[at + 6u];
        let second = first + args[at + 7u];
        let a = load(first);
        let b = load(second);
        store(first, flush(a * cosine - b * sine));
        store(second, flush(b * cosine + a * sine));
    }
}

// The butterflies of one segment in each head.
fn hadamard(at: u32) {
    let heads = args[at + 2u];
    let pairs = args[at + 4u] / 2u;
    for (var gap = 1u; gap <= pairs; gap *= 2u) {
        for (var i = thread; i < heads * pairs; i += THREADS) {
            let head = args[at] + row * args[at + 1u] + i / pairs * args[at + 3u];
            let low = head + i % pairs / gap * 2u * gap + i % gap;
            let a = load(low);
            let b = load(low + gap);
            store(low, a + b);
            store(low + gap, a - b);
        }
        storageBarrier();
    }
}

// One thread's softmax of a few values, in place and not flushed.
fn softmax(first: u32, count: u32) {
    var peak = LOWEST;
    for (var i = 0u; i < count; i++) { peak = select(peak, load(first + i), load(first + i) > peak); }
    var lanes = array<vec4<f32>, 4>();
    for (var i = 0u; i < count; i++) {
        let weight = flush(exponential(load(first + i) - peak));
        store(first + i, weight);
        lanes[i / 4u % 4u][i % 4u] += weight;
    }
    let factor = divide(1.0, fold_lanes(lanes[0], lanes[1], lanes[2], lanes[3]));
    for (var i = 0u; i < count; i++) { store(first + i, load(first + i) * factor); }
}

// The gains of a hyper-connection. Sinkhorn's iterations take a thread for each cell.
fn hyper_gains(at: u32) {
    let width = args[at + 1u];
    let streams = args[at + 2u];
    let epsilon = float_arg(at + 6u);
    let gains = args[at] + row * width;
    for (var i = thread; i < width; i += THREADS) {
        let kind = min(i / streams, 2u);
        let logit = load(gains + i) * load(args[at + 3u] + row) * load(args[at + 5u] + kind) + load(args[at + 4u] + i);
        let gate = sigmoid(logit);
        store(gains + i, select(flush(select(2.0 * gate, gate + epsilon, kind == 0u)), logit, kind == 2u));
    }
    if width <= 2u * streams { return; }
    storageBarrier();
    let mixing = gains + 2u * streams;
    if thread < streams { softmax(mixing + thread * streams, streams); }
    storageBarrier();
    let works = thread < streams * streams;
    var cell = 0.0;
    if works { cell = load(mixing + thread) + epsilon; }
    // Columns are normalised first and last.
    for (var turn = 1u; turn < 2u * args[at + 7u]; turn++) {
        floats[thread] = cell;
        workgroupBarrier();
        if works {
            let by_column = turn % 2u == 1u;
            let first = select(thread / streams * streams, thread % streams, by_column);
            var total = 0.0;
            for (var i = 0u; i < streams; i++) { total += floats[first + i * select(1u, streams, by_column)]; }
            cell = divide(cell, total + epsilon);
        }
        workgroupBarrier();
    }
    if works { store(mixing + thread, flush(cell)); }
}
