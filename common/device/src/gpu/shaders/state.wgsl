// The row instructions that depend on a token's place in its sequence.

// One sequence's rows in the batch, and the address of its state in the bank.
struct Segment {
    first_row: u32,
    end_row: u32,
    first_position: u32,
    state: u32,
}

fn segment_at(at: u32) -> Segment {
    return Segment(args[at], args[at + 1u], args[at + 2u], args[at + 3u]);
}

fn own_segment(table: u32) -> Segment {
    var at = table;
    while args[at + 1u] <= row { at += 4u; }
    return segment_at(at);
}

fn position_in(segment: Segment) -> u32 {
    return segment.first_position + row - segment.first_row;
}

// Rounds to nearest even and saturates. A driver's own conversion may round toward zero.
fn narrow_f16(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    let size = min(bits & MAGNITUDE, 0x477fe000u);
    let is_small = size < 0x38800000u;
    let shift = select(13u, min(126u - (size >> 23u), 25u), is_small);
    let digits = select(size - (112u << 23u), significand(value), is_small);
    let rounded = (digits + (1u << (shift - 1u)) - 1u + ((digits >> shift) & 1u)) >> shift;
    return select(rounded, 0x7e00u, (bits & MAGNITUDE) > INFINITY) | ((bits >> 16u) & 0x8000u);
}

// A page holds each head's 64 entries in turn. The state is a table of the pages' addresses.
fn kv_append(at: u32) {
    let heads = args[at + 1u];
    let width = args[at + 2u];
    let element = args[at + 4u];
    let segment = own_segment(at + 5u);
    let entry = position_in(segment);
    let words = select(ceil_div(width, 2u), width, element == F32);
    for (var i = thread; i < heads * words; i += THREADS) {
        let source = args[at] + (row * heads + i / words) * width;
        let word = i % words;
        var packed: u32;
        if element == F32 {
            packed = scratch[source + word];
        } else {
            var pair = vec2(load(source + 2u * word), 0.0);
            if 2u * word + 1u < width { pair.y = load(source + 2u * word + 1u); }
            let halves = select(
                vec2(narrow_bf16(pair.x), narrow_bf16(pair.y)),
                vec2(narrow_f16(pair.x), narrow_f16(pair.y)),
                element == F16,
            );
            packed = halves.x | (halves.y << 16u);
        }
        bank[bank[segment.state + entry / 64u] + (i / words * 64u + entry % 64u) * args[at + 3u] + word] = packed;
    }
}

// A value of the token at `position`: from the batch, or else from the ring of the latest tokens.
fn recent(segment: Segment, rows: u32, width: u32, reach: u32, position: i32, col: u32) -> f32 {
    let offset = position - i32(segment.first_position);
    if offset >= 0 { return load(rows + (segment.first_row + u32(offset)) * width + col); }
    return bitcast<f32>(bank[segment.state + u32(position + i32(reach)) % reach * width + col]);
}

fn save_recent(at: u32) {
    let width = args[at + 1u];
    let reach = args[at + 2u];
    let segment = own_segment(at + 3u);
    if row + reach < segment.end_row { return; }
    for (var i = thread; i < width; i += THREADS) {
        bank[segment.state + position_in(segment) % reach * width + i] = scratch[args[at] + row * width + i];
    }
}

// The causal convolution's sums, not flushed.
fn convolve(at: u32) {
    let width = args[at + 1u];
    let taps = args[at + 5u];
    let segment = own_segment(at + 7u);
    for (var i = thread; i < width; i += THREADS) {
        let newest = args[at + 4u] + i * taps + taps - 1u;
        var sum = load(args[at] + row * width + i) * load(newest);
        for (var age = 1u; age < taps; age++) {
            let position = i32(position_in(segment)) - i32(age * args[at + 6u]);
            sum += recent(segment, args[at], width, args[at + 2u], position, i) * load(newest - age);
        }
        store(args[at + 3u] + row * width + i, sum);
    }
}

