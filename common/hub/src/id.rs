//! Model ids: `owner/name`, with an optional `@revision`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};

const DEFAULT_REVISION: &str = "main";
const MAX_PART_LEN: usize = 96;

/// A repository and a branch, tag or commit of it. Every part is safe in a URL and in a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelId {
    repo: String,
    revision: String,
}

impl ModelId {
    /// The repository, as `owner/name`.
    pub fn repo(&self) -> &str {
        &self.repo
    }

    pub fn revision(&self) -> &str {
        &self.revision
    }

    /// The same repository at one commit.
    pub fn at(&self, commit: &str) -> Self {
        Self { repo: self.repo.clone(), revision: commit.to_owned() }
    }
}

impl FromStr for ModelId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (repo, revision) = text.split_once('@').unwrap_or((text, DEFAULT_REVISION));
        // The cache spells the slash as "--", so a name holding one would be ambiguous there.
        let valid = repo.split('/').count() == 2
            && !repo.contains("--")
            && repo.split('/').chain(revision.split('/')).all(is_name);
        ensure!(
            valid,
            "{text:?} is not a hub id, which looks like owner/name or owner/name@revision"
        );
        Ok(Self { repo: repo.to_owned(), revision: revision.to_owned() })
    }
}

impl fmt::Display for ModelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision.as_str() {
            DEFAULT_REVISION => f.write_str(&self.repo),
            revision => write!(f, "{}@{revision}", self.repo),
        }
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
        for text in ["zai-org/GLM-5.2", "a/b@v1.0", "a/b@refs/pr/3"] {
            assert_eq!(text.parse::<ModelId>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn paths_are_not_ids() {
        for text in
            ["", "model", "./a", "../a", "/a/b", "a/b/c", "a/b/", "a b/c", "a/b@", "a/b@../c"]
        {
            assert!(text.parse::<ModelId>().is_err(), "{text}");
        }
    }
}
