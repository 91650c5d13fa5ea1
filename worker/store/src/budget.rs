//! Divides the RAM ceiling between dense weights, sequence state, scratch, reads and the cache.
//!
//! This is arithmetic on plain figures, so the engine and `coli plan` reach the same answer.

use std::fmt;

use coli_device::gpu::RamChange;

use crate::transit_bytes;

/// Code, stacks, headers and what the allocator keeps.
const PROCESS_BYTES: u64 = 32_000_000;
/// The tokenizer's tables, per token of the vocabulary.
const TOKENIZER_BYTES: u64 = 800;
/// An automatic context shorter than this is not worth starting for.
const LEAST_CONTEXT: usize = 256;
/// Past this a chunk of a resident model only falls out of the CPU's caches.
const RESIDENT_CHUNK: usize = 512;
/// A streamed model pays for its reads once a chunk, so it wants long ones.
const STREAMED_CHUNK: usize = 8192;
const LEAST_READS: usize = 2;
const MOST_READS: usize = 32;

/// What a model needs, in bytes.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    pub dense: u64,
    /// The dense size under each `--quant`, the most faithful first.
    pub dense_by_quant: Vec<(&'static str, u64)>,
    /// One sequence's recurrent state, which does not grow with its length.
    pub state_fixed: u64,
    /// What each token adds to a sequence's KV cache.
    pub state_per_token: u64,
    /// A step's scratch, per token in it.
    pub scratch_per_token: u64,
    /// Scratch that is needed whatever the step.
    pub scratch_fixed: u64,
    /// Attention's scratch for each position of the longest sequence, all threads together.
    pub scratch_per_position: u64,
    pub largest_expert: u64,
    /// The size in RAM of all the experts that this process may cache.
    pub all_experts: u64,
    pub vocab: usize,
    /// The longest context that the model supports.
    pub model_context: usize,
}

/// What the user asked for; `None` is automatic.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub ceiling: u64,
    pub context: Option<usize>,
    pub chunk: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    pub context: usize,
    /// Tokens in one prefill step.
    pub chunk: usize,
    pub reads_in_flight: usize,
    /// The most that all sequences together may hold; at least one full context.
    pub state_bytes: u64,
    /// What state, scratch and the cache share.
    shared: u64,
    scratch_per_token: u64,
    scratch_per_position: u64,
    state_per_token: u64,
}

/// The ceiling without `--ram`: most of the memory that is available before anything is loaded.
pub fn default_ceiling(available: u64) -> u64 {
    available / 100 * 88
}

impl Budget {
    pub fn new(needs: &Needs, limits: Limits) -> Result<Self, Refusal> {
        let least = needs.least_beside_dense(limits);
        let Some(spare) = limits.ceiling.checked_sub(needs.dense.saturating_add(least)) else {
            return Err(Refusal::new(needs, limits));
        };
        let transit = |reads| transit_bytes(reads, needs.largest_expert);
        let reads_in_flight = (LEAST_READS..=MOST_READS)
            .rfind(|&reads| transit(reads) - transit(LEAST_READS) <= spare / 10)
            .unwrap_or(LEAST_READS);
        let shared = limits.ceiling - needs.dense - needs.process() - transit(reads_in_flight);

        let tokens_in = |bytes: u64, each: u64| (bytes / each.max(1)).min(1 << 31) as usize;
        let chunk = limits.chunk.unwrap_or_else(|| {
            let room = shared - needs.sequence(needs.least_context(limits));
            let (longest, share) = match room >= needs.all_experts {
                true => (RESIDENT_CHUNK, 2),
                false => (STREAMED_CHUNK, 4),
            };
            tokens_in(room / share, needs.scratch_per_token).clamp(1, longest)
        });
        let chunk = chunk.clamp(1, needs.longest_context(limits));
        let for_state = shared - needs.scratch(chunk);
        let per_position = needs.state_per_token.saturating_add(needs.scratch_per_position);
        let context = tokens_in(for_state - needs.state_fixed, per_position)
            .clamp(needs.least_context(limits), needs.longest_context(limits));
        let for_state = for_state - needs.attention_scratch(context);
        // Further sequences get what the experts leave over, or else a quarter.
        let state_bytes = (for_state.saturating_sub(needs.all_experts))
            .max(for_state / 4)
            .max(needs.state(context));
        Ok(Self {
            context,
            chunk: chunk.min(context),
            reads_in_flight,
            state_bytes,
            shared,
            scratch_per_token: needs.scratch_per_token,
            scratch_per_position: needs.scratch_per_position,
            state_per_token: needs.state_per_token,
        })
    }

