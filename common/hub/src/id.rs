//! Model ids: `owner/name`, with an optional `:TAG` and `@revision`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};

const DEFAULT_REVISION: &str = "main";
const MAX_PART_LEN: usize = 200;

/// A repository and a branch, tag or commit of it. Every part is safe in a URL and in a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelId {
    repo: String,
    tag: Option<String>,
    revision: String,
}

impl ModelId {
    /// The repository, as `owner/name`.
    pub fn repo(&self) -> &str {
        &self.repo
    }

    /// Which of the repository's models is meant, such as `Q4_K_M`.
    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    pub fn with_tag(&self, tag: Option<&str>) -> Self {
        Self { tag: tag.map(str::to_owned), ..self.clone() }
    }

    /// Whether it names a revision of its own, and not the default branch.
    pub fn is_pinned(&self) -> bool {
        self.revision != DEFAULT_REVISION
    }

    pub fn revision(&self) -> &str {
        &self.revision
    }

    /// The same repository at one commit.
    pub fn at(&self, commit: &str) -> Self {
        Self { revision: commit.to_owned(), ..self.clone() }
    }
}

impl FromStr for ModelId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (rest, revision) = text.split_once('@').unwrap_or((text, DEFAULT_REVISION));
        let (repo, tag) = rest.split_once(':').map_or((rest, None), |(id, tag)| (id, Some(tag)));
        // The cache spells the slash as "--", so a name holding one would be ambiguous there.
        let valid = repo.split('/').count() == 2
            && !repo.contains("--")
            && repo.split('/').chain(revision.split('/')).chain(tag).all(is_name);
        ensure!(
            valid,
            "{text:?} is not a hub id, which looks like owner/name, owner/name:QUANT or owner/name@revision"
        );
        Ok(Self {
            repo: repo.to_owned(),
            tag: tag.map(str::to_owned),
            revision: revision.to_owned(),
        })
    }
}

impl fmt::Display for ModelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repo)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        if self.is_pinned() { write!(f, "@{}", self.revision) } else { Ok(()) }
    }
}

fn is_name(part: &str) -> bool {
    (1..=MAX_PART_LEN).contains(&part.len())
        && !part.starts_with(['.', '-'])
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_print_as_they_were_typed() {
        for text in ["zai-org/GLM-5.2", "a/b@v1.0", "a/b@refs/pr/3", "a/b:Q4_K_M", "a/b:F16@v1"] {
            assert_eq!(text.parse::<ModelId>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn paths_are_not_ids() {
        for text in [
            "", "model", "./a", "../a", "/a/b", "a/b/c", "a/b/", "a b/c", "a/b@", "a/b@../c",
            "a/b:",
        ] {
            assert!(text.parse::<ModelId>().is_err(), "{text}");
        }
    }
}
