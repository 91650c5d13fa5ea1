//! Finding the GGUF model that a local path means.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::header::MAGIC;
use crate::names;

/// Holds a GGUF's keys in a folder that was made from it, such as a conversion.
pub const KEYS_FILE: &str = "gguf-keys.bin";
/// A GGUF's vision tower in such a folder.
pub const MMPROJ_FILE: &str = "mmproj.gguf";

/// Whether a file is meant as a GGUF. Ollama's have no extension, and a damaged one no magic.
pub fn is_gguf(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let has_magic = || {
        let mut start = [0; 4];
        let read = File::open(path).and_then(|file| coli_host::read_exact_at(&file, &mut start, 0));
        read.is_ok() && start == *MAGIC
    };
    path.is_file() && (names::has_extension(&name) || name.starts_with("sha256-") || has_magic())
}

/// The files in `folder` and in `depth` levels of folders below it, as paths from there with `/`.
pub fn files_under(folder: &Path, depth: usize) -> Vec<String> {
    let mut files = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        if entry.path().is_file() {
            files.push(name);
        } else if depth > 0 && !name.starts_with('.') {
            let below = files_under(&entry.path(), depth - 1);
            files.extend(below.iter().map(|file| format!("{name}/{file}")));
        }
    }
    files
}

/// A file of the GGUF model at `path`, which is any of its parts or a folder that holds no other
/// model. It is the first part unless that is missing. Safetensors in a folder come first.
pub fn model_file(path: &Path) -> Result<Option<PathBuf>> {
    if !path.is_dir() {
        return Ok(is_gguf(path).then(|| earliest_part(path)));
    }
    let own = files_under(path, 0);
    if own.iter().any(|name| name.ends_with(".safetensors") || name == KEYS_FILE) {
        return Ok(None);
    }
    // A large quant lies in a folder of its own.
    let models = Some(names::models(own)).filter(|models| !models.is_empty());
    match &models.unwrap_or_else(|| names::models(files_under(path, 1)))[..] {
        [] => Ok(None),
        [model] => Ok(Some(earliest_part(&path.join(model)))),
        several => bail!(
            "{} holds {} GGUF models; name the file of one:\n  {}",
            path.display(),
            several.len(),
            several.join("\n  ")
        ),
    }
}

fn earliest_part(path: &Path) -> PathBuf {
    let parts = path.file_name().and_then(|name| name.to_str()).map(names::parts);
    let mut paths = parts.into_iter().flatten().map(|name| path.with_file_name(name));
    paths.find(|part| part.is_file()).unwrap_or_else(|| path.to_owned())
}

/// The file that has the keys of the model at `path`, if that is a GGUF or was made from one.
pub fn keys_file(path: &Path) -> Result<Option<PathBuf>> {
    let Some(file) = model_file(path)? else {
        return Ok(Some(path.join(KEYS_FILE)).filter(|kept| kept.is_file()));
    };
    let first = file.file_name().and_then(|name| name.to_str()).map(names::first_part);
    Ok(Some(first.map_or(file.clone(), |first| file.with_file_name(first))))
}

/// The vision tower of the GGUF at `path`, or of the folder there that was made from one.
pub fn mmproj_beside(path: &Path) -> Option<PathBuf> {
    let file = std::path::absolute(keys_file(path).ok()??).ok()?;
    let (name, folder) = (file.file_name()?.to_str()?, file.parent()?);
    let within = |folder: &Path| {
        let files = files_under(folder, 0);
        let files: Vec<_> = files.iter().map(String::as_str).collect();
        names::mmproj(&files, name).map(|tower| folder.join(tower))
    };
    // A large quant lies in a folder that is named after it, below the tower that all quants share.
    let is_below = folder.file_name().is_some_and(|own| name.contains(&*own.to_string_lossy()));
    within(folder).or_else(|| within(folder.parent().filter(|_| is_below)?))
}
