//! Sets of small integers, in the form they have on the wire.

use anyhow::{Result, ensure};
use bytes::Bytes;

/// A subset of `0..len`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bitmap {
    bytes: Vec<u8>,
    len: usize,
}

impl Bitmap {
    pub fn empty(len: usize) -> Self {
        Self { bytes: vec![0; len.div_ceil(8)], len }
    }

    pub fn from_fn(len: usize, mut contains: impl FnMut(usize) -> bool) -> Self {
        let mut set = Self::empty(len);
        (0..len).for_each(|index| set.set(index, contains(index)));
        set
    }

    pub fn from_wire(bytes: &[u8], len: usize) -> Result<Self> {
        ensure!(bytes.len() == len.div_ceil(8), "a set of {len} came as {} bytes", bytes.len());
        Ok(Self { bytes: bytes.to_vec(), len })
    }

    pub fn to_wire(&self) -> Bytes {
        Bytes::copy_from_slice(&self.bytes)
    }

    pub fn contains(&self, index: usize) -> bool {
        index < self.len && self.bytes[index / 8] >> (index % 8) & 1 == 1
    }

    pub fn set(&mut self, index: usize, present: bool) {
        let byte = &mut self.bytes[index / 8];
        *byte = *byte & !(1 << (index % 8)) | u8::from(present) << (index % 8);
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.len).filter(|&index| self.contains(index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_significant_bit_comes_first() {
        let mut set = Bitmap::from_fn(10, |index| index % 3 == 0);
        set.set(3, false);
        assert_eq!(&set.to_wire()[..], [0b0100_0001, 0b10]);
    }

    #[test]
    fn wire_bytes_cannot_name_members_out_of_range() {
        assert!(Bitmap::from_wire(&[0; 3], 10).is_err());
        let set = Bitmap::from_wire(&[0, 0xff], 10).unwrap();
        assert_eq!(set.iter().collect::<Vec<_>>(), [8, 9]);
        assert!(!set.contains(10) && !set.contains(1000));
    }
}
