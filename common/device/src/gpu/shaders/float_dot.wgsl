// The dot products of four rows' int8 codes with four activations, for a card that has no
// instruction for it. A block's sum is below 2^24, so f32 is exact, fused or not.

alias Dots = vec4<f32>;

fn add_dots(sums: Dots, codes: vec4<u32>, input: u32) -> Dots {
    let x = vec4<f32>(signed_bytes(input));
    let words = bitcast<vec4<i32>>(codes);
    var total = fma(vec4<f32>((words << vec4(24u)) >> vec4(24u)), x.xxxx, sums);
    total = fma(vec4<f32>((words << vec4(16u)) >> vec4(24u)), x.yyyy, total);
    total = fma(vec4<f32>((words << vec4(8u)) >> vec4(24u)), x.zzzz, total);
    return fma(vec4<f32>(words >> vec4(24u)), x.wwww, total);
}
