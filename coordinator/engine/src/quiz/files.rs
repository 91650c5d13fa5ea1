//! Finding a task's files and reading them an item at a time, so that their size costs no memory.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use tempfile::SpooledTempFile;

use super::question::{Question, Task};
use crate::score::input::{IN_MEMORY_BYTES, SPOOL_FAILED, open_text};

/// Parsing takes many times an item's size, and published items have a few kilobytes.
const MAX_ITEM_BYTES: usize = 1 << 20;

/// A question that waits in a temporary file until it is asked.
pub struct StoredQuestion {
    spool: Rc<RefCell<SpooledTempFile>>,
    offset: u64,
}

impl StoredQuestion {
    fn store(question: &Question, spool: &Rc<RefCell<SpooledTempFile>>) -> Result<Self> {
        let mut file = spool.borrow_mut();
        let offset = file.stream_position()?;
        file.write_all(&serde_json::to_vec(question)?)?;
        Ok(Self { spool: spool.clone(), offset })
    }

    pub(super) fn load(&self) -> Result<Question> {
        let mut file = self.spool.borrow_mut();
        file.seek(SeekFrom::Start(self.offset))?;
        let mut json = serde_json::Deserializer::from_reader(BufReader::new(&mut *file));
        Question::deserialize(&mut json).context(SPOOL_FAILED)
    }
}

/// Reads a file, or a task's files in a folder.
pub fn read(task: Task, path: &Path) -> Result<Vec<StoredQuestion>> {
    let spool = Rc::new(RefCell::new(SpooledTempFile::new(IN_MEMORY_BYTES)));
    let mut questions = Vec::new();
    for file in files(task, path)? {
        ensure!(
            file.extension().is_none_or(|extension| extension != "parquet"),
            "{} is Parquet, which cannot be read; export it as JSON lines, or fetch the authors' own files",
            file.display()
        );
        let mut store = |question| {
            questions.push(StoredQuestion::store(&question, &spool).context(SPOOL_FAILED)?);
            Ok(())
        };
        parse(task, &file, open_text(&file)?, &mut store).with_context(|| {
            format!("cannot read {} as {task} data in a published format", file.display())
        })?;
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
    let names = [&format!("{task}.jsonl"), published];
    if let Some(file) = names.map(|name| path.join(name)).into_iter().find(|file| file.exists()) {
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

type Store<'a> = &'a mut dyn FnMut(Question) -> Result<()>;

fn parse(task: Task, file: &Path, mut text: impl Read, store: Store) -> Result<()> {
    let mut start = Vec::new();
    text.by_ref().take(MAX_ITEM_BYTES as u64).read_to_end(&mut start)?;
    let is_json = matches!(start.trim_ascii_start(), [b'{' | b'[', ..]) && !is_csv(file);
    let item_bytes = Cell::new(0);
    let text = ItemLimit { inner: start.chain(text), item_bytes: &item_bytes };
    if is_json {
        let mut items = JsonItems { task, store, item_bytes: &item_bytes, count: 0 };
        let mut json = serde_json::Deserializer::from_reader(text);
        while json.end().is_err() {
            json.deserialize_any(&mut items)?;
        }
        return Ok(());
    }
    ensure!(task == Task::Mmlu, "it does not start with a JSON object");
    let name = file.file_stem().unwrap_or_default().to_string_lossy();
    let subject = name.rsplit_once('_').map_or(&*name, |(subject, _)| subject);
    for row in rows(text, delimiter(&start)) {
        let row = row.map_err(|error| match error.kind() {
            csv::ErrorKind::Utf8 { .. } => anyhow!("it is not UTF-8 text; save it as CSV UTF-8"),
            _ => error.into(),
        })?;
        item_bytes.set(0);
        let fields: Vec<_> = row.iter().map(|field| field.replace("\r\n", "\n")).collect();
        if fields.iter().any(|field| !field.trim().is_empty()) {
            let line = row.position().map_or(0, csv::Position::line);
            match Question::from_csv(subject, &fields) {
                Ok(question) => store(question)?,
                Err(fault) => bail!("line {line} {fault}"),
            }
        }
    }
    Ok(())
}

fn rows<R: Read>(text: R, delimiter: u8) -> csv::StringRecordsIntoIter<R> {
    let mut format = csv::ReaderBuilder::new();
    format.has_headers(false).flexible(true).delimiter(delimiter).from_reader(text).into_records()
}

/// The delimiter with which the first row is a question. Spreadsheets write semicolons or tabs in
/// some countries.
fn delimiter(start: &[u8]) -> u8 {
    let fits = |&delimiter: &u8| {
        let Some(Ok(row)) = rows(start, delimiter).next() else { return false };
        Question::from_csv("", &Vec::from_iter(row.iter().map(str::to_owned))).is_ok()
    };
    b",;\t".iter().copied().find(fits).unwrap_or(b',')
}

/// Fails once too many bytes have been read since `item_bytes` was last cleared.
struct ItemLimit<'a, R> {
    inner: R,
    item_bytes: &'a Cell<usize>,
}

impl<R: Read> Read for ItemLimit<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.item_bytes.get() > MAX_ITEM_BYTES {
            return Err(io::Error::other("an item takes over 1 MB; look for an unclosed quote"));
        }
        let count = self.inner.read(buffer)?;
        self.item_bytes.update(|bytes| bytes + count);
        Ok(count)
    }
}

