// Copies a page within a bank, which a transfer cannot do. A thread takes sixteen bytes.

@group(0) @binding(2) var<storage, read_write> bank: array<vec4<u32>>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if is_spare(workgroup_index(id)) { return; }
    let job = find_job(workgroup_index(id));
    let i = 128u * job.group + thread;
    if 4u * i < args[job.args + 2u] { bank[args[job.args + 1u] / 4u + i] = bank[args[job.args] / 4u + i]; }
}
