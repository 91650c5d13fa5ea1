// One run of unmasked attention. A workgroup takes one head of eight queries: a thread scores a key,
// and then a thread sums a dimension of the values. Each query's softmax is carried to the next run.

// These have two quads of queries for each dimension, and for each key.
var<workgroup> queries: array<vec4<f32>, 256>;
var<workgroup> weights: array<vec4<f32>, 256>;
// Each query's highest score, and what its earlier sums are multiplied by.
var<workgroup> peaks: array<f32, 8>;
var<workgroup> factors: array<f32, 8>;
var<workgroup> totals: array<f32, 8>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if is_spare(workgroup_index(id)) { return; }
    let job = find_job(workgroup_index(id));
    let at = job.args;
    let rows = args[at + 1u];
    let heads = args[at + 2u];
    let width = args[at + 3u];
    let entries = args[at + 5u];
    let is_first = args[at + 9u] != 0u;
    let head = job.group / ceil_div(rows, 8u);
    let first_row = job.group % ceil_div(rows, 8u) * 8u;
    let count = min(8u, rows - first_row);
    // Queries are numbered by row and then by head, so the workgroup's lie `heads` apart.
    let first = first_row * heads + head;
    let keys = args[at + 4u] + head * 2u * entries * width;
    let carried = args[at + 7u] + 2u * (first + thread * heads);

    if thread < width {
        var own = array<vec4<f32>, 2>();
        for (var q = 0u; q < count; q++) {
            own[q / 4u][q % 4u] = flush(load(args[at] + (first + q * heads) * width + thread) * float_arg(at + 8u));
        }
        queries[2u * thread] = own[0];
        queries[2u * thread + 1u] = own[1];
    }
    workgroupBarrier();

    var scores = array<vec4<f32>, 2>();
    if thread < entries {
        for (var dim = 0u; dim < width; dim++) {
            let key = vec4(load(keys + thread * width + dim));
            scores[0] = fused4(key, queries[2u * dim], scores[0]);
            scores[1] = fused4(key, queries[2u * dim + 1u], scores[1]);
        }
        weights[2u * thread] = scores[0];
        weights[2u * thread + 1u] = scores[1];
    }
    workgroupBarrier();

    if thread < 8u {
        var before = LOWEST;
        if !is_first && thread < count { before = load(carried); }
        var peak = before;
        for (var i = 0u; i < entries; i++) {
            let score = weights[2u * i + thread / 4u][thread % 4u];
            peak = select(peak, score, score > peak);
        }
        peaks[thread] = peak;
        factors[thread] = flush(exponential(before - peak));
    }
    workgroupBarrier();

    if thread < entries {
        for (var q = 0u; q < 8u; q++) {
            scores[q / 4u][q % 4u] = flush(exponential(scores[q / 4u][q % 4u] - peaks[q]));
        }
        weights[2u * thread] = scores[0];
        weights[2u * thread + 1u] = scores[1];
    }
    workgroupBarrier();

    if thread < count {
        var total = 0.0;
        for (var i = 0u; i < entries; i++) { total += weights[2u * i + thread / 4u][thread % 4u]; }
        if !is_first { total = fused(load(carried + 1u), factors[thread], total); }
        totals[thread] = total;
        store(carried, peaks[thread]);
        store(carried + 1u, total);
    }
    workgroupBarrier();

    if thread >= width { return; }
    let out = args[at + 6u] + first * width + thread;
    var sums = array<vec4<f32>, 2>();
    if !is_first {
        for (var q = 0u; q < count; q++) { sums[q / 4u][q % 4u] = flush(load(out + q * heads * width) * factors[q]); }
    }
    for (var i = 0u; i < entries; i++) {
        let value = vec4(load(keys + (width + thread) * entries + i));
        sums[0] = fused4(value, weights[2u * i], sums[0]);
        sums[1] = fused4(value, weights[2u * i + 1u], sums[1]);
    }
    for (var q = 0u; q < count; q++) {
        var sum = sums[q / 4u][q % 4u];
        if args[at + 10u] != 0u { sum = flush(sum * divide(1.0, totals[q])); }
        store(out + q * heads * width, sum);
    }
}