/// Takes one JSON value: an item, or a list of items.
struct JsonItems<'a> {
    task: Task,
    store: Store<'a>,
    item_bytes: &'a Cell<usize>,
    count: usize,
}

impl JsonItems<'_> {
    fn take<E: Error>(&mut self, item: &Value) -> Result<(), E> {
        self.item_bytes.set(0);
        self.count += 1;
        let stored = Question::from_json(self.task, item).and_then(&mut *self.store);
        stored.map_err(|error| E::custom(format!("item {}: {error:#}", self.count)))
    }
}

impl<'de> Visitor<'de> for &mut JsonItems<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an item, or a list of items")
    }

    fn visit_map<A: MapAccess<'de>>(self, item: A) -> Result<(), A::Error> {
        self.take(&Value::deserialize(MapAccessDeserializer::new(item))?)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while let Some(item) = list.next_element()? {
            self.take(&item)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_all(task: Task, name: &str, text: &str) -> Result<Vec<Question>> {
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join(name), text)?;
        read(task, &folder.path().join(name))?.iter().map(StoredQuestion::load).collect()
    }

    fn from_json(task: Task, text: &str) -> Result<Vec<Question>> {
        parse_all(task, "items.jsonl", text)
    }

    fn from_csv(subject: &str, text: &str) -> Result<Vec<Question>> {
        parse_all(Task::Mmlu, &format!("{subject}_test.csv"), text)
    }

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
        for row in ["\"1, 2,\nthen?\";0;9;3;1;C", "\"1, 2,\nthen?\"\t0\t9\t3\t1\tc\t"] {
            assert_eq!(from_csv("small_sums", row).unwrap(), expected);
        }
        let titled = from_csv("x", "Sums\na,b,c,d,e,A").unwrap_err();
        assert!(format!("{titled:#}").contains("line 1 has 1 fields"));
    }

    #[test]
    fn a_file_may_be_large_but_not_an_item() {
        let item =
            |len| format!(r#"{{"ctx": "{}", "choices": ["a", "b"], "gold": 1}}"#, "x".repeat(len));
        let list = format!("\n\n    [{}]", vec![item(400_000); 4].join(","));
        let expected = question(&"x".repeat(400_000), &["a", "b"], 1);
        assert!(from_json(Task::Mmlu, &list).unwrap()[3..] == expected);
        let unclosed = format!("\"{}", "x\n".repeat(MAX_ITEM_BYTES));
        for refused in [from_json(Task::Mmlu, &item(2 << 20)), from_csv("x", &unclosed)] {
            assert!(format!("{:#}", refused.unwrap_err()).contains("over 1 MB"));
        }
    }
}
