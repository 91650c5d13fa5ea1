// The dot products of four rows' int8 codes with four activations, by the card's own instruction.

alias Dots = vec4<i32>;

fn add_dots(sums: Dots, codes: vec4<u32>, input: u32) -> Dots {
    return sums + vec4(
        dot4I8Packed(codes.x, input), dot4I8Packed(codes.y, input),
        dot4I8Packed(codes.z, input), dot4I8Packed(codes.w, input),
    );
}
