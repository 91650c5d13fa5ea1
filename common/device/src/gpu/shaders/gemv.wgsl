// Matmul for a few tokens. A workgroup takes one panel and one token. Its threads each compute a quad
// of one piece, a block or a run, and sixteen of them then fold the pieces in column order.

struct Piece {
    term: vec4<f32>,
    factor: vec4<f32>,
}

var<workgroup> terms: array<vec4<f32>, 128>;
var<workgroup> factors: array<vec4<f32>, 128>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if is_spare(workgroup_index(id)) { return; }
    let product = find_product(workgroup_index(id), 16u, 1u);
    let panel = panel_of(product, product.first_row);
    let input = input_row(product, product.first_token);
    let pieces = ceil_div(product.cols, PIECE);
    var sum = 0.0;
    for (var first = 0u; first < pieces; first += 32u) {
        if first + thread / 4u < pieces {
            let own = piece(panel, input, product.cols, first + thread / 4u, thread % 4u);
            terms[thread] = own.term;
            factors[thread] = own.factor;
        }
        workgroupBarrier();
        if thread < 16u {
            for (var i = thread / 4u; i < 4u * min(32u, pieces - first); i += 4u) {
                sum = fused(terms[i][thread % 4u], factors[i][thread % 4u], sum);
            }
        }
        workgroupBarrier();
    }
    if thread < 16u { write(product, product.first_token, product.first_row + thread, sum); }
}
