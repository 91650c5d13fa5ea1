// An indexer's scores. A workgroup takes one row and 128 keys, eight heads at a time.

// Whether the row may choose this one of its `count` keys. Its blocks are listed in rising order.
fn is_candidate(at: u32, row: u32, count: u32, key: u32) -> bool {
    let listed = args[at + 12u];
    let size = args[at + 13u];
    if args[at + 11u] == NONE || ceil_div(count, size) <= listed { return true; }
    var first = args[at + 11u] + row * listed;
    for (var left = listed; left > 1u; left -= left / 2u) {
        if scratch[first + left / 2u] <= key / size { first += left / 2u; }
    }
    return scratch[first] == key / size;
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if is_spare(workgroup_index(id)) { return; }
    let job = find_job(workgroup_index(id));
    let at = job.args;
    let heads = args[at + 1u];
    let width = args[at + 2u];
    let stride = args[at + 9u];
    let row = job.group / (stride / 128u);
    let first = job.group % (stride / 128u) * 128u;
    let count = (args[at + 5u] + row + 1u) / args[at + 6u];
    if count <= args[at + 7u] || first >= count { return; }
    var key = NONE;
    if first + thread < count && is_candidate(at, row, count, first + thread) { key = entry_address(args[at + 3u], first + thread, 0u, args[at + 4u]); }
    var score = 0.0;
    for (var head = 0u; head < heads; head += 8u) {
        if thread < 8u { query_at[thread] = select(NONE, args[at] + (row * heads + head + thread) * width, head + thread < heads); }
        let dots = key_dots(thread, key, width, 1.0);
        for (var i = 0u; i < min(8u, heads - head); i++) {
            var weight = 1.0;
            if args[at + 10u] != NONE { weight = load(args[at + 10u] + row * heads + head + i); }
            score += weight * select(0.0, pick(dots, i), pick(dots, i) > 0.0);
        }
    }
    store(args[at + 8u] + row * stride + first + thread, select(flush(score), LOWEST, key == NONE));
}
