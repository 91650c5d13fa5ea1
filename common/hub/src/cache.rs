//! One model's part of the cache of `huggingface_hub`.
//!
//! ```text
//! models--OWNER--NAME/refs/REVISION          the commit that a branch or tag named
//! models--OWNER--NAME/trees/COMMIT.json      the file list
//! models--OWNER--NAME/blobs/HASH             contents, or a link into a store that models share
//! models--OWNER--NAME/snapshots/COMMIT/FILE  links to the blobs
//! models--OWNER--NAME/coli/refs/REVISION     the commit that coli last finished downloading
//! .locks/models--OWNER--NAME/HASH.lock       held while a blob is written
//! ```

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coli_host::json;

use crate::download::{cannot_write, create_parent, incomplete_path, open_to_update};
use crate::hash::{is_sha1, is_sha256};
use crate::id::ModelId;
use crate::listing::Listing;

/// The cache of one model, and the revision of it that is wanted. It never uses the network.
pub struct ModelCache {
    id: ModelId,
    root: PathBuf,
    locks: PathBuf,
}

impl ModelCache {
    pub(crate) fn new(cache: &Path, id: &ModelId) -> Self {
        let name = format!("models--{}", id.repo().replace('/', "--"));
        Self { id: id.clone(), root: cache.join(&name), locks: cache.join(".locks").join(&name) }
    }

    /// The cache that `folder` is a snapshot in, at that snapshot's commit.
    pub fn of_snapshot(folder: &Path) -> Option<Self> {
        let folder = folder.canonicalize().ok()?;
        let root = folder.parent().filter(|parent| parent.ends_with("snapshots"))?.parent()?;
        let repo = root.file_name()?.to_str()?.strip_prefix("models--")?.replace("--", "/");
        let commit = folder.file_name()?.to_str().filter(|name| is_sha1(name))?;
        Some(Self::new(root.parent()?, &format!("{repo}@{commit}").parse().ok()?))
    }

    /// The ids of the models that have a folder in `cache`, in order.
    pub(crate) fn ids_in(cache: &Path) -> Vec<ModelId> {
        let id = |folder: PathBuf| {
            folder.file_name()?.to_str()?.strip_prefix("models--")?.replace("--", "/").parse().ok()
        };
        let mut ids: Vec<ModelId> = entries(cache).filter_map(id).collect();
        ids.sort_by_key(ModelId::to_string);
        ids
    }

    /// The folder that holds every revision and file of the model.
    pub fn folder(&self) -> &Path {
        &self.root
    }

    /// Every commit that has a snapshot, the latest download first.
    pub fn snapshots(&self) -> Vec<String> {
        let mut snapshots: Vec<_> = entries(&self.root.join("snapshots")).collect();
        snapshots
            .sort_by_cached_key(|path| Reverse(path.metadata().and_then(|m| m.modified()).ok()));
        let names =
            snapshots.iter().filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
        names.filter(|name| is_sha1(name)).collect()
    }

    pub fn id(&self) -> &ModelId {
        &self.id
    }

