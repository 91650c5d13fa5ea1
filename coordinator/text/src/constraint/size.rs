//! Estimates the memory that a compiled grammar holds, which its source's length does not tell.

use std::collections::HashSet;

use llguidance::earley::{CGrammar, Parser};

/// llguidance counts its lexer's tables as they are before the first mask, which adds to them.
const LEXER_FACTOR: usize = 2;
/// A symbol has a name, properties and a list of rules. This and the next figure follow from the
/// growth of a server's RSS.
const SYMBOL_BYTES: usize = 1200;
/// This is for each symbol on the right side of a rule.
const ELEMENT_BYTES: usize = 200;

pub fn estimate(parser: &Parser) -> usize {
    LEXER_FACTOR * parser.lexer_stats().num_bytes + rule_bytes(parser.grammar())
}

/// llguidance does not say how many rules there are, so they are followed from the start symbol.
fn rule_bytes(grammar: &CGrammar) -> usize {
    let (mut seen, mut unvisited) = (HashSet::from([grammar.start()]), vec![grammar.start()]);
    let mut elements = 0;
    while let Some(symbol) = unvisited.pop() {
        for &rule in grammar.rules_of(symbol) {
            let (right_side, ..) = grammar.rule_rhs(rule);
            elements += right_side.len();
            unvisited.extend(right_side.iter().filter(|&&next| seen.insert(next)));
        }
    }
    SYMBOL_BYTES * seen.len() + ELEMENT_BYTES * elements
}
