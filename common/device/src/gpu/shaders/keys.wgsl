// Reading a KV cache of the type ELEMENT, and the dot products of eight queries with 128 keys.

@group(0) @binding(2) var<storage, read> bank: array<vec4<u32>>;

// Where each of the workgroup's queries starts, or NONE.
var<workgroup> query_at: array<u32, 8>;
// Up to 128 dimensions of the queries, eight to a dimension.
var<workgroup> staged: array<vec4<f32>, 256>;

// A number for each query.
struct Eight {
    low: vec4<f32>,
    high: vec4<f32>,
}

fn word_at(at: u32) -> u32 {
    return bank[at / 4u][at % 4u];
}

fn entry_address(table: u32, entry: u32, head: u32, entry_words: u32) -> u32 {
    return word_at(table + entry / 64u) + (head * 64u + entry % 64u) * entry_words;
}

fn widen(pair: u32) -> vec2<f32> {
    if ELEMENT == F16 { return unpack2x16float(pair); }
    return widen_bf16(pair);
}

fn value_at(entry: u32, col: u32) -> f32 {
    if ELEMENT == F32 { return bitcast<f32>(word_at(entry + col)); }
    let pair = widen(word_at(entry + col / 2u));
    return select(pair.x, pair.y, col % 2u == 1u);
}

fn eight_at(entry: u32, col: u32) -> Eight {
    if ELEMENT == F32 {
        return Eight(bitcast<vec4<f32>>(bank[(entry + col) / 4u]), bitcast<vec4<f32>>(bank[(entry + col) / 4u + 1u]));
    }
    let pairs = bank[entry / 4u + col / 8u];
    return Eight(vec4(widen(pairs.x), widen(pairs.y)), vec4(widen(pairs.z), widen(pairs.w)));
}

fn pick(all: Eight, i: u32) -> f32 {
    return select(all.low, all.high, i >= 4u)[i % 4u];
}

fn query_value(query: u32, dim: u32, width: u32, scale: f32) -> f32 {
    if query_at[query] == NONE || dim >= width { return 0.0; }
    return flush(load(query_at[query] + dim) * scale);
}

// Every thread must call this, with its own key or with NONE.
fn key_dots(thread: u32, key: u32, width: u32, scale: f32) -> Eight {
    var dots = Eight();
    for (var first = 0u; first < width; first += 128u) {
        workgroupBarrier();
        for (var side = 0u; side < 2u; side++) {
            var four: vec4<f32>;
            for (var i = 0u; i < 4u; i++) { four[i] = query_value(4u * side + i, first + thread, width, scale); }
            staged[2u * thread + side] = four;
        }
        workgroupBarrier();
        if key != NONE {
            for (var dim = 0u; dim < min(128u, width - first); dim += 8u) {
                let values = eight_at(key, first + dim);
                for (var i = 0u; i < 8u; i++) {
                    let value = vec4(pick(values, i));
                    dots.low = fused4(staged[2u * (dim + i)], value, dots.low);
                    dots.high = fused4(staged[2u * (dim + i) + 1u], value, dots.high);
                }
            }
        }
    }
    return dots;
}