    /// The commits that the revision names or has named here, the best first.
    ///
    /// The Python client moves `refs/` to the latest commit whenever it fetches one file, which
    /// must not hide a finished download. So coli's own record follows it, and then any commit
    /// that no other revision accounts for, since another client may have downloaded the earlier one.
    pub fn commits(&self) -> Vec<String> {
        let revision = self.id.revision();
        if is_sha1(revision) {
            return vec![revision.to_owned()];
        }
        let [shared, own] = self.ref_folders().map(|folder| read_ref(&folder.join(revision)));
        let earlier = if shared.is_some() { self.unnamed() } else { Vec::new() };
        shared.into_iter().chain(own).chain(earlier).collect()
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// A folder for what other tools must not mistake for this model's files, such as parts of
    /// them. It is inside the model's folder, so that deleting the model deletes it too.
    pub fn assets(&self) -> PathBuf {
        self.root.join("coli")
    }

    /// The hash that each of these files of a snapshot should have, where it is known.
    ///
    /// Older Python clients keep no file list, but a link names its blob. Only that first link
    /// counts: the store that models share names the same bytes by another kind of hash.
    pub fn hashes(&self, commit: &str, names: &[String]) -> Vec<Option<String>> {
        let listing = self.listing(commit);
        let listed = |name: &str| Some(listing.as_ref()?.files.get(name)?.hash().to_owned());
        let linked = |name: &str| {
            let blob = self.snapshot(commit).join(name).read_link().ok()?;
            let hash = blob.file_name()?.to_str()?;
            let is_blob = blob.parent()?.ends_with("blobs") && (is_sha256(hash) || is_sha1(hash));
            is_blob.then(|| hash.to_owned())
        };
        names.iter().map(|name| listed(name).or_else(|| linked(name))).collect()
    }

    pub(crate) fn blob(&self, hash: &str) -> PathBuf {
        self.root.join("blobs").join(hash)
    }

    pub(crate) fn listing(&self, commit: &str) -> Option<Listing> {
        json::read::<Listing>(&self.tree(commit)).and_then(Listing::validated).ok()
    }

    /// Makes `commit` the one that the revision means from now on.
    pub(crate) fn record(&self, commit: &str, listing: &Listing) -> Result<()> {
        let (revision, [shared, own]) = (self.id.revision(), self.ref_folders());
        let is_new = self.listing(commit).is_none();
        if is_new {
            coli_host::write_atomic(&self.tree(commit), &serde_json::to_vec_pretty(listing)?)?;
        }
        let refs = match revision == commit {
            false => vec![shared.join(revision), own.join(revision)],
            // A commit that was fetched only by its hash must never be taken for a branch's.
            true => Vec::from_iter(is_new.then(|| own.join(commit))),
        };
        let mut stale = refs.iter().filter(|path| read_ref(path).as_deref() != Some(commit));
        stale.try_for_each(|path| coli_host::write_atomic(path, commit.as_bytes()))
    }

    /// Gives a blob its name in a snapshot.
    pub(crate) fn link(&self, commit: &str, name: &str, hash: &str) -> Result<()> {
        let path = self.snapshot(commit).join(name);
        let to_root: PathBuf = std::iter::repeat_n("..", name.split('/').count() + 1).collect();
        create_parent(&path)?;
        // The link is renamed into place, so that a process that reads the file never misses it.
        let new_link = incomplete_path(&path);
        let _ = fs::remove_file(&new_link);
        // exFAT and most Windows accounts have no links. The Python client moves the file too.
        symlink(to_root.join("blobs").join(hash), &new_link)
            .and_then(|()| fs::rename(&new_link, &path))
            .or_else(|_| coli_host::rename(&self.blob(hash), &path))
            .with_context(|| cannot_write(&path))
    }

    /// Waits until no other process is writing this blob. Dropping the file releases it.
    pub(crate) fn lock_blob(&self, name: &str, hash: &str) -> Result<File> {
        lock(&self.locks.join(format!("{hash}.lock")), name)
    }

    /// The Python client's refs, and then coli's own.
    fn ref_folders(&self) -> [PathBuf; 2] {
        [self.root.join("refs"), self.assets().join("refs")]
    }

    /// The commits that have a snapshot but no ref, the latest download first.
    fn unnamed(&self) -> Vec<String> {
        let named: Vec<_> = self.ref_folders().iter().flat_map(|path| refs_in(path)).collect();
        self.snapshots().into_iter().filter(|commit| !named.contains(commit)).collect()
    }

    fn tree(&self, commit: &str) -> PathBuf {
        self.root.join("trees").join(format!("{commit}.json"))
    }
}

/// Takes the lock file at `path`, waiting for any process that is downloading `what`. Dropping
/// the file releases it.
pub fn lock(path: &Path, what: &str) -> Result<File> {
    create_parent(path)?;
    let file = open_to_update(path).with_context(|| cannot_write(path))?;
    // Where the file system has no locks, the checksum still catches a collision.
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        tracing::info!("another process is downloading {what}; waiting for {}", path.display());
        file.lock().with_context(|| format!("cannot lock {}", path.display()))?;
    }
    Ok(file)
}

fn read_ref(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|commit| is_sha1(commit))
}

/// The commits that the refs under `path` name. A revision such as `refs/pr/3` makes subfolders.
fn refs_in(path: &Path) -> Vec<String> {
    read_ref(path).into_iter().chain(entries(path).flat_map(|entry| refs_in(&entry))).collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}
