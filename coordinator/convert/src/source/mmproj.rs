//! Copying a GGUF's vision tower into a folder that is made from that GGUF.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coli_checkpoint::Checkpoint;
use coli_gguf::{MMPROJ_FILE, mmproj_beside};
use coli_host::progress::Progress;
use coli_hub::Repo;
use coli_models::has_tower;

use super::remote::Remote;

pub(crate) enum Mmproj<'a> {
    Local(PathBuf),
    OnHub(&'a Repo, &'a str),
}

impl<'a> Mmproj<'a> {
    /// The tower of `source`, which is on the hub if there is a `remote`, if it can be run.
    pub fn of(source: &Checkpoint, remote: Option<&'a Remote>) -> Option<Self> {
        let found = match remote {
            Some(remote) => Self::OnHub(&remote.repo, remote.mmproj()?),
            None => Self::Local(mmproj_beside(source.location())?),
        };
        has_tower(source.config()).then_some(found)
    }

    pub fn len(&self) -> Result<u64> {
        match self {
            Self::Local(path) => Ok(path.metadata()?.len()),
            Self::OnHub(repo, name) => repo.size(name),
        }
    }

    pub fn copy_into(&self, folder: &Path) -> Result<()> {
        let target = folder.join(MMPROJ_FILE);
        match self {
            Self::Local(path) => {
                // A server may be reading the earlier copy, so that is replaced and not overwritten.
                let partial = target.with_added_extension("tmp");
                let copy = || {
                    let mut file = File::create(&partial)?;
                    io::copy(&mut File::open(path)?, &mut file)?;
                    coli_host::sync(&file).and_then(|()| coli_host::rename(&partial, &target))
                };
                copy().with_context(|| {
                    format!("cannot copy {} to {}", path.display(), target.display())
                })
            }
            Self::OnHub(repo, name) => {
                let progress = Progress::bytes("downloading the vision tower", self.len()?);
                repo.download_to(name, &target, &progress)
            }
        }
    }
}
