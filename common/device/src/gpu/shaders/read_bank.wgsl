// Reads 16 KiB in each workgroup and does nothing else, to measure the bandwidth of the card's memory.

@group(0) @binding(2) var<storage, read> bank: array<vec4<u32>>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if is_spare(workgroup_index(id)) { return; }
    let job = find_job(workgroup_index(id));
    var all = vec4(0u);
    for (var i = 0u; i < 8u; i++) { all ^= bank[1024u * job.group + 128u * i + thread]; }
    // The compiler must not know that nothing is written.
    if (all.x ^ all.y ^ all.z ^ all.w) == args[job.args + 1u] { scratch[args[job.args]] = 1u; }
}
