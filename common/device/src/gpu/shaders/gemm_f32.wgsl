// Matmul for many tokens with float activations. A workgroup takes 64 rows by 64 tokens, sixteen
// columns at a time. Each thread has a quad of rows by four tokens.

var<workgroup> columns: array<vec4<f32>, 256>;
var<workgroup> inputs: array<f32, 1024>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if is_spare(workgroup_index(id)) { return; }
    let product = find_product(workgroup_index(id), 64u, 64u);
    let quad = thread % 16u;
    let row = product.first_row + 4u * quad;
    let panel = panel_of(product, min(row, product.rows - 1u));
    let token = thread / 16u * 4u;
    let tokens = product.tokens - product.first_token;
    // Four threads fetch each token's columns.
    let input = input_row(product, product.first_token + min(thread / 4u, tokens - 1u));
    var sums = array<vec4<f32>, 4>();
    var of_run = array<vec4<f32>, 4>();
    for (var first = 0u; first < product.cols; first += 16u) {
        // Past the last column, zeros leave the sums as they are.
        var weights = vec4(0.0);
        if first + thread / 16u < product.cols { weights = column(panel, first + thread / 16u, quad % 4u); }
        columns[thread] = weights;
        for (var i = 0u; i < 4u; i++) {
            let col = 4u * i + thread % 4u;
            var value = 0.0;
            if first + col < product.cols { value = load(input + first + col); }
            inputs[64u * col + thread / 4u] = value;
        }
        workgroupBarrier();
        if token < tokens {
            for (var col = 0u; col < 16u; col++) {
                let own = columns[16u * col + quad];
                for (var t = 0u; t < 4u; t++) { of_run[t] = fused4(vec4(inputs[64u * col + token + t]), own, of_run[t]); }
            }
            if (first + 16u) % RUN == 0u || first + 16u >= product.cols {
                let scale = run_scale(panel, first / RUN, quad % 4u);
                for (var t = 0u; t < 4u; t++) {
                    sums[t] = fused4(of_run[t], scale, sums[t]);
                    of_run[t] = vec4(0.0);
                }
            }
        }
        workgroupBarrier();
    }
    for (var i = 0u; i < 16u; i++) {
        write(product, product.first_token + token + i / 4u, row + i % 4u, sums[i / 4u][i % 4u]);
    }
}
