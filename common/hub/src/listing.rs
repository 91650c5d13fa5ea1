//! Which commit a revision names, and which files that commit has.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use reqwest::Url;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::hash::{is_sha1, is_sha256};
use crate::http::Http;
use crate::id::ModelId;
use crate::refusal::{self, header};
use crate::retry::{Failure, LOOKUP_RETRIES};

const FORMAT_VERSION: u32 = 1;
const MAX_REPLY_BYTES: u64 = 64 << 20;
const MAX_PAGES: usize = 200;
const MAX_FILE_BYTES: u64 = 1 << 44;

/// The files of one commit, in the form that `huggingface_hub` keeps under `trees/`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Listing {
    format_version: u32,
    pub(crate) files: BTreeMap<String, Entry>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) size: u64,
    blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    xet_hash: Option<String>,
}

impl Entry {
    /// The content's hash, which also names it in the cache: SHA-256 in LFS, else Git's SHA-1.
    pub(crate) fn hash(&self) -> &str {
        self.lfs_sha256.as_ref().unwrap_or(&self.blob_id)
    }
}

impl Listing {
    /// Checks the entries. Names and hashes become paths, so none may lead out of the cache.
    pub(crate) fn validated(self) -> Result<Self> {
        ensure!(self.format_version == FORMAT_VERSION, "the file list has an unknown version");
        for (name, entry) in &self.files {
            let is_plain = |part: &str| !["", ".", ".."].contains(&part) && !part.contains('\\');
            let is_hash = if entry.lfs_sha256.is_some() { is_sha256 } else { is_sha1 };
            ensure!(
                name.split('/').all(is_plain)
                    && !(cfg!(windows) && name.contains(':'))
                    && is_hash(entry.hash())
                    && entry.size <= MAX_FILE_BYTES,
                "the file list has an impossible entry, {name:?}; check HF_ENDPOINT"
            );
        }
        Ok(self)
    }
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct TreeItem {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<Lfs>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

/// Asks the hub for the commit that `id` names now, and for its files.
pub(crate) fn fetch(http: &Http, id: &ModelId) -> Result<(String, Listing)> {
    let api = |route, revision| {
        http.url(["api", "models"].into_iter().chain(id.repo().split('/')).chain([route, revision]))
    };
    let (Revision { sha: commit }, _) = get_json(http, id, &api("revision", id.revision())?)?;
    ensure!(is_sha1(&commit), "the reply names no commit; check HF_ENDPOINT");

    let mut url = api("tree", &commit)?;
    url.set_query(Some("recursive=true&expand=false"));
    let mut files = BTreeMap::new();
    for _ in 0..MAX_PAGES {
        let (items, next): (Vec<TreeItem>, _) = get_json(http, id, &url)?;
        for item in items.into_iter().filter(|item| item.kind == "file") {
            let entry = Entry {
                size: item.size,
                blob_id: item.oid,
                lfs_size: item.lfs.is_some().then_some(item.size),
                lfs_sha256: item.lfs.map(|lfs| lfs.oid),
                xet_hash: item.xet_hash,
            };
            // Anyone may list a gated model, but its hashes are asterisks until access is granted.
            if entry.hash().starts_with('*') {
                return Err(refusal::gated(http.settings.token.is_some()));
            }
            files.insert(item.path, entry);
        }
        // Mirrors pass on links that name the hub itself, so only the query is followed.
        match next {
            Some(next) => url.set_query(next.query()),
            None => {
                return Ok((
                    commit,
                    Listing { format_version: FORMAT_VERSION, files }.validated()?,
                ));
            }
        }
    }
    bail!("the file list runs past {MAX_PAGES} pages; this is not a model repository")
}

/// One page of an API reply, and the address of the next.
fn get_json<T: DeserializeOwned>(http: &Http, id: &ModelId, url: &Url) -> Result<(T, Option<Url>)> {
    http.retry(id.repo(), LOOKUP_RETRIES, || {
        let response = http.get(url)?;
        let links = header(response.headers(), "link");
        let next = links
            .and_then(|links| links.split(',').find(|link| link.contains("rel=\"next\"")))
            .and_then(|link| url.join(link.split_once('<')?.1.split_once('>')?.0).ok());
        let mut body = Vec::new();
        let read = response.take(MAX_REPLY_BYTES).read_to_end(&mut body);
        read.map_err(|error| Failure::broken(error, false))?;
        let value = serde_json::from_slice(&body)
            .context("the reply is not the hub's; check HF_ENDPOINT and any proxy or login page")?;
        Ok((value, next))
    })
}
