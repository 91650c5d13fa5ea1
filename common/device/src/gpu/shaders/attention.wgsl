// Attention, causal or sparse. A workgroup takes eight queries that see the same list of entries, a run
// of 128 at a time: a thread scores an entry, then sixteen weigh each query, then a thread sums a column.

var<workgroup> value_entries: array<u32, 128>;
var<workgroup> weights: array<f32, 1024>;
var<workgroup> partial: array<f32, 128>;
var<workgroup> totals: array<f32, 128>;
// For each query: its number or NONE, the entries that it sees, and its latest fold.
var<workgroup> numbers: array<u32, 8>;
var<workgroup> spans: array<vec2<u32>, 8>;
var<workgroup> folds: array<vec4<f32>, 8>;

// A view's words are its kind, its tables of keys and of values, its window or the tokens in its
// groups, its selection, that selection's budget, and the tokens in the selection's groups.
const VIEW_WORDS = 7u;

fn is_listed(view: u32, tokens: u32) -> bool {
    return args[view + 4u] != NONE && tokens / args[view + 6u] > args[view + 5u];
}

fn groups_seen(view: u32, tokens: u32) -> u32 {
    return select(tokens / args[view + 3u], args[view + 5u], is_listed(view, tokens));
}

fn view_length(view: u32, tokens: u32) -> u32 {
    let size = args[view + 3u];
    switch args[view] {
        case CAUSAL: { return tokens; }
        case WINDOW: { return min(tokens, size); }
        case GROUPS: { return groups_seen(view, tokens); }
        case TOKENS: { return groups_seen(view, tokens) * size; }
        case TOKENS_AND_TAIL: { return groups_seen(view, tokens) * size + tokens % size; }
        default: { return 0u; }
    }
}

fn view_entry(view: u32, row: u32, tokens: u32, index: u32) -> u32 {
    if args[view] == CAUSAL { return index; }
    if args[view] == WINDOW { return tokens - view_length(view, tokens) + index; }
    let size = select(args[view + 3u], 1u, args[view] == GROUPS);
    var group = index / size;
    if group >= groups_seen(view, tokens) {
        group = tokens / size;
    } else if is_listed(view, tokens) {
        group = scratch[args[view + 4u] + row * args[view + 5u] + group];
    }
    return group * size + index % size;
}

fn span_of(views: u32, tokens: u32) -> vec2<u32> {
    let hidden = select(0u, tokens - min(tokens, args[views + 3u]), args[views] == CAUSAL);
    return vec2(hidden, view_length(views, tokens) + view_length(views + VIEW_WORDS, tokens));
}

// The words at `bias` are the profiles, their extent and count, their weights and each row's factor.
fn biased(bias: u32, score: f32, query: u32, row: u32, distance: u32) -> f32 {
    if args[bias] == NONE { return score; }
    var sum = 0.0;
    if distance < args[bias + 1u] {
        for (var i = 0u; i < args[bias + 2u]; i++) {
            let weight = load(args[bias + 3u] + query * args[bias + 2u] + i);
            sum = fused(load(args[bias] + i * args[bias + 1u] + distance), weight, sum);
        }
    }
    if args[bias + 4u] == NONE { return score + sum; }
    return (score + sum) * load(args[bias + 4u] + row);
}

fn four_totals(first: u32) -> vec4<f32> {
    return vec4(totals[first], totals[first + 1u], totals[first + 2u], totals[first + 3u]);
}

