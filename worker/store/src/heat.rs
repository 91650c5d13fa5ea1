//! How often each expert has been used, kept between runs.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coli_checkpoint::Checkpoint;
use coli_checkpoint::expert::ExpertId;
use xxhash_rust::xxh3::xxh3_64;

use super::keys::Keys;

const MAGIC: &[u8; 8] = b"COLIHEAT";
const VERSION: u32 = 1;
/// Past this many uses of the average expert, old uses fade to make room for new ones.
const MOST_MEAN_USES: f32 = 4096.0;

/// One model's heat: a count for every expert, in order of layer and then expert. Draft layers
/// come last and not every run has them, so the file may be longer or shorter than a run's table.
pub struct HeatFile {
    path: PathBuf,
    experts: usize,
}

enum Contents {
    Counts(Vec<f32>),
    Newer(u32),
    Damaged,
}

impl HeatFile {
    pub fn new(state_dir: &Path, fingerprint: &str, experts: usize) -> Self {
        Self { path: state_dir.join("heat").join(format!("{fingerprint}.heat")), experts }
    }

    /// The saved counts, padded to at least this run's experts. A damaged file is set aside.
    pub fn load(&self) -> Result<Option<Vec<f32>>> {
        let shown = self.path.display();
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other.with_context(|| format!("cannot read {shown}"))?,
        };
        match decode(&bytes) {
            Contents::Counts(mut counts) => {
                counts.resize(counts.len().max(self.experts), 0.0);
                Ok(Some(counts))
            }
            Contents::Newer(version) => bail!("{shown} has version {version}; upgrade coli"),
            Contents::Damaged => {
                let aside = self.path.with_extension("damaged");
                // Another process may have moved it first.
                let _ = fs::rename(&self.path, &aside);
                tracing::warn!(
                    "{shown} is damaged and was set aside as {}; expert heat starts afresh",
                    aside.display()
                );
                Ok(None)
            }
        }
    }

    /// Adds `uses` to the file as it is now, which another process may have changed, or to
    /// `fallback` if there is none.
    pub fn add(&self, uses: &[f32], fallback: &[f32]) -> Result<()> {
        let lock = || {
            fs::create_dir_all(self.path.parent().unwrap_or(&self.path))?;
            File::create(self.path.with_extension("lock"))
        };
        let lock = lock().with_context(|| format!("cannot write {}", self.path.display()))?;
        // The file is replaced atomically, so a file system without locks can only lose counts.
        lock.lock().ok();
        let mut counts = self.load()?.unwrap_or_else(|| fallback.to_vec());
        let fade = (MOST_MEAN_USES * counts.len() as f32 / counts.iter().sum::<f32>()).min(1.0);
        counts.iter_mut().zip(uses).for_each(|(count, uses)| *count = *count * fade + uses);
        coli_host::write_atomic(&self.path, &encode(&counts))
    }
}

fn encode(counts: &[f32]) -> Vec<u8> {
    let mut bytes = [MAGIC.as_slice(), &VERSION.to_le_bytes()].concat();
    bytes.extend((counts.len() as u32).to_le_bytes());
    bytes.extend(counts.iter().flat_map(|count| count.to_le_bytes()));
    bytes.extend(xxh3_64(&bytes).to_le_bytes());
    bytes
}

fn decode(bytes: &[u8]) -> Contents {
    let words = bytes
        .split_last_chunk()
        .filter(|(body, checksum)| xxh3_64(body) == u64::from_le_bytes(**checksum))
        .and_then(|(body, _)| body.strip_prefix(MAGIC));
    let Some(([version, count, counts @ ..], _)) = words.map(<[u8]>::as_chunks) else {
        return Contents::Damaged;
    };
    let counts: Vec<f32> = counts.iter().copied().map(f32::from_le_bytes).collect();
    let sound = u32::from_le_bytes(*count) as usize == counts.len()
        && counts.iter().all(|count| (0.0..1e20).contains(count));
    match u32::from_le_bytes(*version) {
        VERSION if sound => Contents::Counts(counts),
        version if version > VERSION => Contents::Newer(version),
        _ => Contents::Damaged,
    }
}

/// The counts in the first of `files` that has any, or else colibri's from the model's folder, or
/// else zeros.
pub fn initial(files: &[HeatFile], checkpoint: &Checkpoint, keys: &Keys) -> Vec<f32> {
    let load = |file: &HeatFile| {
        file.load().inspect_err(|error| tracing::warn!("{error:#}; ignoring it")).ok()?
    };
    let saved = files.iter().find_map(load).map(|counts| counts[..keys.count()].to_vec());
    saved.unwrap_or_else(|| {
        let mut counts = vec![0.0; keys.count()];
        for [layer, expert, count] in colibri_usage(checkpoint, keys).unwrap_or_default() {
            if let Ok(key) = keys.key(ExpertId { layer, expert }) {
                counts[key] += count as f32;
            }
        }
        counts
    })
}

/// The (layer, expert, count) records of colibri's `.coli_usage`, if it is this model's.
fn colibri_usage(checkpoint: &Checkpoint, keys: &Keys) -> Option<Vec<[u32; 3]>> {
    let (path, config) = (checkpoint.folder().join(".coli_usage"), checkpoint.config());
    let text = fs::read(&path).ok()?;
    let layers = config.get("text_config").unwrap_or(config)["num_hidden_layers"].as_i64()?;
    let experts = keys.catalog().layers.first()?.count.into();
    let records =
        parse_usage(str::from_utf8(&text).ok(), config["model_type"].as_str()?, layers, experts);
    match records {
        Some(_) => tracing::info!("taking expert heat from {}", path.display()),
        None => tracing::info!("ignoring {}: it is another model's or engine's", path.display()),
    }
    records
}

