// The online softmax of `online_softmax.rs`, and the arguments that both attention kernels start with.

struct Softmax {
    peak: f32,
    total: f32,
}

// A softmax after one more run, and how the sums of values follow.
struct Fold {
    softmax: Softmax,
    factor: f32,
    raised: bool,
}

// A long context takes several dispatches, each with a wave of runs.
struct Wave {
    out: u32,
    heads: u32,
    value_width: u32,
    first_run: u32,
    runs: u32,
    is_first: bool,
    is_last: bool,
    // Each query's softmax waits here for the next wave.
    carried: u32,
    // Each query's softmax and sums for each run go here, or else one workgroup folds them itself.
    partials: u32,
    sinks: u32,
}

const WAVE_WORDS = 9u;

fn wave_at(at: u32) -> Wave {
    let ends = args[at + 5u];
    return Wave(
        args[at], args[at + 1u], args[at + 2u], args[at + 3u], args[at + 4u], (ends & 1u) != 0u,
        (ends & 2u) != 0u, args[at + 6u], args[at + 7u], args[at + 8u],
    );
}

// Queries are numbered by row and then by head.
fn initial(wave: Wave, query: u32) -> Softmax {
    if !wave.is_first { return Softmax(load(wave.carried + 2u * query), load(wave.carried + 2u * query + 1u)); }
    if wave.sinks != NONE { return Softmax(load(wave.sinks + query % wave.heads), 1.0); }
    return Softmax(LOWEST, 0.0);
}

fn save(at: u32, softmax: Softmax) {
    store(at, softmax.peak);
    store(at + 1u, softmax.total);
}

fn partial_at(wave: Wave, query: u32, run: u32) -> u32 {
    return wave.partials + (query * wave.runs + run) * (2u + wave.value_width);
}

fn fold(own: Softmax, run: Softmax) -> Fold {
    let factor = flush(exponential(-abs(own.peak - run.peak)));
    let raised = run.peak > own.peak;
    let total = fused(select(run.total, own.total, raised), factor, select(own.total, run.total, raised));
    return Fold(Softmax(select(own.peak, run.peak, raised), total), factor, raised);
}

fn fold_sum(sum: f32, of_run: f32, factor: f32, raised: bool) -> f32 {
    return flush(fused(select(of_run, sum, raised), factor, select(sum, of_run, raised)));
}

fn finish(sum: f32, total: f32) -> f32 {
    return flush(sum * select(divide(1.0, total), 0.0, total == 0.0));
}