fn four_weights(first: u32) -> vec4<f32> {
    return vec4(weights[first], weights[first + 1u], weights[first + 2u], weights[first + 3u]);
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if is_spare(workgroup_index(id)) { return; }
    let job = find_job(workgroup_index(id));
    let wave = wave_at(job.args);
    let at = job.args + WAVE_WORDS;
    let rows = args[at + 1u];
    let first_tokens = args[at + 2u] + 1u;
    let group = args[at + 3u];
    // A row's heads are padded to whole workgroups where each row has a list of its own.
    let slots = args[at + 4u];
    let key_width = args[at + 5u];
    let bias = at + 10u;
    let views = bias + 5u;

    let is_split = wave.partials != NONE;
    let splits = select(1u, wave.runs, is_split);
    let tiles = ceil_div(rows * slots, 8u);
    let first_slot = job.group / splits % tiles * 8u;
    let kv_head = job.group / splits / tiles;
    let first_row = first_slot / slots;
    if thread < 8u {
        let row = (first_slot + thread) / slots;
        let head = (first_slot + thread) % slots;
        let number = row * wave.heads + kv_head * group + head;
        let exists = row < rows && head < group;
        numbers[thread] = select(NONE, number, exists);
        query_at[thread] = select(NONE, args[at] + number * key_width, exists);
        spans[thread] = select(vec2(0u), span_of(views, first_tokens + row), exists);
        if exists && !is_split {
            let softmax = initial(wave, number);
            folds[thread] = vec4(softmax.peak, softmax.total, 0.0, 0.0);
        }
    }
    workgroupBarrier();
    if wave.is_first && !is_split {
        for (var col = thread; col < wave.value_width; col += 128u) {
            for (var q = 0u; q < 8u; q++) {
                if numbers[q] != NONE { store(wave.out + numbers[q] * wave.value_width + col, 0.0); }
            }
        }
    }

    let start = span_of(views, first_tokens + first_row).x;
    let end = span_of(views, first_tokens + min((first_slot + 7u) / slots, rows - 1u)).y;
    var runs = vec2(max(wave.first_run, start / 128u), min(wave.first_run + wave.runs, ceil_div(end, 128u)));
    if is_split { runs = vec2(0u, 1u) + wave.first_run + job.group % splits; }
    for (var run = runs.x; run < runs.y; run++) {
        let index = 128u * run + thread;
        var key = NONE;
        if index >= start && index < end {
            let tokens = first_tokens + first_row;
            let is_second = args[views] != CAUSAL && index >= view_length(views, tokens);
            let view = views + select(0u, VIEW_WORDS, is_second);
            let entry = view_entry(view, first_row, tokens, index - select(0u, view_length(views, tokens), is_second));
            key = entry_address(args[view + 1u], entry, kv_head, args[at + 7u]);
            value_entries[thread] = entry_address(args[view + 2u], entry, kv_head, args[at + 7u]);
        }
        let dots = key_dots(thread, key, key_width, float_arg(at + 8u));
        for (var q = 0u; q < 8u; q++) {
            var score = LOWEST;
            if index >= spans[q].x && index < spans[q].y {
                let scaled = pick(dots, q) * float_arg(at + 9u);
                score = biased(bias, scaled, numbers[q], numbers[q] / wave.heads, spans[q].y - 1u - index);
            }
            weights[8u * thread + q] = score;
        }
        workgroupBarrier();

        let query = thread / 16u;
        var peak = LOWEST;
        for (var i = thread % 16u; i < 128u; i += 16u) { peak = select(peak, weights[8u * i + query], weights[8u * i + query] > peak); }
        partial[thread] = peak;
        workgroupBarrier();
        for (var i = 16u * query; i < 16u * query + 16u; i++) { peak = select(peak, partial[i], partial[i] > peak); }
        var total = 0.0;
        for (var i = thread % 16u; i < 128u; i += 16u) {
            let is_seen = 128u * run + i >= spans[query].x && 128u * run + i < spans[query].y;
            let weight = select(0.0, flush(exponential(weights[8u * i + query] - peak)), is_seen);
            weights[8u * i + query] = weight;
            total += weight;
        }
        totals[thread] = total;
        workgroupBarrier();
        if thread % 16u == 0u && numbers[query] != NONE {
            let own = Softmax(peak, fold_lanes(four_totals(thread), four_totals(thread + 4u), four_totals(thread + 8u), four_totals(thread + 12u)));
            if is_split {
                save(partial_at(wave, numbers[query], run - wave.first_run), own);
            } else {
                let next = fold(Softmax(folds[query].x, folds[query].y), own);
                folds[query] = vec4(next.softmax.peak, next.softmax.total, next.factor, f32(next.raised));
            }
        }
        workgroupBarrier();

        let seen = clamp(vec2(start, end), vec2(128u * run), vec2(128u * run + 128u)) - 128u * run;
        for (var col = thread; col < wave.value_width; col += 128u) {
            var sums = Eight();
            for (var i = seen.x; i < seen.y; i++) {
                let value = vec4(value_at(value_entries[i], args[at + 6u] + col));
                sums = Eight(fused4(four_weights(8u * i), value, sums.low), fused4(four_weights(8u * i + 4u), value, sums.high));
            }
            for (var q = 0u; q < 8u; q++) {
                if numbers[q] == NONE { continue; }
                if is_split {
                    store(partial_at(wave, numbers[q], run - wave.first_run) + 2u + col, pick(sums, q));
                } else {
                    let out = wave.out + numbers[q] * wave.value_width + col;
                    store(out, fold_sum(load(out), pick(sums, q), folds[q].z, folds[q].w != 0.0));
                }
            }
        }
        workgroupBarrier();
    }

    if is_split { return; }
    if !wave.is_last {
        if thread < 8u && numbers[thread] != NONE {
            save(wave.carried + 2u * numbers[thread], Softmax(folds[thread].x, folds[thread].y));
        }
        return;
    }
    for (var col = thread; col < wave.value_width; col += 128u) {
        for (var q = 0u; q < 8u; q++) {
            let out = wave.out + numbers[q] * wave.value_width + col;
            if numbers[q] != NONE { store(out, finish(load(out), folds[q].y)); }
        }
    }
}
