//! Whether this machine's disks hold what a model would still add to them.

use std::path::{Path, PathBuf};

use anyhow::Result;
use coli_convert::source::{self, Lacking};
use serde::Serialize;

use crate::workload::Workload;

/// Folders whose free space differs by less than this share are taken to be on one disk. Device
/// numbers would miss the volumes that share a pool, as in APFS and Btrfs.
const ALIKE: f64 = 0.002;

/// What is still to be written to a folder, and the room on its disk, in bytes.
#[derive(Clone, Debug, Serialize)]
pub struct Shortfall {
    pub folder: PathBuf,
    pub needed: u64,
    pub free: u64,
}

/// What a model would still write: its download, and the copy that `--quant` makes.
#[derive(Default)]
pub struct Space {
    pub(super) download: Option<Shortfall>,
    pub(super) copy: Option<Shortfall>,
}

impl Space {
    /// Looks at the hub's cache and the state folder, without using the network.
    pub fn of(
        model: &str,
        workload: &Workload,
        state_dir: &Path,
        dense_only: bool,
    ) -> Result<Self> {
        let Lacking { download, copy } =
            source::lacking(model, &workload.family, workload.quant, state_dir)?;
        let part = |folder: PathBuf, needed| {
            coli_host::free_space(&folder).map(|free| Shortfall { folder, needed, free })
        };
        let (download_bytes, copy_bytes) = match dense_only && download.is_some() {
            true => {
                (workload.dense_download_bytes, workload.converted_bytes.min(workload.needs.dense))
            }
            false => (workload.download_bytes, workload.converted_bytes),
        };
        Ok(Self {
            download: download.map(|folder| part(folder, download_bytes)).transpose()?,
            copy: copy.then(|| part(state_dir.to_owned(), copy_bytes)).transpose()?,
        })
    }

    pub fn is_downloaded(&self) -> bool {
        self.download.is_none()
    }

    /// The first disk that is too small.
    pub fn shortfall(&self) -> Option<Shortfall> {
        let mut parts: Vec<_> = self.download.iter().chain(&self.copy).cloned().collect();
        if let [download, copy] = &mut parts[..]
            && download.free.abs_diff(copy.free) as f64 <= ALIKE * download.free as f64
        {
            download.needed += copy.needed;
        }
        parts.into_iter().find(|part| part.needed > part.free)
    }
}
