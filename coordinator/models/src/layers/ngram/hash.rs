//! The way from the latest tokens to a row for each head. Each head has a prime number of rows.

pub(super) fn primes_from(least: usize) -> impl Iterator<Item = usize> {
    (least.max(2)..).filter(|number| (2..=number.isqrt()).all(|by| !number.is_multiple_of(by)))
}

pub(super) struct Hash<'a> {
    /// There is one for each token of the longest n-gram, the latest first.
    pub multipliers: &'a [i64],
    /// There is one for each head; the heads of bigrams come first.
    pub moduli: &'a [i64],
    pub offsets: &'a [i64],
}

impl Hash<'_> {
    /// Each head's row, or -1 where the numbers are damaged. `padding` follows the oldest token.
    pub fn rows(&self, latest_first: impl Iterator<Item = i64>, padding: i64) -> Vec<i64> {
        let padded = latest_first.chain(std::iter::repeat(padding));
        let hashes = padded.zip(self.multipliers).scan(0, |hash, (token, &multiplier)| {
            *hash ^= token.wrapping_mul(multiplier);
            Some(*hash)
        });
        let heads_per_length = self.moduli.len() / (self.multipliers.len() - 1);
        let of_heads = hashes.skip(1).flat_map(|hash| std::iter::repeat_n(hash, heads_per_length));
        let row = |(hash, (&modulus, &offset)): (i64, (&i64, &i64))| {
            hash.checked_rem_euclid(modulus).and_then(|row| row.checked_add(offset)).unwrap_or(-1)
        };
        of_heads.zip(self.moduli.iter().zip(self.offsets)).map(row).collect()
    }
}
