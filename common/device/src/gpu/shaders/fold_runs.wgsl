// Folds the runs that attention computed side by side, with a workgroup for each query.

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if is_spare(workgroup_index(id)) { return; }
    let job = find_job(workgroup_index(id));
    let wave = wave_at(job.args);
    let start = initial(wave, job.group);
    // Every thread has read the carried softmax before one replaces it.
    storageBarrier();
    for (var col = thread; col < wave.value_width; col += 128u) {
        let out = wave.out + job.group * wave.value_width + col;
        var softmax = start;
        var sum = 0.0;
        if !wave.is_first { sum = load(out); }
        for (var run = 0u; run < wave.runs; run++) {
            let at = partial_at(wave, job.group, run);
            let next = fold(softmax, Softmax(load(at), load(at + 1u)));
            softmax = next.softmax;
            sum = fold_sum(sum, load(at + 2u + col), next.factor, next.raised);
        }
        if wave.is_last {
            sum = finish(sum, softmax.total);
        } else if col == 0u {
            save(wave.carried + 2u * job.group, softmax);
        }
        store(out, sum);
    }
}
