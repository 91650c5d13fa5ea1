//! Sets on the wire: one bit for each possible member, least significant first.

use anyhow::{Result, ensure};
use bytes::Bytes;
use fixedbitset::FixedBitSet;

pub fn encode(set: &FixedBitSet) -> Bytes {
    set.as_slice()
        .iter()
        .flat_map(|block| block.to_le_bytes())
        .take(set.len().div_ceil(8))
        .collect()
}

/// A subset of `0..len`, whatever the spare bits of the last byte say.
pub fn decode(bytes: &[u8], len: usize) -> Result<FixedBitSet> {
    ensure!(bytes.len() == len.div_ceil(8), "a set of {len} came as {} bytes", bytes.len());
    let mut set = FixedBitSet::with_capacity(len);
    set.extend((0..len).filter(|bit| bytes[bit / 8] >> (bit % 8) & 1 == 1));
    Ok(set)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_significant_bit_comes_first() {
        let set = FixedBitSet::from_iter([0, 6, 9, 70]);
        assert_eq!(encode(&set)[..], [0b0100_0001, 0b10, 0, 0, 0, 0, 0, 0, 0b0100_0000]);
        assert_eq!(decode(&encode(&set), 71).unwrap(), set);
    }

    #[test]
    fn wire_bytes_cannot_name_members_out_of_range() {
        assert!(decode(&[0; 3], 10).is_err());
        assert!(decode(&[0, 0xff], 10).unwrap().ones().eq([8, 9]));
    }
}
