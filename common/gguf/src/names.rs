//! What the names of files tell: which are models, which belong together, and which is a quant.
//!
//! A name here is a path within a folder or a repository, with `/` between its parts.

use std::cmp::Reverse;

use anyhow::{Result, bail};

const EXTENSION: &str = ".gguf";
const MMPROJ: &str = "mmproj";
/// The types of a tower, from the most to the least wanted. Publishers train them in BF16.
const TOWER_TYPES: [&str; 3] = ["bf16", "f16", "f32"];
/// Vision towers and drafters are GGUF files too, with one of these in their names.
const ACCESSORIES: [&str; 4] = [MMPROJ, "dflash-", "dspark-", "eagle3-"];
/// What llama.cpp takes when no quant is named.
const DEFAULT_TAGS: [&str; 2] = ["Q4_K_M", "Q8_0"];
const TAG_STARTS: [&str; 8] = ["Q", "IQ", "TQ", "F", "FP", "BF", "MXFP", "NVFP"];

/// The name `STEM-00002-of-00003.gguf`.
struct Part<'a> {
    stem: &'a str,
    count: u32,
    extension: &'a str,
}

impl<'a> Part<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let (rest, extension) = name.split_at(without_extension(name)?.len());
        let (rest, count) = rest.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let parse = |digits: &str| digits.parse::<u32>().ok().filter(|_| digits.len() == 5);
        let (number, count) = (parse(number)?, parse(count)?);
        (1..=count).contains(&number).then_some(Self { stem, count, extension })
    }

    fn numbered(&self, number: u32) -> String {
        format!("{}-{number:05}-of-{:05}{}", self.stem, self.count, self.extension)
    }
}

fn without_extension(name: &str) -> Option<&str> {
    let (rest, extension) = name.split_at_checked(name.len().checked_sub(EXTENSION.len())?)?;
    extension.eq_ignore_ascii_case(EXTENSION).then_some(rest)
}

pub fn has_extension(name: &str) -> bool {
    without_extension(name).is_some()
}

fn file_name(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

/// The name without its folder, its part's number and its extension.
pub fn stem(name: &str) -> &str {
    let name = file_name(name);
    Part::parse(name).map(|part| part.stem).or(without_extension(name)).unwrap_or(name)
}

/// The names of all files of the model that `name` is one of, in order.
pub fn parts(name: &str) -> Vec<String> {
    match Part::parse(name) {
        Some(part) => (1..=part.count).map(|number| part.numbered(number)).collect(),
        None => vec![name.to_owned()],
    }
}

/// The name of the file that has the model's keys.
pub fn first_part(name: &str) -> String {
    Part::parse(name).map_or_else(|| name.to_owned(), |part| part.numbered(1))
}

/// The first part of each model that has any part among `files`, in order of name.
pub fn models(files: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    let is_model = |name: &str| {
        let name = file_name(name).to_ascii_lowercase();
        // macOS leaves a hidden `._` twin of files on foreign drives.
        has_extension(&name) && !name.starts_with('.')
    };
    let files = files.into_iter().filter(|name| is_model(name.as_ref()));
    let mut models: Vec<_> = files.map(|name| first_part(name.as_ref())).collect();
    models.retain(|name| !is_accessory(&stem(name).to_ascii_lowercase()));
    models.sort();
    models.dedup();
    models
}

/// `MODEL-MTP-Q4_K_M` is a model that has its draft layer, and `MODEL-Q4_K_M-imatrix` one that was
/// made with an importance matrix, so those two words alone prove nothing.
fn is_accessory(stem: &str) -> bool {
    ACCESSORIES.iter().any(|word| stem.contains(word))
        || stem.starts_with("mtp-")
        || (stem.contains("imatrix") && quant(stem).is_none())
}

/// The quant that a stem ends in or holds, such as `Q4_K_M` or `UD-IQ1_S`.
fn quant(stem: &str) -> Option<&str> {
    let starts = stem.match_indices(['-', '.']).map(|(at, _)| at + 1);
    let word_at = |start: usize| stem[start..].split(['-', '.']).next().unwrap_or_default();
    let is_quant = |&start: &usize| {
        let word = word_at(start).to_ascii_uppercase();
        let mut rests = TAG_STARTS.iter().filter_map(|prefix| word.strip_prefix(prefix));
        rests.any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    let start = std::iter::once(0).chain(starts).rfind(is_quant)?;
    let is_dynamic = stem[..start].to_ascii_uppercase().ends_with("UD-");
    Some(&stem[start - if is_dynamic { 3 } else { 0 }..start + word_at(start).len()])
}

/// The models that `tag` names best: by their whole name, their quant, or a word of their path.
fn tagged<'a>(models: &'a [String], tag: &str) -> Vec<&'a String> {
    let is_tag = |text: &str| text.eq_ignore_ascii_case(tag);
    let has_word = |name: &str| {
        let (name, tag) = (name.to_ascii_lowercase(), tag.to_ascii_lowercase());
        name.match_indices(&tag).any(|(at, _)| {
            (at == 0 || name[..at].ends_with(['-', '.', '/']))
                && name[at + tag.len()..].starts_with(['-', '.', '/'])
        })
    };
    let tests: [&dyn Fn(&str) -> bool; 3] = [
        &|name| is_tag(stem(name)) || is_tag(file_name(name)),
        &|name| quant(stem(name)).is_some_and(is_tag),
        &has_word,
    ];
    let passing = |test: &dyn Fn(&str) -> bool| models.iter().filter(|name| test(name)).collect();
    tests.into_iter().map(passing).find(|found: &Vec<_>| !found.is_empty()).unwrap_or_default()
}

