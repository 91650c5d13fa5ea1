// Panels of `Format::Planar`, in which GGUF's types lie. The host declares the fields of its layout.

const SCALES_TERMS = true;
const SPAN = min(SCALE_SPAN, BLOCK);

fn group_at(panel: u32, col: u32) -> u32 {
    return panel + col / GROUP * GROUP_WORDS;
}

// One unit's codes of `bits` bits, a nibble for each column.
fn plane(lines: u32, bits: u32, unit: u32, quad: u32) -> vec4<u32> {
    let word = line(lines + unit * bits / 4u * 16u, quad);
    return (word >> vec4(unit * bits % 4u)) & vec4(0x11111111u * ((1u << bits) - 1u));
}

// The point of the grid that one of a block's indices names, for each row.
fn point(group: u32, block: u32, index: u32, quad: u32) -> vec4<u32> {
    let byte = vec4(index % 4u * 8u);
    var at = (line(group + BLOCKS_AT + block * BLOCK_LINES * 16u + index / 4u * 16u, quad) >> byte) & vec4(255u);
    if HIGH_BITS > 0u {
        let bit = (block * INDEX_LINES + index / 4u) * HIGH_BITS;
        let high = line(group + HIGH_AT + bit / 8u * 16u, quad) >> (byte + bit % 8u);
        at |= (high & vec4((1u << HIGH_BITS) - 1u)) << vec4(8u);
    }
    return vec4(scratch[table + at.x], scratch[table + at.y], scratch[table + at.z], scratch[table + at.w]);
}

fn unit_codes(panel: u32, index: u32, quad: u32) -> Unit {
    let group = group_at(panel, 8u * index);
    let block = index % (GROUP / 8u) / 4u;
    let unit = index % 4u;
    let lines = group + BLOCKS_AT + block * BLOCK_LINES * 16u;
    var low: vec4<u32>;
    var high = vec4(0u);
    if INDEX_LINES == 0u {
        low = plane(lines, LOW_BITS, unit, quad);
        if HIGH_BITS > 0u { high = plane(lines + 16u * LOW_BITS, HIGH_BITS, unit, quad); }
    } else {
        low = point(group, block, INDEX_LINES * unit, quad);
        if INDEX_LINES == 2u { low |= point(group, block, 2u * unit + 1u, quad) << vec4(16u); }
        if BLOCK_LINES > INDEX_LINES { high = plane(lines + 16u * INDEX_LINES, 1u, unit, quad); }
    }
    let even = (low & NIBBLES) | ((high & NIBBLES) << vec4(LOW_BITS));
    let odd = ((low >> vec4(4u)) & NIBBLES) | (((high >> vec4(4u)) & NIBBLES) << vec4(LOW_BITS));
    return Unit(values_of(even), values_of(odd));
}

// One of the small integers by which a group's scale and minimum are multiplied.
fn field(group: u32, index: u32, quad: u32) -> vec4<f32> {
    if FIELD_BITS == 0u { return vec4(1.0); }
    let word = bytes_at(group + FIELDS_AT + index * FIELD_BITS / 8u * 4u, quad);
    if FIELD_BITS == 8u { return vec4<f32>(signed_bytes(word)); }
    let nibbles = signed_bytes((word >> (index % 2u * 4u)) & NIBBLES.x);
    return vec4<f32>(select(nibbles, 2 * nibbles + 1, INDEX_LINES > 0u));
}

fn span_scales(panel: u32, col: u32, quad: u32) -> Scales {
    let group = group_at(panel, col);
    let first = col % GROUP / SCALE_SPAN * select(1u, 2u, HAS_MIN);
    let scale = halves_at(group, quad) * FACTOR * field(group, first, quad);
    if !HAS_MIN { return Scales(scale, vec4(0.0)); }
    return Scales(scale, halves_at(group + 8u, quad) * field(group, first + 1u, quad));
}
