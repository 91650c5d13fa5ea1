//! Whether the first argument of `coli run` is meant as the model or begins the prompt.
//!
//! A mistyped model must count as a model, so that it is an error and not a question for another
//! one. The word's shape therefore decides, and not only whether such a model exists.

use std::path::Path;

use coli_convert::source::{self, Source};
use coli_hub::Hub;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FirstWord {
    Model,
    /// It more likely begins the prompt, but the user should be told so.
    Doubtful,
    Prompt,
}

const PATH_STARTS: [&str; 6] = ["/", "./", "../", "~/", ".\\", "..\\"];
const WEIGHT_FILE_ENDS: [&str; 2] = [".safetensors", ".gguf"];
const SLASHES: [char; 2] = ['/', '\\'];

impl FirstWord {
    /// `rest` holds the arguments after `word`.
    pub fn judge(word: &str, rest: &[String]) -> Self {
        let path = Path::new(word);
        // Whoever quotes a prompt would have put its first word inside the quotes.
        let precedes_quote = matches!(rest, [prompt] if prompt.contains(char::is_whitespace));
        let is_path = path.is_absolute() || PATH_STARTS.iter().any(|start| word.starts_with(start));
        if is_model_folder(path) || is_downloaded(word) || (is_path && !rest.is_empty()) {
            return Self::Model;
        }
        // A short name such as `inkling` is also a word that a question may start with.
        let is_question = rest.len() > 1 && word.chars().all(char::is_alphabetic);
        if (coli_gguf::is_gguf(path) || Source::by_name(word).is_some()) && !is_question {
            return Self::Model;
        }
        if word.is_empty() {
            // A script's variable for the model was not set.
            return if rest.is_empty() { Self::Prompt } else { Self::Model };
        }
        let is_name = word.chars().all(|c| c.is_alphanumeric() || "._-:@~/\\".contains(c));
        if !is_name || word.ends_with(['.', ':', '-']) {
            return Self::Prompt;
        }
        if is_path || WEIGHT_FILE_ENDS.iter().any(|end| word.ends_with(end)) {
            return Self::Model;
        }
        if word.contains("://") {
            let is_hub = word.contains("://huggingface.co/") || word.contains("://hf.co/");
            return if is_hub { Self::Model } else { Self::Prompt };
        }
        if path.is_file() {
            return if precedes_quote { Self::Doubtful } else { Self::Prompt };
        }
        match word.contains(SLASHES) {
            true if precedes_quote => Self::Model,
            true => Self::with_slash(word, rest),
            false => Self::bare(word, rest, precedes_quote),
        }
    }

    /// Tells `Qwen/Qwen3-30B-A3B` and `models/glm` from `TCP/IP`, `HTTP/2` and `input/output`.
    fn with_slash(word: &str, rest: &[String]) -> Self {
        let repo = word.split_once('@').map_or(word, |(repo, _revision)| repo);
        let parts: Vec<_> = repo.trim_end_matches(SLASHES).split(SLASHES).collect();
        let ends_in_number = parts.last().is_some_and(|last| !last.contains(char::is_alphabetic));
        let are_words = parts.iter().all(|part| part.chars().all(char::is_alphabetic));
        let is_abbreviation = |part: &&str| part.chars().count() <= 3 && !part.contains('-');
        if Path::new(parts[0]).is_dir() {
            Self::Model
        } else if ends_in_number || parts.iter().all(is_abbreviation) {
            Self::Prompt
        } else if are_words && rest.len() > 1 {
            Self::Doubtful
        } else {
            Self::Model
        }
    }

