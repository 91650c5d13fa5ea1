//! Antialiased bicubic resizing, with the very bytes that Pillow gives.
//!
//! One grey level in a few pixels can change which experts a token takes, so the weights are
//! rounded as Pillow rounds them, and so is the image between the two passes.

use crate::size::Size;

/// The bits of a weight's fraction, which leave an `i32` room for a sum of bytes that overshoots.
const PRECISION: u32 = 22;
const HALF: i32 = 1 << (PRECISION - 1);

/// The inputs of one output along an axis.
struct Window {
    first: usize,
    weights: Vec<i32>,
}

/// The most memory that [`resize`] takes.
pub(crate) fn resizing_bytes(from: Size, to: Size) -> usize {
    let sides = from.width + from.height + to.width + to.height;
    3 * to.width * (from.height + to.height) + 96 * sides
}

/// Resizes the image whose rows `read_row` writes: its width first, and then its height.
pub(crate) fn resize(
    from: Size,
    to: Size,
    read_row: impl Fn(usize, &mut [[u8; 3]]),
) -> Vec<[u8; 3]> {
    let mut narrow = vec![[0; 3]; to.width * from.height];
    let (across, mut row) = (windows(from.width, to.width), vec![[0; 3]; from.width]);
    for (y, out) in narrow.chunks_exact_mut(to.width).enumerate() {
        read_row(y, &mut row);
        for (out, Window { first, weights }) in out.iter_mut().zip(&across) {
            let mut sums = [HALF; 3];
            for (pixel, weight) in row[*first..].iter().zip(weights) {
                sums = [0, 1, 2].map(|i| sums[i] + i32::from(pixel[i]) * weight);
            }
            *out = sums.map(to_byte);
        }
    }

    let mut resized = vec![[0; 3]; to.width * to.height];
    let (down, mut sums) = (windows(from.height, to.height), vec![0; 3 * to.width]);
    for (out, Window { first, weights }) in resized.chunks_exact_mut(to.width).zip(&down) {
        sums.fill(HALF);
        for (row, weight) in narrow[first * to.width..].chunks_exact(to.width).zip(weights) {
            for (sum, &value) in sums.iter_mut().zip(row.as_flattened()) {
                *sum += i32::from(value) * weight;
            }
        }
        out.as_flattened_mut().iter_mut().zip(&sums).for_each(|(out, &sum)| *out = to_byte(sum));
    }
    resized
}

fn to_byte(sum: i32) -> u8 {
    (sum >> PRECISION).clamp(0, 255) as u8
}

fn windows(inputs: usize, outputs: usize) -> Vec<Window> {
    let scale = inputs as f64 / outputs as f64;
    let (reach, shrink) = (2.0 * scale.max(1.0), 1.0 / scale.max(1.0));
    let window = |output: usize| {
        let centre = (output as f64 + 0.5) * scale;
        let first = (centre - reach + 0.5) as usize;
        let end = ((centre + reach + 0.5) as usize).min(inputs);
        let weights = (first..end).map(|input| cubic((input as f64 - centre + 0.5) * shrink));
        // Edges are not replicated: the weights that fall inside the image add up to one.
        let sum: f64 = weights.clone().sum();
        let fixed = |weight: f64| (weight / sum * f64::from(1 << PRECISION)).round() as i32;
        Window { first, weights: weights.map(fixed).collect() }
    };
    (0..outputs).map(window).collect()
}

/// The Catmull-Rom kernel.
fn cubic(distance: f64) -> f64 {
    match distance.abs() {
        t if t < 1.0 => (1.5 * t - 2.5) * t * t + 1.0,
        t if t < 2.0 => (((t - 5.0) * t + 8.0) * t - 4.0) * -0.5,
        _ => 0.0,
    }
}
