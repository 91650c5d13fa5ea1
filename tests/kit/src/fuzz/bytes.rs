//! Edits that know nothing of the format.

use rand::Rng;

/// Where sizes and counts tend to go wrong.
pub const EDGES: [u64; 12] =
    [0, 1, 2, 0x7f, 0xff, 0xffff, 1 << 16, 1 << 31, 0xffff_ffff, 1 << 32, 1 << 63, u64::MAX];

pub fn edit(input: &mut Vec<u8>, random: &mut impl Rng) {
    let (at, other) = (place(input, random), place(input, random));
    let end = input.len().min(at + (1 << random.random_range(0..6)));
    let edge = EDGES[random.random_range(0..EDGES.len())].to_le_bytes();
    match random.random_range(0..8) {
        0 => input.truncate(at),
        1 => drop(input.drain(at..end)),
        2 => input.insert(at, random.random()),
        3 => {
            let run = input[at..end].to_vec();
            input.splice(other..other, run);
        }
        4 => input[at..end].iter_mut().zip(edge).for_each(|(byte, new)| *byte = new),
        _ if at == end => input.extend(edge),
        5 => input[at] ^= 1 << random.random_range(0..8),
        6 => input[at] = input[at].wrapping_add_signed(random.random_range(-2..=2)),
        _ => input[at] = random.random(),
    }
}

/// Often near an end, since a large input has its structure there.
fn place(input: &[u8], random: &mut impl Rng) -> usize {
    let near = random.random_range(0..=input.len().min(96));
    match random.random_range(0..4) {
        0 => near,
        1 => input.len() - near,
        _ => random.random_range(0..=input.len()),
    }
}