fn parse_usage(
    text: Option<&str>,
    engine: &str,
    layers: i64,
    experts: i64,
) -> Option<Vec<[u32; 3]>> {
    let numbers: Vec<i64> =
        text?.split_whitespace().map(|word| word.parse().ok()).collect::<Option<_>>()?;
    let fnv1a = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(16_777_619);
    let engine = i64::from(engine.bytes().fold(2_166_136_261, fnv1a));
    let mut records = Vec::new();
    for &record in numbers.as_chunks::<3>().0 {
        match (record, record.map(u32::try_from)) {
            ([-1, shape @ ..], _) if shape != [layers, experts] => return None,
            ([-2, version, hash], _) if version > 1 || hash != engine => return None,
            (_, [Ok(layer), Ok(expert), Ok(count)]) => records.push([layer, expert, count]),
            _ => {}
        }
    }
    Some(records)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn heat_file(folder: &Path) -> HeatFile {
        HeatFile::new(folder, "model", 3)
    }

    #[test]
    fn writers_that_share_a_folder_add_up() {
        let folder = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            for uses in [[1.0, 0.0, 1.0], [0.0, 2.0, 1.0]] {
                let file = heat_file(folder.path());
                scope.spawn(move || (0..3).for_each(|_| file.add(&uses, &[10.0; 3]).unwrap()));
            }
        });
        assert_eq!(heat_file(folder.path()).load().unwrap().unwrap(), [13.0, 16.0, 16.0]);
    }

    #[test]
    fn runs_with_and_without_draft_layers_share_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let (plain, drafting) =
            (heat_file(folder.path()), HeatFile::new(folder.path(), "model", 4));
        plain.add(&[1.0; 3], &[0.0; 3]).unwrap();
        drafting.add(&[1.0; 4], &[0.0; 4]).unwrap();
        plain.add(&[1.0; 3], &[0.0; 3]).unwrap();
        assert_eq!(drafting.load().unwrap().unwrap(), [3.0, 3.0, 3.0, 1.0]);
    }

    #[test]
    fn old_heat_fades() {
        let folder = tempfile::tempdir().unwrap();
        let file = heat_file(folder.path());
        file.add(&[0.0, 5.0, 0.0], &[1e9, 0.0, 0.0]).unwrap();
        assert_eq!(file.load().unwrap().unwrap()[0].round(), 3.0 * MOST_MEAN_USES);
    }

    #[test]
    fn any_damage_is_set_aside_but_a_newer_version_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let file = heat_file(folder.path());
        let good = encode(&[1.0, 2.0, 3.0]);
        for position in 0..good.len() {
            let mut flipped = good.clone();
            flipped[position] ^= 1;
            assert!(matches!(decode(&flipped), Contents::Damaged));
            assert!(matches!(decode(&good[..position]), Contents::Damaged));
        }
        coli_host::write_atomic(&file.path, &encode(&[1.0, f32::NAN, 3.0])).unwrap();
        assert!(file.load().unwrap().is_none());
        assert!(!file.path.exists() && file.path.with_extension("damaged").exists());

        let mut newer = b"COLIHEAT\x02\0\0\0anything".to_vec();
        newer.extend(xxh3_64(&newer).to_le_bytes());
        fs::write(&file.path, &newer).unwrap();
        assert!(file.add(&[1.0; 3], &[0.0; 3]).is_err());
        assert_eq!(fs::read(&file.path).unwrap(), newer);
    }

    #[test]
    fn colibri_usage_is_taken_only_from_the_same_model() {
        let parse = |text| parse_usage(Some(text), "glm_moe_dsa", 78, 256);
        let written = "-1 78 256\n-2 1 3815245270\n3 17 4021\n-9 0 0\n78 5 12\n";
        assert_eq!(parse(written), Some(vec![[3, 17, 4021], [78, 5, 12]]));
        assert_eq!(parse("3\t17 1 4 -2 1"), Some(vec![[3, 17, 1]]));
        assert_eq!(parse(""), Some(vec![]));
        for foreign in ["-1 61 256\n3 1 1", "-2 2 3815245270", "-2 1 7", "IKU1\0\0"] {
            assert_eq!(parse(foreign), None);
        }
    }

    #[test]
    fn fuzzed_heat_gives_usable_counts_or_none() {
        let sample = encode(&[1.0, 0.0, 2.5]);
        coli_testkit::fuzz::run(2000, [&sample[..sample.len() - 8]], |body| {
            let sealed = [body, &xxh3_64(body).to_le_bytes()].concat();
            let Contents::Counts(counts) = decode(&sealed) else { return false };
            assert!(counts.iter().all(|count| count.is_finite() && *count >= 0.0));
            true
        });
    }

    #[test]
    fn fuzzed_colibri_usage_is_read_or_ignored() {
        coli_testkit::fuzz::run(
            2000,
            ["-1 78 256\n-2 1 3815245270\n3 17 4021\n78 5 12\n"],
            |text| parse_usage(str::from_utf8(text).ok(), "glm_moe_dsa", 78, 256).is_some(),
        );
    }
}
