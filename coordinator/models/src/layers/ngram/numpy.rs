//! NumPy's `default_rng`, from which an engram's multipliers were drawn.

use std::array::from_fn;

const POOL: usize = 4;
const PCG_MULTIPLIER: u128 = 0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645;

/// The generator PCG64.
pub(super) struct DefaultRng {
    state: u128,
    increment: u128,
}

impl DefaultRng {
    pub fn new(seed: u32) -> Self {
        let words = seed_sequence(seed).map(u128::from);
        let [start, stream] = [0, 4]
            .map(|at| words[at + 1] << 96 | words[at] << 64 | words[at + 3] << 32 | words[at + 2]);
        let increment = stream << 1 | 1;
        let mut generator = Self { state: increment.wrapping_add(start), increment };
        generator.next();
        generator
    }

    fn next(&mut self) -> u64 {
        self.state = self.state.wrapping_mul(PCG_MULTIPLIER).wrapping_add(self.increment);
        ((self.state >> 64) as u64 ^ self.state as u64).rotate_right((self.state >> 122) as u32)
    }

    /// `integers(0, end)` by Lemire's method, for an `end` above 2^32.
    pub fn below(&mut self, end: u64) -> u64 {
        loop {
            let product = u128::from(self.next()) * u128::from(end);
            if product as u64 >= end.wrapping_neg() % end {
                return (product >> 64) as u64;
            }
        }
    }
}

/// `SeedSequence(seed).generate_state(8)`
fn seed_sequence(seed: u32) -> [u32; 8] {
    let fold = |value: u32| value ^ value >> 16;
    let hasher = |mut key: u32, multiplier: u32| {
        move |value: u32| {
            let keyed = value ^ key;
            key = key.wrapping_mul(multiplier);
            fold(keyed.wrapping_mul(key))
        }
    };
    let mut hash = hasher(0x43b0_d7e5, 0x931e_8875);
    let mut pool: [u32; POOL] = [seed, 0, 0, 0].map(&mut hash);
    for from in 0..POOL {
        for to in (0..POOL).filter(|&to| to != from) {
            let other = hash(pool[from]).wrapping_mul(0x4973_f715);
            pool[to] = fold(pool[to].wrapping_mul(0xca01_f9dd).wrapping_sub(other));
        }
    }
    let mut hash = hasher(0x8b51_f9dd, 0x58f3_8ded);
    from_fn(|at| hash(pool[at % POOL]))
}
