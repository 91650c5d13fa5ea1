// A piece of a GEMV with float activations is a run.

const PIECE = RUN;

fn piece(panel: u32, input: u32, cols: u32, run: u32, quad: u32) -> Piece {
    let end = min(cols, (run + 1u) * RUN);
    var sum = vec4(0.0);
    var col = run * RUN;
    // A loop of fixed length is unrolled, which puts its loads in flight together.
    for (; col + 8u <= end; col += 8u) {
        for (var i = 0u; i < 8u; i++) {
            sum = fused4(vec4(load(input + col + i)), column(panel, col + i, quad), sum);
        }
    }
    for (; col < end; col++) { sum = fused4(vec4(load(input + col)), column(panel, col, quad), sum); }
    return Piece(sum, run_scale(panel, run, quad));
}