    /// The expert cache's size while sequences hold `state` bytes and steps of `step_tokens`
    /// tokens in all are running.
    pub fn cache_bytes(&self, state: u64, step_tokens: usize) -> u64 {
        let scratch = self.scratch_per_token.saturating_mul(step_tokens as u64);
        // No sequence is longer than one that held all of the state.
        let longest = state.checked_div(self.state_per_token).unwrap_or(u64::MAX);
        let attention = self.scratch_per_position * longest.min(self.context as u64);
        self.shared.saturating_sub(state).saturating_sub(scratch).saturating_sub(attention)
    }
}

impl Needs {
    /// What is needed beside a card. A promoted expert is in RAM on its way there.
    pub fn with_card(&self, change: RamChange) -> Self {
        Self {
            dense: self.dense.saturating_sub(change.freed).max(change.passing),
            scratch_fixed: self.scratch_fixed
                + change.taken
                + self.largest_expert.min(change.experts),
            all_experts: self.all_experts.saturating_sub(change.experts),
            ..self.clone()
        }
    }

    fn process(&self) -> u64 {
        let tokenizer = TOKENIZER_BYTES.saturating_mul(self.vocab as u64);
        PROCESS_BYTES.saturating_add(tokenizer).saturating_add(self.scratch_fixed)
    }

    fn state(&self, tokens: usize) -> u64 {
        self.state_per_token.saturating_mul(tokens as u64).saturating_add(self.state_fixed)
    }

    fn scratch(&self, tokens: usize) -> u64 {
        self.scratch_per_token.saturating_mul(tokens as u64)
    }

    fn attention_scratch(&self, positions: usize) -> u64 {
        self.scratch_per_position.saturating_mul(positions as u64)
    }

    /// All that a lone sequence of this length costs.
    fn sequence(&self, tokens: usize) -> u64 {
        self.state(tokens).saturating_add(self.attention_scratch(tokens))
    }

    fn least_context(&self, limits: Limits) -> usize {
        limits.context.unwrap_or(LEAST_CONTEXT.min(self.model_context)).max(1)
    }

    fn longest_context(&self, limits: Limits) -> usize {
        limits.context.unwrap_or(self.model_context).max(1)
    }

    fn least_working(&self, limits: Limits) -> u64 {
        let chunk = limits.chunk.unwrap_or(1).clamp(1, self.longest_context(limits));
        let transit = transit_bytes(LEAST_READS, self.largest_expert);
        self.process().saturating_add(self.scratch(chunk)).saturating_add(transit)
    }

    fn least_beside_dense(&self, limits: Limits) -> u64 {
        self.least_working(limits).saturating_add(self.sequence(self.least_context(limits)))
    }
}

/// The model cannot start under the ceiling, even with no cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The smallest ceiling that would do.
    pub needed: u64,
    message: String,
}