/// The shortest tag by which [`choose`] picks `model` from `models`.
pub fn tag_of<'a>(models: &[String], model: &'a str) -> &'a str {
    quant(stem(model)).filter(|tag| tagged(models, tag) == [model]).unwrap_or(stem(model))
}

/// The one of [`models`] that a tag such as `Q4_K_M` names, or the usual one without a tag.
pub fn choose<'a>(models: &'a [String], tag: Option<&str>) -> Result<&'a str> {
    let found = match tag {
        Some(tag) => tagged(models, tag),
        None => {
            let usual = DEFAULT_TAGS.iter().flat_map(|tag| tagged(models, tag));
            usual.chain(models).take(1).collect()
        }
    };
    let tags = |among: Vec<&String>| {
        among.into_iter().map(|model| tag_of(models, model)).collect::<Vec<_>>().join(", ")
    };
    let tag = tag.unwrap_or_default();
    match found[..] {
        [model] => Ok(model),
        _ if models.is_empty() => bail!("it has no GGUF model"),
        [] => bail!("it has no {tag}; name one of {}", tags(models.iter().collect())),
        _ => bail!("it has more than one {tag}; name one of {}", tags(found)),
    }
}

pub fn is_mmproj(name: &str) -> bool {
    let file = file_name(name);
    file.to_ascii_lowercase().contains(MMPROJ) && has_extension(file) && !file.starts_with('.')
}

