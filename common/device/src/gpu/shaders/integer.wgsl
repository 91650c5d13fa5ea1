// Panels of `Format::Integer`: a header, and then for each group sixteen scales and its units.

const SCALES_TERMS = false;
const HAS_MIN = false;
const SPAN = BLOCK;
const UNIT_WORDS = 16u * CODE_BITS / 4u;

fn group_at(panel: u32, col: u32) -> u32 {
    return panel + HEADER_WORDS + col / GROUP * (SCALE_WORDS + GROUP / 8u * UNIT_WORDS);
}

fn unit_codes(panel: u32, unit: u32, quad: u32) -> Unit {
    let at = group_at(panel, 8u * unit) + SCALE_WORDS + unit % (GROUP / 8u) * UNIT_WORDS;
    let first = line(at, quad);
    if CODE_BITS == 8u { return Unit(first, line(at + 16u, quad)); }
    return Unit(values_of(first & NIBBLES), values_of((first >> vec4(4u)) & NIBBLES));
}

// The kind of scale follows from its size, and from the header that only E4M3 has.
fn span_scales(panel: u32, col: u32, quad: u32) -> Scales {
    let at = group_at(panel, col);
    var scale: vec4<f32>;
    if SCALE_WORDS == 16u {
        scale = bitcast<vec4<f32>>(line(at, quad));
    } else if SCALE_WORDS == 8u {
        scale = halves_at(at, quad);
    } else if HEADER_WORDS == 0u {
        let powers = (vec4(bytes_at(at, quad)) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
        scale = bitcast<vec4<f32>>(powers << vec4(23u)) * 0.5;
    } else {
        scale = widen_fp8(bytes_at(at, quad)) * bitcast<vec4<f32>>(line(panel, quad));
    }
    return Scales(scale, vec4(0.0));
}