impl Refusal {
    fn new(needs: &Needs, limits: Limits) -> Self {
        let beside_dense = needs.least_beside_dense(limits);
        let needed = needs.dense.saturating_add(beside_dense);
        let context = needs.least_context(limits);
        let mut remedies = Vec::new();
        let fits = |dense: u64, rest: u64| dense.saturating_add(rest) <= limits.ceiling;
        if let Some((quant, dense)) =
            needs.dense_by_quant.iter().find(|(_, dense)| fits(*dense, beside_dense))
        {
            remedies.push(format!("use --quant {quant} (dense weights of {})", Gb(*dense)));
        }
        if fits(needs.dense, needs.least_beside_dense(Limits { context: None, ..limits })) {
            remedies.push("lower --ctx".into());
        }
        if fits(needs.dense, needs.least_beside_dense(Limits { chunk: None, ..limits })) {
            remedies.push("lower --chunk".into());
        }
        let rounded_up = needed.div_ceil(1_000_000) as f64 / 1e3;
        remedies.push(format!("free memory and allow --ram {rounded_up} or more"));
        let message = format!(
            "the model needs at least {} of RAM but the ceiling is {}: dense weights take {}, a \
             context of {context} tokens {}, and buffers and the program {}; {}",
            Gb(needed),
            Gb(limits.ceiling),
            Gb(needs.dense),
            Gb(needs.sequence(context)),
            Gb(needs.least_working(limits)),
            remedies.join(", or "),
        );
        Self { needed, message }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

/// Bytes in the unit of `--ram`.
struct Gb(u64);

impl fmt::Display for Gb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimals = if self.0 < 1_000_000_000 { 3 } else { 1 };
        write!(f, "{:.decimals$} GB", self.0 as f64 / 1e9)
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    const GB: u64 = 1_000_000_000;

    fn frontier() -> Needs {
        Needs {
            dense: 36 * GB,
            dense_by_quant: vec![("int8", 19 * GB), ("int4", 11 * GB)],
            state_fixed: 0,
            state_per_token: 90_000,
            scratch_per_token: 500_000,
            scratch_fixed: 0,
            scratch_per_position: 0,
            largest_expert: 20_000_000,
            all_experts: 380 * GB,
            vocab: 150_000,
            model_context: 1_000_000,
        }
    }

    fn automatic(ceiling: u64) -> Limits {
        Limits { ceiling, context: None, chunk: None }
    }

    #[test]
    fn a_refusal_names_the_most_faithful_quant_that_fits() {
        let refusal = |ceiling| Budget::new(&frontier(), automatic(ceiling)).unwrap_err();
        assert!(refusal(25 * GB).to_string().contains("--quant int8 (dense weights of 19.0 GB)"));
        assert!(refusal(16 * GB).to_string().contains("--quant int4"));
        assert!(!refusal(8 * GB).to_string().contains("--quant"));
        let needed = refusal(GB).needed;
        assert!(Budget::new(&frontier(), automatic(needed)).is_ok());
        assert!(Budget::new(&frontier(), automatic(needed - 1)).is_err());
    }

    #[test]
    fn a_context_that_cannot_fit_is_blamed() {
        let limits = Limits { context: Some(500_000), ..automatic(40 * GB) };
        assert!(Budget::new(&frontier(), limits).unwrap_err().to_string().contains("lower --ctx"));
    }

    #[test]
    fn streaming_takes_long_chunks_and_the_cache_yields_to_state() {
        let streamed = Budget::new(&frontier(), automatic(64 * GB)).unwrap();
        let resident = Budget::new(&frontier(), automatic(768 * GB)).unwrap();
        assert_eq!((streamed.chunk, resident.chunk, resident.context), (8192, 512, 1_000_000));
        assert_eq!(streamed.cache_bytes(0, 1) - streamed.cache_bytes(GB, 1), GB);
        assert!(streamed.cache_bytes(0, 1) > 26 * GB);
    }

    #[test]
    fn the_parts_never_add_up_to_more_than_the_ceiling() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let mut accepted = 0;
        for _ in 0..5000 {
            let mut figure = |bits: u32| rng.random::<u64>() >> (64 - rng.random_range(1..=bits));
            let needs = Needs {
                dense: figure(36),
                state_fixed: figure(30),
                state_per_token: figure(20),
                scratch_per_token: figure(22),
                scratch_fixed: figure(28),
                scratch_per_position: figure(16),
                largest_expert: figure(26),
                all_experts: figure(40),
                model_context: 1 + figure(20) as usize,
                ..frontier()
            };
            let mut optional = |bits| (figure(1) == 1).then(|| 1 + figure(bits) as usize);
            let (context, chunk) = (optional(18), optional(14));
            let limits = Limits { ceiling: needs.dense + figure(44), context, chunk };
            let Ok(budget) = Budget::new(&needs, limits) else { continue };
            accepted += 1;
            let transit = transit_bytes(budget.reads_in_flight, needs.largest_expert);
            let fixed = needs.dense + needs.process() + transit + needs.scratch(budget.chunk);
            assert!(needs.process() > needs.scratch_fixed);
            let (half, full) = (budget.context / 2, budget.context);
            for (state, longest) in [
                (0, 0),
                (needs.state(half), half),
                (needs.state(full), full),
                (budget.state_bytes, full),
            ] {
                let held = fixed + state + needs.scratch_per_position * longest as u64;
                assert!(held + budget.cache_bytes(state, budget.chunk) <= limits.ceiling);
            }
            assert!(context.is_none_or(|asked| asked == budget.context));
        }
        assert!(accepted > 500);
    }
}
