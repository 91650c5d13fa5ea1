//! A decoded image, read as upright rows of 8-bit RGB.
//!
//! Rows are turned and converted as they are asked for, so a photo is in memory only once.

use anyhow::Result;
use image::ColorType;
use image::metadata::Orientation::*;

use crate::file::{Image, swaps_sides};

pub(crate) struct Decoded {
    samples: Vec<u8>,
    color: ColorType,
    /// Where the top left pixel is stored, and the steps to the right and down, all in pixels.
    origin: usize,
    right: isize,
    down: isize,
}

impl Decoded {
    pub fn new(image: &Image) -> Result<Self> {
        let (samples, color) = image.decode()?;
        let (width, height) = (image.width() as isize, image.height() as isize);
        let (right, down) = if swaps_sides(image.orientation) { (height, 1) } else { (1, width) };
        let (right, down) = match image.orientation {
            NoTransforms | Rotate90FlipH => (right, down),
            FlipHorizontal | Rotate90 => (-right, down),
            FlipVertical | Rotate270 => (right, -down),
            Rotate180 | Rotate270FlipH => (-right, -down),
        };
        let origin = ((1 - width) * right.min(0) + (1 - height) * down.min(0)) as usize;
        Ok(Self { samples, color, origin, right, down })
    }

    /// Writes row `y`, with whatever is transparent laid over white.
    pub fn row(&self, y: usize, row: &mut [[u8; 3]]) {
        let first = self.origin.wrapping_add_signed(y as isize * self.down);
        let pixel_bytes = usize::from(self.color.bytes_per_pixel());
        let channels = usize::from(self.color.channel_count());
        let is_wide = pixel_bytes > channels;
        for (x, out) in row.iter_mut().enumerate() {
            let at = first.wrapping_add_signed(x as isize * self.right) * pixel_bytes;
            let pixel = &self.samples[at..at + pixel_bytes];
            let sample = |i: usize| match is_wide {
                true => (u16::from_ne_bytes([pixel[2 * i], pixel[2 * i + 1]]) >> 8) as u8,
                false => pixel[i],
            };
            *out = match channels {
                1 => [sample(0); 3],
                2 => [over_white(sample(0), sample(1)); 3],
                3 => [sample(0), sample(1), sample(2)],
                _ => [0, 1, 2].map(|i| over_white(sample(i), sample(3))),
            };
        }
    }
}

fn over_white(value: u8, alpha: u8) -> u8 {
    255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8
}
