//! The rotation that activations need before they meet weights that were stored rotated.

/// Yields a bit for each column of a segment, which says whether to negate it before the transform.
fn sign_bytes(len: usize) -> impl Iterator<Item = u8> {
    let mut state = 417 + len as u64;
    std::iter::repeat_with(move || {
        state ^= state >> 12;
        state ^= state << 25;
        state ^= state >> 27;
        (state.wrapping_mul(2_685_821_657_736_338_717) >> 56) as u8
    })
}

/// The segments of a row, whose lengths are the set bits of its width, lowest first. Each is given
/// as the factors by which its values are multiplied before the transform.
pub fn rotation_segments(mut width: usize) -> impl Iterator<Item = Vec<f32>> {
    std::iter::from_fn(move || {
        let len = (1 << width.trailing_zeros().min(15)) * usize::from(width > 0);
        width -= len;
        let norm = 1.0 / (len as f32).sqrt();
        let eight =
            |signs: u8| (0..8).map(move |bit| if signs >> bit & 1 == 1 { -norm } else { norm });
        (len > 0).then(|| sign_bytes(len).flat_map(eight).take(len).collect())
    })
}

/// Applies colibri's rotation: a signed Hadamard transform on each segment.
pub(crate) fn rotate(mut values: &mut [f32]) {
    for factors in rotation_segments(values.len()) {
        let len = factors.len();
        let (segment, rest) = values.split_at_mut(len);
        crate::vector::multiply(segment, &factors);
        for half in (0..len.ilog2()).map(|level| 1 << level) {
            for pair in segment.chunks_exact_mut(2 * half) {
                let (low, high) = pair.split_at_mut(half);
                for (low, high) in low.iter_mut().zip(high) {
                    (*low, *high) = (*low + *high, *low - *high);
                }
            }
        }
        values = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signs_start_as_documented() {
        assert_eq!(sign_bytes(2048).take(4).collect::<Vec<_>>(), [0xa0, 0x38, 0xf9, 0x27]);
        assert_eq!(sign_bytes(4096).take(4).collect::<Vec<_>>(), [0x0b, 0x17, 0x8f, 0xd2]);
    }

    #[test]
    fn rotation_is_the_signed_hadamard_matrix_on_each_segment() {
        let input: Vec<f32> = (0..768).map(|i| (i * 37 % 101) as f32 - 50.0).collect();
        let mut rotated = input.clone();
        rotate(&mut rotated);
        for (start, len) in [(0, 256), (256, 512)] {
            let signs: Vec<u8> = sign_bytes(len).take(len / 8).collect();
            for a in 0..len {
                let term = |b: usize| {
                    let flips = (a & b).count_ones() + u32::from(signs[b / 8] >> (b % 8) & 1);
                    f64::from(input[start + b]) * (-1.0_f64).powi(flips as i32)
                };
                let expected = (0..len).map(term).sum::<f64>() / (len as f64).sqrt();
                assert!((f64::from(rotated[start + a]) - expected).abs() < 1e-3);
            }
        }
    }
}
