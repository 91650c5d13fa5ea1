//! Cutting a resized image into a tower's input.

use crate::settings::{FRAMES, Settings};
use crate::size::{Layout, MERGE};

/// The normalised patches, block by block, and within a block row by row. A patch's values are
/// ordered by channel, frame, y and x.
pub(crate) fn cut(pixels: &[[u8; 3]], layout: Layout, settings: &Settings) -> Vec<f32> {
    let (Layout { content, canvas }, side) = (layout, settings.patch_side);
    // The reference scales the mean and the deviation, not the value, and the last bit shows it.
    let tables: [[f32; 256]; 3] = std::array::from_fn(|channel| {
        let (mean, deviation) =
            (settings.mean[channel] * 255.0, settings.deviation[channel] * 255.0);
        std::array::from_fn(|value| (value as f32 - mean) / deviation)
    });
    let pixel = |y: usize, x: usize| match y < content.height && x < content.width {
        true => pixels[y * content.width + x],
        false => [0; 3],
    };
    let mut values = Vec::with_capacity(3 * FRAMES * canvas.area());
    let block = MERGE * side;
    for (block_y, block_x) in corners(canvas.height, canvas.width, block) {
        for (top, left) in corners(block, block, side).map(|(y, x)| (block_y + y, block_x + x)) {
            for (channel, table) in tables.iter().enumerate() {
                let (frame, places) = (values.len(), corners(side, side, 1));
                values
                    .extend(places.map(|(y, x)| table[pixel(top + y, left + x)[channel] as usize]));
                (1..FRAMES).for_each(|_| values.extend_from_within(frame..frame + side * side));
            }
        }
    }
    values
}

/// The top left corners of the squares that tile a rectangle, row by row.
fn corners(height: usize, width: usize, side: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..height).step_by(side).flat_map(move |y| (0..width).step_by(side).map(move |x| (y, x)))
}
