// Matmul for many tokens with int8 activations. A workgroup takes 64 rows by 64 tokens, and unpacks a
// block at a time into workgroup memory. Each thread has a quad of rows by four tokens.

const WORDS = BLOCK / 4u;
const SPANS = BLOCK / SPAN;

var<workgroup> codes: array<vec4<u32>, 16u * WORDS>;
var<workgroup> scales: array<vec4<f32>, 32u * SPANS>;
var<workgroup> inputs: array<u32, 64u * WORDS>;
var<workgroup> input_scales: array<f32, 64>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if is_spare(workgroup_index(id)) { return; }
    let product = find_product(workgroup_index(id), 64u, 64u);
    let quad = thread % 16u;
    let row = product.first_row + 4u * quad;
    let panel = panel_of(product, min(row, product.rows - 1u));
    let token = thread / 16u * 4u;
    let tokens = product.tokens - product.first_token;
    // Four threads fetch each token's block.
    let input = input_row(product, product.first_token + min(thread / 4u, tokens - 1u));
    var sums = array<vec4<f32>, 4>();
    for (var block = 0u; block < ceil_div(product.cols, BLOCK); block++) {
        let part = thread / 16u;
        if part < BLOCK / 8u {
            let unit = unit_codes(panel, block * BLOCK / 8u + part, quad % 4u);
            codes[32u * part + quad] = unit.even;
            codes[32u * part + 16u + quad] = unit.odd;
        } else if part >= 16u - SPANS {
            let own = span_scales(panel, block * BLOCK + (15u - part) * SPAN, quad % 4u);
            scales[32u * (15u - part) + quad] = own.scale;
            scales[32u * (15u - part) + 16u + quad] = own.least;
        }
        if thread / 4u < tokens {
            let header = input + block * BLOCK_WORDS;
            for (var i = 0u; i < WORDS / 4u; i++) {
                let word = 4u * i + thread % 4u;
                inputs[64u * word + thread / 4u] = scratch[header + 2u + word];
            }
            if thread % 4u == 0u { input_scales[thread / 4u] = load(header); }
        }
        workgroupBarrier();
        if token < tokens {
            var terms = array<vec4<f32>, 4>();
            var own: Scales;
            for (var span = 0u; span < SPANS; span++) {
                var dots = array<Dots, 4>();
                var totals = Dots();
                for (var word = span * SPAN / 4u; word < (span + 1u) * SPAN / 4u; word++) {
                    let weights = codes[16u * word + quad];
                    let at = 64u * word + token;
                    let four = vec4(inputs[at], inputs[at + 1u], inputs[at + 2u], inputs[at + 3u]);
                    for (var t = 0u; t < 4u; t++) { dots[t] = add_dots(dots[t], weights, four[t]); }
                    if HAS_MIN { totals = add_dots(totals, four, ONES); }
                }
                own = Scales(scales[32u * span + quad], scales[32u * span + 16u + quad]);
                for (var t = 0u; t < 4u; t++) { terms[t] = add_span(terms[t], vec4<f32>(dots[t]), f32(totals[t]), own); }
            }
            for (var t = 0u; t < 4u; t++) { sums[t] = fused4(terms[t], block_factor(own, input_scales[token + t]), sums[t]); }
        }
        workgroupBarrier();
    }
    for (var i = 0u; i < 16u; i++) {
        write(product, product.first_token + token + i / 4u, row + i % 4u, sums[i / 4u][i % 4u]);
    }
}
