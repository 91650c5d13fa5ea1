//! What the JPEG decoder does not tell: how much memory it needs, and whether a file is whole.

const START_OF_SCAN: u8 = 0xda;
const PROGRESSIVE_FRAME: u8 = 0xc2;
const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];

pub(crate) struct Scans {
    /// The decoder fills the rest of a file that was cut with grey, and reports no error.
    pub is_whole: bool,
    /// What it keeps for each pixel until the last scan, if there are several.
    pub bytes_per_pixel: usize,
}

/// Follows the segments up to the first scan, which passes over a thumbnail's markers.
pub(crate) fn scans(mut rest: &[u8]) -> Option<Scans> {
    let (mut progressive, mut components) = (false, &[][..]);
    loop {
        let is_marker = |pair: &[u8]| pair[0] == 0xff && !matches!(pair[1], 0 | 0xd8 | 0xff);
        let at = rest.windows(2).position(is_marker)?;
        let (&[_, marker, high, low], after) = rest[at..].split_first_chunk()?;
        let length = usize::from(u16::from_be_bytes([high, low])).checked_sub(2)?;
        let segment;
        (segment, rest) = after.split_at_checked(length)?;
        match marker {
            0xc0..=PROGRESSIVE_FRAME => {
                (progressive, components) = (marker == PROGRESSIVE_FRAME, segment.get(6..)?);
            }
            START_OF_SCAN => {
                let several = progressive || usize::from(*segment.first()?) < components.len() / 3;
                return Some(Scans {
                    is_whole: rest.windows(2).rev().any(|pair| pair == END_OF_IMAGE),
                    bytes_per_pixel: if several { coefficient_bytes(components) } else { 0 },
                });
            }
            _ => {}
        }
    }
}

/// A coefficient has two bytes, and a subsampled component has fewer than one for each pixel.
fn coefficient_bytes(components: &[u8]) -> usize {
    let blocks = components.chunks_exact(3).map(|one| usize::from((one[1] >> 4) * (one[1] & 15)));
    (2 * blocks.clone().sum::<usize>()).div_ceil(blocks.max().unwrap_or(1).max(1))
}
