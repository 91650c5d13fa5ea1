//! Multiple-choice benchmarks, scored by the likelihood of each choice.

mod files;
mod question;

use anyhow::{Context, Result, ensure};
use coli_host::progress::Progress;
use coli_text::TextModel;
use serde::Serialize;

use crate::score::Distribution;
use crate::score::encoder::PieceEncoder;
use crate::{Engine, Logits, Sequence};
use question::Question;

pub use files::{StoredQuestion, read};
pub use question::Task;

/// A share of right answers, with its 95% Wilson interval.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Accuracy {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl Accuracy {
    fn new(right: usize, total: usize) -> Self {
        const Z: f64 = 1.959_964;
        let (count, value) = (total as f64, right as f64 / total as f64);
        let spread = Z * Z / count;
        let margin = (spread * (value * (1.0 - value) + spread / 4.0)).sqrt();
        let bound =
            |margin: f64| ((value + spread / 2.0 + margin) / (1.0 + spread)).clamp(0.0, 1.0);
        Self { value, low: bound(-margin), high: bound(margin) }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Grades {
    pub questions: usize,
    /// The accuracy of taking the choice with the highest log-likelihood.
    pub acc: Accuracy,
    /// The same, with each log-likelihood divided by the choice's length in characters.
    pub acc_norm: Accuracy,
    /// The log-likelihood of each choice of each question.
    pub log_likelihoods: Vec<Vec<f64>>,
    /// Tokens that were computed.
    #[serde(skip)]
    pub tokens: usize,
}

/// Asks every question, with no examples before it.
pub fn grade(engine: &Engine, text: &TextModel, questions: &[StoredQuestion]) -> Result<Grades> {
    let progress = Progress::items("scoring questions", questions.len() as u64);
    let (mut right, mut right_norm, mut log_likelihoods, mut tokens) = (0, 0, Vec::new(), 0);
    for (index, question) in questions.iter().enumerate() {
        let question = question.load()?;
        let likelihoods = ask(engine, text, &question, &mut tokens)
            .with_context(|| format!("question {}", index + 1))?;
        let lengths =
            question.choices.iter().map(|choice| choice.trim_start().chars().count() as f64);
        let normalised: Vec<_> = likelihoods
            .iter()
            .zip(lengths)
            .map(|(likelihood, length)| likelihood / length)
            .collect();
        let best =
            |scores: &[f64]| (0..scores.len()).min_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        right += usize::from(best(&likelihoods) == Some(question.answer));
        right_norm += usize::from(best(&normalised) == Some(question.answer));
        log_likelihoods.push(likelihoods);
        progress.add(1);
    }
    let [acc, acc_norm] = [right, right_norm].map(|right| Accuracy::new(right, questions.len()));
    Ok(Grades { questions: questions.len(), acc, acc_norm, log_likelihoods, tokens })
}

/// The prompt is computed once. Each choice is tokenised together with it, since a token may span
/// the join, and is scored from the first token that any choice changes.
fn ask(
    engine: &Engine,
    text: &TextModel,
    question: &Question,
    computed: &mut usize,
) -> Result<Vec<f64>> {
    let encode = |choice: &str| {
        let tokens = PieceEncoder::encode(text, &format!("{}{choice}", question.prompt))?;
        engine.check_tokens(&tokens, tokens.len()).map(|()| tokens)
    };
    let prompt = encode("")?;
    let wholes =
        question.choices.iter().map(|choice| encode(choice)).collect::<Result<Vec<_>>>()?;
    let in_common = |whole: &Vec<u32>| {
        whole
            .iter()
            .zip(&prompt)
            .take_while(|(a, b)| a == b)
            .count()
            .min(whole.len().saturating_sub(1))
    };
    let shared = wholes.iter().map(in_common).min().unwrap_or(0);
    ensure!(shared > 0, "its prompt is empty");

    let (mut sequence, mut last) = (engine.new_sequence(), Default::default());
    for chunk in prompt[..shared].chunks(engine.chunk()) {
        let output = engine.extend(sequence, chunk, Logits::Last)?;
        (sequence, last) = (output.sequence, output.logits);
    }
    let first = Distribution::new(last.values());
    *computed += shared + wholes.iter().map(|whole| whole.len() - shared - 1).sum::<usize>();
    let likelihood = |whole: &Vec<u32>| {
        Ok(first.log_probability(whole[shared] as usize)
            + rest(engine, sequence.clone(), &whole[shared..])?)
    };
    wholes.iter().map(likelihood).collect()
}

/// The log-likelihood of all but the first of `tokens`.
fn rest(engine: &Engine, mut sequence: Sequence, tokens: &[u32]) -> Result<f64> {
    let mut total = 0.0;
    for (inputs, targets) in
        tokens[..tokens.len() - 1].chunks(engine.chunk()).zip(tokens[1..].chunks(engine.chunk()))
    {
        let output = engine.extend(sequence, inputs, Logits::All)?;
        let terms = output
            .logits
            .iter()
            .zip(targets)
            .map(|(row, &token)| Distribution::new(row).log_probability(token as usize));
        total += terms.sum::<f64>();
        sequence = output.sequence;
    }
    Ok(total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wilson_intervals_match_the_tables() {
        for (right, total, low, high) in
            [(5, 10, 0.2366, 0.7634), (0, 20, 0.0, 0.1611), (81, 263, 0.2553, 0.3662)]
        {
            let accuracy = Accuracy::new(right, total);
            assert!((accuracy.low - low).abs() < 1e-4 && (accuracy.high - high).abs() < 1e-4);
        }
    }
}
