//! The published files of each task, as questions.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coli_host::json;
use serde_json::Value;

use super::{Question, Task};

const LETTERS: [&str; 4] = ["A", "B", "C", "D"];

/// Reads a file, or a task's files in a folder.
pub fn read(task: Task, path: &Path) -> Result<Vec<Question>> {
    let mut questions = Vec::new();
    for file in files(task, path)? {
        let name = file.file_stem().unwrap_or_default().to_string_lossy();
        ensure!(
            file.extension().is_none_or(|extension| extension != "parquet"),
            "{} is Parquet, which cannot be read; export it as JSON lines, or fetch the authors' own files",
            file.display()
        );
        let text = json::read_text(&file)?;
        let parsed = match text.trim_start().chars().next() {
            Some('{' | '[') if !is_csv(&file) => from_json(task, &text),
            _ if task == Task::Mmlu => {
                from_csv(name.rsplit_once('_').map_or(&*name, |(subject, _)| subject), &text)
            }
            _ => Err(anyhow::anyhow!("it does not start with a JSON object")),
        };
        questions.extend(parsed.with_context(|| {
            format!("{} is not {task} data in a published format", file.display())
        })?);
    }
    ensure!(
        !questions.is_empty(),
        "{} holds no {task} questions; name the task's file with --data",
        path.display()
    );
    Ok(questions)
}

fn is_csv(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("csv"))
}

fn files(task: Task, path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let published = match task {
        Task::Hellaswag => "hellaswag_val.jsonl",
        Task::ArcChallenge => "ARC-Challenge-Test.jsonl",
        Task::Mmlu => "mmlu_test.jsonl",
    };
    if let Some(file) = [&format!("{task}.jsonl"), published]
        .into_iter()
        .map(|name| path.join(name))
        .find(|file| file.exists())
    {
        return Ok(vec![file]);
    }
    // MMLU's archive has a folder for each split, and a file for each subject.
    let folder = Some(path.join("test")).filter(|test| test.is_dir()).unwrap_or(path.to_owned());
    let entries = folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))?;
    let mut files: Vec<_> = entries
        .flatten()
        .map(|entry| entry.path())
        .filter(|file| task == Task::Mmlu && is_csv(file))
        .collect();
    files.sort();
    Ok(files)
}

/// JSON lines, or one list.
fn from_json(task: Task, text: &str) -> Result<Vec<Question>> {
    let values =
        serde_json::Deserializer::from_str(text).into_iter().collect::<Result<Vec<Value>, _>>()?;
    let items = values
        .iter()
        .flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    let question = |(index, item): (usize, &Value)| {
        let question = match task {
            _ if item.get("gold").is_some() => prepared(item),
            Task::Hellaswag => hellaswag(item),
            Task::ArcChallenge => arc(item),
            Task::Mmlu => mmlu_item(item),
        };
        question.and_then(checked).with_context(|| format!("item {}", index + 1))
    };
    items.enumerate().map(question).collect()
}

fn checked(question: Question) -> Result<Question> {
    ensure!(question.choices.iter().all(|choice| !choice.trim().is_empty()), "a choice is empty");
    ensure!(
        question.choices.len() > 1 && question.answer < question.choices.len(),
        "its answer is not one of two or more choices"
    );
    Ok(question)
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

/// colibri's own form, in which the prompt is ready.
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
    let choices = options.iter().map(|option| format!(" {option}")).collect();
    Ok(Question { prompt: format!("Question: {stem}\nAnswer:"), choices, answer })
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

/// Question, four choices and a letter, with no header.
fn from_csv(subject: &str, text: &str) -> Result<Vec<Question>> {
    let text = text.replace("\r\n", "\n");
    let rows = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes())
        .into_records();
    let mut questions = Vec::new();
    for row in rows {
        let row = row?;
        let (line, fields) = (row.position().map_or(0, csv::Position::line), Vec::from_iter(&row));
        match fields[..] {
            _ if fields.iter().all(|field| field.trim().is_empty()) => {}
            [question, a, b, c, d, letter] => match letter_index(letter) {
                Some(answer) => questions.push(mmlu(subject, question, &[a, b, c, d], answer)?),
                None => bail!(
                    "line {line} has the answer {letter:?}, not A to D; the file must have no header"
                ),
            },
            _ => bail!(
                "line {line} has {} fields, not a question, four choices and a letter between commas",
                fields.len()
            ),
        }
    }
    Ok(questions)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn question(prompt: &str, choices: &[&str], answer: usize) -> Vec<Question> {
        vec![Question {
            prompt: prompt.into(),
            choices: choices.iter().map(|&choice| choice.into()).collect(),
            answer,
        }]
    }

    #[test]
    fn hellaswag_loses_its_markup() {
        let item = r#"{"activity_label": "Tea", "ctx_a": "[header] How to brew [title] Boil water.", "ctx_b": "then", "endings": ["[step] pour it.", "freeze it."], "label": "0"}"#;
        let expected =
            question("Tea: How to brew. Boil water. Then", &[" pour it.", " freeze it."], 0);
        assert_eq!(from_json(Task::Hellaswag, item).unwrap(), expected);
        let unlabelled = from_json(Task::Hellaswag, &item.replace("\"0\"", "\"\"")).unwrap_err();
        assert!(format!("{unlabelled:#}").contains("item 1: it has no answer"));
    }

    #[test]
    fn every_form_of_arc_gives_the_same_question() {
        let forms = [
            r#"{"question": {"stem": "Ice is?", "choices": [{"text": "gas", "label": "1"}, {"text": "solid", "label": "2"}]}, "answerKey": "2"}"#,
            r#"[{"question": "Ice is?", "choices": {"text": ["gas", "solid"], "label": ["A", "B"]}, "answerKey": "B"}]"#,
            r#"{"ctx": "Question: Ice is?\nAnswer:", "choices": [" gas", " solid"], "gold": 1}"#,
        ];
        for form in forms {
            assert_eq!(
                from_json(Task::ArcChallenge, form).unwrap(),
                question("Question: Ice is?\nAnswer:", &[" gas", " solid"], 1)
            );
        }
    }

    #[test]
    fn mmlu_reads_alike_from_csv_and_json() {
        let prompt = "The following are multiple choice questions (with answers) about small sums.\n\n1, 2,\nthen?\nA. 0\nB. 9\nC. 3\nD. 1\nAnswer:";
        let expected = question(prompt, &[" A", " B", " C", " D"], 2);
        assert_eq!(
            from_csv("small_sums", "\"1, 2,\r\nthen?\",0,9,3,1,C\r\n,,,,,\r\n").unwrap(),
            expected
        );
        let item = r#"{"subject": "small_sums", "question": "1, 2,\nthen?", "choices": ["0", "9", "3", "1"], "answer": 2}"#;
        assert_eq!(from_json(Task::Mmlu, item).unwrap(), expected);
        assert!(
            from_csv("x", "a;b;c;d;e;A").unwrap_err().to_string().contains("line 1 has 1 fields")
        );
    }
}
