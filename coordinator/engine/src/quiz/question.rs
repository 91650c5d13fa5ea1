//! The published items of each task, as questions.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const LETTERS: [&str; 4] = ["A", "B", "C", "D"];
/// Every choice is held as tokens together with the prompt, so their number needs a bound.
const MAX_CHOICES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Hellaswag,
    ArcChallenge,
    Mmlu,
}

impl fmt::Display for Task {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Hellaswag => "hellaswag",
            Self::ArcChallenge => "arc_challenge",
            Self::Mmlu => "mmlu",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    pub prompt: String,
    /// Each continues the prompt, with its own leading space.
    pub choices: Vec<String>,
    /// The index of the right choice.
    pub answer: usize,
}

impl Question {
    pub fn from_json(task: Task, item: &Value) -> Result<Self> {
        let question = match task {
            _ if item.get("gold").is_some() => prepared(item),
            Task::Hellaswag => hellaswag(item),
            Task::ArcChallenge => arc(item),
            Task::Mmlu => mmlu_item(item),
        }?;
        let choices = &question.choices;
        ensure!(choices.iter().all(|choice| !choice.trim().is_empty()), "a choice is empty");
        ensure!(
            (2..=MAX_CHOICES).contains(&choices.len()) && question.answer < choices.len(),
            "its answer is not one of 2 to {MAX_CHOICES} choices"
        );
        Ok(question)
    }

    /// Reads a row of MMLU's CSV files. An error reads on from "line N".
    pub fn from_csv(subject: &str, fields: &[String]) -> Result<Self> {
        // Spreadsheets pad rows with empty cells.
        let used = fields.iter().rposition(|field| !field.trim().is_empty()).map_or(0, |at| at + 1);
        let [question, a, b, c, d, letter] = &fields[..used] else {
            bail!("has {used} fields, not a question, four choices and a letter between commas");
        };
        let Some(answer) = letter_index(letter) else {
            bail!("has the answer {letter:?}, not A to D; the file must have no header");
        };
        mmlu(subject, question, &[a, b, c, d], answer)
    }
}

fn text<'a>(item: &'a Value, key: &str) -> Result<&'a str> {
    item[key].as_str().with_context(|| format!("it has no text {key:?}"))
}

fn texts<'a>(item: &'a Value, key: &str) -> Result<Vec<&'a str>> {
    let texts = item[key].as_array().and_then(|list| list.iter().map(Value::as_str).collect());
    texts.with_context(|| format!("it has no list of texts {key:?}"))
}

/// Exports write an index as a number or as digits.
fn index(item: &Value, key: &str) -> Result<usize> {
    let index = item[key].as_u64().or_else(|| item[key].as_str()?.trim().parse().ok());
    index
        .map(|index| index as usize)
        .with_context(|| format!("it has no answer {key:?}; use a split with labels"))
}

/// Reads colibri's own form of item, in which the prompt is ready.
fn prepared(item: &Value) -> Result<Question> {
    let choices = texts(item, "choices")?.into_iter().map(str::to_owned).collect();
    Ok(Question { prompt: text(item, "ctx")?.to_owned(), choices, answer: index(item, "gold")? })
}

fn hellaswag(item: &Value) -> Result<Question> {
    let mut second = text(item, "ctx_b")?.chars();
    let second: String =
        second.next().into_iter().flat_map(char::to_uppercase).chain(second).collect();
    let prompt = without_markup(&format!(
        "{}: {} {second}",
        text(item, "activity_label")?,
        text(item, "ctx_a")?
    ));
    let choices = texts(item, "endings")?
        .into_iter()
        .map(|ending| format!(" {}", without_markup(ending)))
        .collect();
    Ok(Question { prompt, choices, answer: index(item, "label")? })
}

/// The items from WikiHow carry tags such as `[title]` and `[step]`.
fn without_markup(text: &str) -> String {
    let text = text.replace(" [title]", ".");
    let (start, tagged) = text.split_once('[').unwrap_or((&text, ""));
    let rest =
        tagged.split('[').map(|piece| piece.split_once(']').map_or(piece, |(_, after)| after));
    let words: Vec<_> = [start].into_iter().chain(rest).flat_map(str::split_whitespace).collect();
    words.join(" ")
}

fn arc(item: &Value) -> Result<Question> {
    let (stem, options, labels) = match item["question"]["choices"].as_array() {
        Some(choices) => {
            let column =
                |key| choices.iter().map(|choice| text(choice, key)).collect::<Result<Vec<_>>>();
            (text(&item["question"], "stem")?, column("text")?, column("label")?)
        }
        None => (
            text(item, "question")?,
            texts(&item["choices"], "text")?,
            texts(&item["choices"], "label")?,
        ),
    };
    let key = text(item, "answerKey")?;
    let answer = labels
        .iter()
        .position(|label| *label == key)
        .with_context(|| format!("no choice has the label {key:?}"))?;
    let choices = options.iter().map(|option| format!(" {}", option.trim())).collect();
    Ok(Question { prompt: format!("Question: {}\nAnswer:", stem.trim()), choices, answer })
}

fn mmlu_item(item: &Value) -> Result<Question> {
    let answer =
        item["answer"].as_str().and_then(letter_index).map_or_else(|| index(item, "answer"), Ok)?;
    mmlu(
        item["subject"].as_str().unwrap_or("general knowledge"),
        text(item, "question")?,
        &texts(item, "choices")?,
        answer,
    )
}

fn letter_index(letter: &str) -> Option<usize> {
    LETTERS.iter().position(|known| known.eq_ignore_ascii_case(letter.trim()))
}

fn mmlu(subject: &str, question: &str, options: &[&str], answer: usize) -> Result<Question> {
    ensure!(options.len() == LETTERS.len(), "it has {} choices, not 4", options.len());
    let subject = subject.replace('_', " ");
    let mut prompt = format!(
        "The following are multiple choice questions (with answers) about {subject}.\n\n{}\n",
        question.trim()
    );
    prompt.extend(
        LETTERS
            .iter()
            .zip(options)
            .map(|(letter, option)| format!("{letter}. {}\n", option.trim())),
    );
    Ok(Question {
        prompt: prompt + "Answer:",
        choices: LETTERS.map(|letter| format!(" {letter}")).to_vec(),
        answer,
    })
}
