// The gated delta rule, with a thread for each head and value column. The column's state stays in the
// thread from token to token. Narrower keys are padded with zeros, which change no sum.

@group(0) @binding(2) var<storage, read_write> bank: array<f32>;

// For each key channel: the decayed key, the decayed query, the key and the decay.
var<workgroup> channels: array<vec4<f32>, 128>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if is_spare(workgroup_index(id)) { return; }
    let job = find_job(workgroup_index(id));
    let at = job.args;
    let key_heads = args[at + 10u];
    let heads = args[at + 11u];
    let key_dim = args[at + 12u];
    let value_dim = args[at + 13u];
    let decays = args[at + 14u];
    let head = job.group % heads;
    let col = job.group / heads * 128u + thread;
    let works = col < value_dim;
    // A head's state lies in strips of 32 columns.
    let stored = args[at + 7u] + (head * ceil_div(value_dim, 32u) + col / 32u) * key_dim * 32u + col % 32u;
    var state: array<f32, 128>;
    for (var i = 0u; i < 128u; i++) {
        state[i] = 0.0;
        if works && i < key_dim { state[i] = bank[stored + 32u * i]; }
    }
    for (var row = args[at + 8u]; row < args[at + 9u]; row++) {
        let key_head = row * key_heads + head / (heads / key_heads);
        let own = row * heads + head;
        var channel = vec4(0.0);
        if thread < key_dim {
            let key = load(args[at + 1u] + key_head * key_dim + thread);
            let decay = load(args[at + 3u] + own * decays + thread % decays);
            channel = vec4(flush(key * decay), flush(load(args[at] + key_head * key_dim + thread) * decay), key, decay);
        }
        channels[thread] = channel;
        workgroupBarrier();
        if works {
            var recalled = 0.0;
            var output = 0.0;
            for (var i = 0u; i < 128u; i++) {
                recalled = fused(state[i], channels[i].x, recalled);
                output = fused(state[i], channels[i].y, output);
            }
            let delta = flush((load(args[at + 2u] + own * value_dim + col) - recalled) * sigmoid(load(args[at + 4u] + own)));
            let alignment = flush(load(args[at + 5u] + key_head));
            store(args[at + 6u] + own * value_dim + col, flush(fused(delta, alignment, output)));
            for (var i = 0u; i < 128u; i++) { state[i] = flush(fused(delta, channels[i].z, state[i] * channels[i].w)); }
        }
        workgroupBarrier();
    }
    for (var i = 0u; i < 128u; i++) {
        if works && i < key_dim { bank[stored + 32u * i] = state[i]; }
    }
}
