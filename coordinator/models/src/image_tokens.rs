//! The ids that stand for an image's rows in a sequence.
//!
//! They lie above every vocabulary, and spell the image's hash and shape. Whatever compares or
//! stores tokens therefore tells images apart, and M-RoPE's positions follow from the tokens alone.

use coli_device::ops::Sections;
use coli_device::{Device, Tensor};
use coli_kernels::Rows;

const IS_IMAGE: u32 = 1 << 31;
const STARTS_IMAGE: u32 = 1 << 30;
const STARTS_ROW: u32 = 1 << 29;
/// Each id has the next so many bits of the hash, so the first five have all of it.
const HASH_BITS: usize = 29;

pub fn is_image(token: u32) -> bool {
    token & IS_IMAGE != 0
}

pub fn starts_image(token: u32) -> bool {
    is_image(token) && token & STARTS_IMAGE != 0
}

/// The ids of an image that has `columns` tokens in each row, without end.
pub fn spell(hash: u128, columns: usize) -> impl Iterator<Item = u32> {
    (0..).map(move |index: usize| {
        let bits = hash.rotate_right((index * HASH_BITS % 128) as u32) as u32 % (1 << HASH_BITS);
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let starts =
            flag(STARTS_IMAGE, index == 0) | flag(STARTS_ROW, index.is_multiple_of(columns));
        IS_IMAGE | starts | bits
    })
}

/// The length of `tokens` without an image at their end whose hash they spell only in part. Another
/// image could be made to start with the same ids.
pub fn unambiguous_len(tokens: &[u32]) -> usize {
    let last = tokens.iter().rev().take(128 / HASH_BITS).copied();
    let start = last.take_while(|&token| is_image(token)).position(starts_image);
    tokens.len() - start.map_or(0, |back| back + 1)
}

/// Each token's time, row and column under M-RoPE. An image's tokens share a time, and the text after
/// it goes on from its longer side.
pub(crate) fn positions(tokens: &[u32]) -> impl Iterator<Item = [usize; 3]> {
    let (mut next, mut place) = (0, [0; 3]);
    tokens.iter().map(move |&token| {
        let [time, row, column] = place;
        place = match token {
            _ if !is_image(token) || starts_image(token) => [next; 3],
            _ if token & STARTS_ROW != 0 => [time, row + 1, time],
            _ => [time, row, column + 1],
        };
        next = next.max(1 + place[1].max(place[2]));
        place
    })
}

/// What a language model does with an image's tokens, beside embedding them as its rows.
#[derive(Clone, Copy, Debug)]
pub struct ImageTokens {
    /// The id of the vocabulary that layers see in their place.
    pub placeholder: u32,
    /// This is absent where tokens have no positions.
    pub(crate) sections: Option<Sections>,
}

impl ImageTokens {
    pub fn in_vocabulary(self, token: u32) -> u32 {
        if is_image(token) { self.placeholder } else { token }
    }
}

/// The images of a batch in which some sequence has one, however long ago.
pub struct BatchImages<'a> {
    pub tokens: ImageTokens,
    /// For each of the batch's rows, what replaces its embedding.
    pub rows: Vec<Option<&'a [f32]>>,
}

impl BatchImages<'_> {
    pub(crate) fn replace_embeddings(&self, device: &dyn Device, embeddings: &mut Tensor) {
        if self.rows.iter().all(Option::is_none) {
            return;
        }
        // Multiplying by one and adding zero change no bit of a text's rows.
        let keeps = self.rows.iter().map(|row| f32::from(row.is_none())).collect();
        device.scale_rows(embeddings, &device.write(Rows::from_values(1, keeps)), 0);
        let mut own = Rows::zeros(self.rows.len(), embeddings.width());
        for (out, row) in own.iter_mut().zip(&self.rows) {
            row.iter().for_each(|row| out.copy_from_slice(row));
        }
        device.add(embeddings, &device.write(own));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_goes_on_from_the_longer_side_of_an_image() {
        let [wide, tall] = [(3, 6), (1, 2)].map(|(columns, len)| spell(7, columns).take(len));
        let tokens: Vec<u32> = [5].into_iter().chain(wide).chain(tall).chain([6]).collect();
        let of_wide = [[1, 1, 1], [1, 1, 2], [1, 1, 3], [1, 2, 1], [1, 2, 2], [1, 2, 3]];
        let expected = [&[[0; 3]][..], &of_wide, &[[4, 4, 4], [4, 5, 4], [6; 3]]].concat();
        assert_eq!(Vec::from_iter(positions(&tokens)), expected);
    }

    #[test]
    fn every_bit_of_the_hash_shows_in_five_tokens() {
        let start = |hash| Vec::from_iter(spell(hash, 4).take(5));
        assert!((0..128).all(|bit| start(1 << bit) != start(0)));
    }
}