/// The vision tower of `model` among `files`, which lies in its folder or in one above that.
pub fn mmproj<'a>(files: &[&'a str], model: &str) -> Option<&'a str> {
    // This is a name's words without its quant, and without those that every tower may have.
    let subject = |name: &str| {
        let lower = stem(name).to_ascii_lowercase().replace("mmproj_", "mmproj-");
        let rest = quant(&lower).map_or(lower.clone(), |quant| lower.replace(quant, ""));
        let words = rest.split(['-', '.', '_']).filter(|word| ![MMPROJ, "model"].contains(word));
        words.collect::<String>()
    };
    let own = subject(model);
    // Where several models share a folder, a tower that is named after another is not this one's.
    let is_alone = models(files).iter().all(|other| subject(other) == own);
    let towers = files.iter().copied().filter(|name| {
        let folder = &name[..name.len() - file_name(name).len()];
        is_mmproj(name) && model.starts_with(folder) && (is_alone || own.contains(&subject(name)))
    });
    towers.min_by_key(|name| {
        let is_of = |kind: &&str| quant(stem(name)).is_some_and(|it| it.eq_ignore_ascii_case(kind));
        let shared = own.contains(&subject(name)).then(|| subject(name).len());
        (Reverse(shared), TOWER_TYPES.iter().position(is_of).unwrap_or(usize::MAX), *name)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILES: [&str; 12] = [
        "README.md",
        "imatrix_unsloth.gguf",
        "mmproj-F16.gguf",
        "mtp-M-7B-Q8_0.gguf",
        "._M-7B-Q2_K.gguf",
        "M-7B-Q2_K.gguf",
        "M-7B-Q2_K_L.gguf",
        "M-7B-UD-Q4_K_M.gguf",
        "M-7B-UD-IQ1_S.gguf",
        "M-7B.f16.GGUF",
        "Q4_K_M/M-7B-Q4_K_M-00002-of-00002.gguf",
        "Q4_K_M/M-7B-Q4_K_M-00001-of-00002.gguf",
    ];

    #[test]
    fn a_tag_picks_its_own_quant() {
        let models = models(FILES);
        for (tag, expected) in [
            (None, 11),
            (Some("q4_k_m"), 11),
            (Some("UD-Q4_K_M"), 7),
            (Some("IQ1_S"), 8),
            (Some("Q2_K"), 5),
            (Some("F16"), 9),
            (Some("M-7B-Q2_K_L.gguf"), 6),
        ] {
            assert_eq!(choose(&models, tag).unwrap(), FILES[expected], "{tag:?}");
        }
        assert_eq!(
            choose(&models, Some("Q8_0")).unwrap_err().to_string(),
            "it has no Q8_0; name one of Q2_K, Q2_K_L, UD-IQ1_S, UD-Q4_K_M, f16, Q4_K_M"
        );
    }

    #[test]
    fn two_models_of_one_quant_go_by_their_whole_names() {
        let models = models(["a-MTP-Q4_0.gguf", "b-Q4_0-imatrix.gguf"]);
        let error = choose(&models, Some("Q4_0")).unwrap_err().to_string();
        assert!(error.ends_with("name one of a-MTP-Q4_0, b-Q4_0-imatrix"), "{error}");
    }

    #[test]
    fn a_model_gets_its_own_tower_in_the_best_type() {
        assert_eq!(mmproj(&FILES, FILES[11]), Some("mmproj-F16.gguf"));
        let types =
            ["mmproj-F32.gguf", "mmproj-Q8_0.gguf", "mmproj-BF16.gguf", "._mmproj-BF16.gguf"];
        assert_eq!(mmproj(&types, "M.gguf"), Some(types[2]));
        let shared = [
            "A-3.5-Q4_0.gguf",
            "A-3.6-Q4_0.gguf",
            "B-Q4_0.gguf",
            "mmproj-A-3.5-BF16.gguf",
            "A-3.6.mmproj-Q8_0.gguf",
            "other/mmproj-F16.gguf",
        ];
        let towers = [0, 1, 2].map(|model| mmproj(&shared, shared[model]));
        assert_eq!(towers, [Some(shared[3]), Some(shared[4]), None]);
        assert_eq!(mmproj(&shared[2..4], shared[2]), Some(shared[3]));
    }

    #[test]
    fn any_part_names_the_whole_set() {
        assert_eq!(parts(FILES[10]), [FILES[11], FILES[10]]);
        for whole in ["a.gguf", "a-1-of-2.gguf", "a-00003-of-00002.gguf", "sha256-0f", "é"] {
            assert_eq!(parts(whole), [whole]);
        }
    }
}
