// What the matmul kernels share. A thread works on a quad, which is four of a panel's sixteen rows.
//
// A float format supplies `column` and `run_scale`. A quantised one supplies `unit_codes` and
// `span_scales`, from which `quantised.wgsl` makes those two as well.

// Where a format's lookup table lies in the scratch buffer.
var<private> table: u32;

struct Product {
    weights: u32,
    panel_words: u32,
    rows: u32,
    cols: u32,
    input: u32,
    input_stride: u32,
    tokens: u32,
    out: u32,
    out_stride: u32,
    flushes: bool,
    // The input's row for each token is listed here, unless they are consecutive.
    list: u32,
    // This workgroup's tile.
    first_row: u32,
    first_token: u32,
}

// A job repeats one shape at fixed distances, as for heads. Tokens vary fastest, so that workgroups
// with the same weights run together.
fn find_product(index: u32, tile_rows: u32, tile_tokens: u32) -> Product {
    let job = find_job(index);
    let at = job.args;
    let token_tiles = ceil_div(args[at + 6u], tile_tokens);
    let tiles = token_tiles * ceil_div(args[at + 2u], tile_rows);
    let repeat = job.group / tiles;
    table = args[at + 12u] >> 2u;
    return Product(
        args[at] + repeat * args[at + 9u], args[at + 1u], args[at + 2u], args[at + 3u],
        args[at + 4u] + repeat * args[at + 10u], args[at + 5u], args[at + 6u],
        args[at + 7u] + repeat * args[at + 11u], args[at + 8u],
        (args[at + 12u] & 1u) != 0u, select(NONE, at + 13u, (args[at + 12u] & 2u) != 0u),
        job.group % tiles / token_tiles * tile_rows, job.group % token_tiles * tile_tokens,
    );
}

fn input_row(product: Product, token: u32) -> u32 {
    if product.list == NONE { return product.input + token * product.input_stride; }
    return product.input + args[product.list + token] * product.input_stride;
}

fn panel_of(product: Product, row: u32) -> u32 {
    return product.weights + row / 16u * product.panel_words;
}

fn write(product: Product, token: u32, row: u32, sum: f32) {
    if token < product.tokens && row < product.rows {
        store(product.out + token * product.out_stride + row, select(sum, flush(sum), product.flushes));
    }
}