    /// Tells `glm-5.2` and `qwen3:30b` from `UTF-8` and `Summarise`.
    fn bare(word: &str, rest: &[String], precedes_quote: bool) -> Self {
        let is_versioned =
            word.starts_with(char::is_alphabetic) && word.contains(|c: char| c.is_ascii_digit());
        let separators = word.matches(['-', '_', '.']).count();
        let is_unlike_a_word = is_versioned || separators > 0;
        if (is_versioned && (separators > 1 || word.contains(':')))
            || (precedes_quote && (is_unlike_a_word || Path::new(word).is_dir()))
            || (rest.len() <= 1 && resembles_model_here(word))
        {
            Self::Model
        } else if precedes_quote || (is_unlike_a_word && rest.len() <= 1) {
            Self::Doubtful
        } else {
            Self::Prompt
        }
    }
}

/// Many projects have a `config.json`, so that alone does not make a model.
fn is_model_folder(path: &Path) -> bool {
    let config = || coli_host::json::read::<serde_json::Value>(&path.join("config.json"));
    path.is_dir()
        && (source::has_weights(path) || config().is_ok_and(|json| json["model_type"].is_string()))
}

fn is_downloaded(word: &str) -> bool {
    word.parse()
        .is_ok_and(|id| Hub::from_env().is_ok_and(|hub| source::cached_folder(&hub, &id).is_some()))
}

/// Whether a model in the working folder has this name but for a slip of the fingers.
fn resembles_model_here(word: &str) -> bool {
    let word = word.to_lowercase();
    Path::new(".").read_dir().into_iter().flatten().flatten().any(|entry| {
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let slips = 1 + name.len() / 8;
        name.len().abs_diff(word.len()) <= slips
            && strsim::osa_distance(&name, &word) <= slips
            && is_model_folder(&entry.path())
    })
}

#[cfg(test)]
mod tests {
    use super::FirstWord::{self, Doubtful, Model, Prompt};

    /// The arguments of each line are separated by `|`.
    #[track_caller]
    fn check(expected: FirstWord, lines: &[&str]) {
        for line in lines {
            let words: Vec<String> = line.split('|').map(Into::into).collect();
            assert_eq!(FirstWord::judge(&words[0], &words[1..]), expected, "{line}");
        }
    }

    #[test]
    fn what_is_shaped_like_a_model_is_one_even_if_it_does_not_exist() {
        let names = [
            "Qwen/Qwen3-30B-A3B",
            "zai-org/GLM",
            "a1/b-2@refs/pr/3",
            "Qwen3-30B-A3B",
            "glm-5.2",
            "qwen3:30b",
            "./nothing",
            "/no/such/folder",
            "~/models/glm",
            "model.gguf",
            "https://huggingface.co/Qwen/Qwen3-30B-A3B",
        ];
        for name in names {
            let with = |rest| format!("{name}|{rest}");
            check(Model, &[name, &with("hi"), &with("Who are you?"), &with("Who|are|you?")]);
        }
        check(Model, &["owner/name|hi", "a/b|Who are you?", "llama3|Who are you?", "|hi"]);
        check(Model, &["my-model|Who are you?", "/my models/glm|hi", "docs|Who are you?"]);
        check(Model, &["olmoe|hi", "qwen3.6|Who|are|you?", "owner/name:Q4_K_M|hi"]);
    }

    #[test]
    fn ordinary_prompts_are_prompts() {
        check(Prompt, &["hi", "Why is the sky blue?", "Why|is|it|so?", "Translate:|Guten Tag"]);
        check(Prompt, &["Qwen/Qwen3-30B-A3B is what?", "/etc/hosts is what?", "(a+b)/c", "你好"]);
        check(Prompt, &["TCP/IP", "and/or|means", "1/2|+|1/3", "HTTP/2|explained", "12/30/2026"]);
        check(Prompt, &["docs|are|hard", "src/main.rs|does|what?", "UTF-8|is|what?"]);
        check(Prompt, &["https://example.com|What is this?", "step-by-step|guide|to|tea"]);
        check(Prompt, &["inkling|means|what?"]);
    }

    #[test]
    fn a_word_that_could_be_either_is_pointed_out() {
        check(Doubtful, &["granite|Who are you?", "input/output|in|C", "my-model|hi"]);
    }
}
