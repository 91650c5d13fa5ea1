// A piece of a GEMV with int8 activations is a block.

const PIECE = BLOCK;

fn piece(panel: u32, input: u32, cols: u32, block: u32, quad: u32) -> Piece {
    let header = input + block * BLOCK_WORDS;
    var term = vec4(0.0);
    var scales: Scales;
    for (var span = 0u; span < BLOCK / SPAN; span++) {
        var dots = Dots();
        var total = Dots();
        for (var i = 0u; i < SPAN / 8u; i++) {
            let unit = span * SPAN / 8u + i;
            let codes = unit_codes(panel, block * BLOCK / 8u + unit, quad);
            let even = scratch[header + 2u + 2u * unit];
            let odd = scratch[header + 3u + 2u * unit];
            dots = add_dots(add_dots(dots, codes.even, even), codes.odd, odd);
            if HAS_MIN { total = add_dots(add_dots(total, vec4(ONES), even), vec4(ONES), odd); }
        }
        scales = span_scales(panel, block * BLOCK + span * SPAN, quad);
        term = add_span(term, vec4<f32>(dots), f32(total.x), scales);
    }
    return Piece(term, block_factor(scales, load(header)));
}