// A row is a completed group, whose first position and segment are listed. A token's values are
// followed by its gates.
fn pool(at: u32) {
    let width = args[at + 1u];
    let input_width = args[at + 2u];
    let group = args[at + 3u];
    let reach = args[at + 4u];
    let first = args[at + 6u + 5u * row];
    let segment = segment_at(at + 7u + 5u * row);
    let earliest = first - min(first, reach - group);
    for (var i = thread; i < width; i += THREADS) {
        var peak = LOWEST;
        for (var position = earliest; position < first + group; position++) {
            let col = i + select(input_width - width, 0u, position < first);
            let gate = recent(segment, args[at], 2u * input_width, reach, i32(position), input_width + col);
            peak = select(peak, gate, gate > peak);
        }
        var sum = 0.0;
        var total = 0.0;
        for (var position = earliest; position < first + group; position++) {
            let col = i + select(input_width - width, 0u, position < first);
            let gate = recent(segment, args[at], 2u * input_width, reach, i32(position), input_width + col);
            let weight = exponential(gate - peak);
            total += weight;
            sum += weight * recent(segment, args[at], 2u * input_width, reach, i32(position), col);
        }
        store(args[at + 5u] + row * width + i, flush(divide(sum, total)));
    }
}

// An integer that sorts as the score does.
fn rank(at: u32) -> u32 {
    return scratch[at] ^ select(0x80000000u, NONE, scratch[at] > MAGNITUDE);
}

// The best score in each block of keys. The newest block outranks all.
fn block_peaks(at: u32) {
    let scores = args[at] + row * args[at + 1u];
    let count = (args[at + 3u] + row + 1u) / args[at + 2u];
    let size = args[at + 4u];
    for (var first = thread * size; first < count; first += THREADS * size) {
        var best = scores + first;
        for (var i = first + 1u; i < min(first + size, count); i++) {
            best = select(best, scores + i, rank(scores + i) > rank(best));
        }
        scratch[args[at + 5u] + row * args[at + 6u] + first / size] = select(scratch[best], INFINITY, first + size >= count);
    }
}

// Lists the keys with the best scores in rising order; ties go to the earlier. The lowest score
// that is taken is found a byte at a time.
fn select_top(at: u32) {
    let scores = args[at] + row * args[at + 1u];
    let budget = args[at + 3u];
    let count = (position_in(own_segment(at + 5u)) + 1u) / args[at + 2u];
    if count <= budget { return; }
    var threshold = 0u;
    var ties = budget;
    for (var byte = 0u; byte < 4u; byte++) {
        let shift = 24u - 8u * byte;
        for (var i = thread; i < 256u; i += THREADS) { atomicStore(&histogram[i], 0u); }
        workgroupBarrier();
        for (var i = thread; i < count; i += THREADS) {
            let high = rank(scores + i) >> shift;
            if (high >> 8u) == threshold { atomicAdd(&histogram[high & 255u], 1u); }
        }
        workgroupBarrier();
        var bin = 255u;
        for (; bin > 0u && atomicLoad(&histogram[bin]) < ties; bin--) { ties -= atomicLoad(&histogram[bin]); }
        threshold = (threshold << 8u) | bin;
        workgroupBarrier();
    }
    let share = ceil_div(count, THREADS);
    let end = min(count, (thread + 1u) * share);
    var found = vec2(0u);
    for (var i = thread * share; i < end; i++) {
        found += vec2(u32(rank(scores + i) > threshold), u32(rank(scores + i) == threshold));
    }
    firsts[thread] = found.x;
    seconds[thread] = found.y;
    workgroupBarrier();
    var before = vec2(0u);
    for (var other = 0u; other < thread; other++) { before += vec2(firsts[other], seconds[other]); }
    for (var i = thread * share; i < end; i++) {
        let own = rank(scores + i);
        if own > threshold || (own == threshold && before.y < ties) {
            scratch[args[at + 4u] + row * budget + before.x + min(before.y, ties)] = i;
        }
        before += vec2(u32(own > threshold), u32(own == threshold));
    }
}
