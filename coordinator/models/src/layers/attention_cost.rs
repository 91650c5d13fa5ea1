//! The arithmetic that grows with the context, from which `plan` predicts a long prompt's wait.

use coli_device::ops::TopK;

/// The entries that a token attends to in one cache.
#[derive(Clone, Copy)]
pub enum Reach {
    /// Every token, or those in a window.
    Tokens(Option<usize>),
    /// One entry for each so many tokens.
    Groups(usize),
    /// The tokens of the groups that the latest indexer chose.
    ChosenTokens,
    /// One entry for each of those groups.
    ChosenGroups,
}

#[derive(Clone, Default)]
pub struct AttentionCost {
    parts: Vec<Part>,
    latest_indexer: Option<TopK>,
}

#[derive(Clone, Copy)]
struct Part {
    multiply_adds: usize,
    tokens_per_entry: usize,
    most_entries: usize,
}

impl AttentionCost {
    /// Counts attention that takes so many multiply-adds for each entry that it sees.
    pub fn add(&mut self, multiply_adds: usize, reach: Reach) {
        let chosen = self.latest_indexer.map(|top_k| (top_k.group, top_k.budget));
        let (group, budget) = chosen.unwrap_or((1, usize::MAX));
        let (tokens_per_entry, most_entries) = match reach {
            Reach::Tokens(window) => (1, window.unwrap_or(usize::MAX)),
            Reach::Groups(tokens) => (tokens, usize::MAX),
            Reach::ChosenTokens => (1, budget.saturating_mul(group)),
            Reach::ChosenGroups => (group, budget),
        };
        self.parts.push(Part { multiply_adds, tokens_per_entry, most_entries });
    }

    pub fn add_indexer(&mut self, multiply_adds: usize, top_k: TopK) {
        self.add(multiply_adds, Reach::Groups(top_k.group));
        self.latest_indexer = Some(top_k);
    }

    /// The multiply-adds of a whole prompt.
    pub fn of_prompt(&self, tokens: usize) -> f64 {
        let of_part = |part: &Part| {
            let (tokens, step) = (tokens as f64, part.tokens_per_entry as f64);
            // The entries rise evenly to their most, and then stay there.
            let most = (tokens / step).min(part.most_entries as f64);
            part.multiply_adds as f64 * most * (tokens - most * step / 2.0)
        };
        self.parts.iter().map(of_part).sum()
    }
}
