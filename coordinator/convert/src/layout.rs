//! Which files a container has, and which job fills each part of them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use coli_checkpoint::expert::ExpertLayer;
use coli_checkpoint::{
    CONTAINER_VERSION, Checkpoint, Extent, Manifest, PackedExperts, PackedMatrix, Stored,
    TOWER_FILE,
};
use coli_kernels::format::{Dtype, Format};

use crate::recipe::{ConvertedLayer, ConvertedMatrix, Recipe, records_tensor};
use crate::safetensors::Table;

const DENSE_FILE: &str = "dense.safetensors";

/// The checksum of each finished job, by its key.
pub(crate) type Checksums = HashMap<String, u64>;

pub(crate) struct Layout<'a> {
    pub files: Vec<OutputFile>,
    /// They are sorted by the last source shard that each needs.
    pub jobs: Vec<Job<'a>>,
    recipe: &'a Recipe,
}

pub(crate) struct OutputFile {
    pub name: String,
    pub header: Vec<u8>,
    pub len: u64,
}

/// One tensor or one expert: the unit of work, of checksums and of resuming.
pub(crate) struct Job<'a> {
    pub key: String,
    pub work: Work<'a>,
    pub reads: Vec<Extent>,
    /// Its `file` counts in [`Layout::files`], and those of `reads` in the source.
    pub writes: Extent,
}

pub(crate) enum Work<'a> {
    Copy,
    Matrix { stored: &'a Stored, format: Format },
    Expert { from: &'a ExpertLayer, to: &'a ExpertLayer, expert: u32 },
}

impl Job<'_> {
    pub fn bytes_read(&self) -> u64 {
        self.reads.iter().map(|extent| extent.len).sum()
    }

    pub fn last_shard(&self) -> usize {
        self.reads.iter().map(|extent| extent.file).max().unwrap_or(0)
    }
}

fn record_key(layer: u32, expert: usize) -> String {
    format!("{}[{expert}]", records_tensor(layer))
}

/// The checksums that a finished container's manifest gives.
pub(crate) fn listed_checksums(manifest: &Manifest) -> Checksums {
    let matrices = manifest.matrices.iter().map(|(key, matrix)| (key.clone(), matrix.checksum));
    let records = manifest.experts.iter().flat_map(|(&layer, experts)| {
        let checksums = experts.checksums.iter().enumerate();
        checksums.map(move |(expert, &checksum)| (record_key(layer, expert), checksum))
    });
    matrices.chain(records).chain(manifest.tensors.clone()).chain(manifest.tower.clone()).collect()
}

impl<'a> Layout<'a> {
    pub fn new(source: &Checkpoint, recipe: &'a Recipe) -> Result<Self> {
        let mut layout = Self { files: Vec::new(), jobs: Vec::new(), recipe };
        layout.add_tensors(source, DENSE_FILE, &recipe.matrices, &recipe.plain)?;
        if !recipe.tower.is_empty() {
            layout.add_tensors(source, TOWER_FILE, [], &recipe.tower)?;
        }
        for ConvertedLayer { from, to } in &recipe.experts {
            layout.add_experts(source, from, to)?;
        }
        layout.jobs.sort_by_key(|job| (job.last_shard(), job.reads.iter().min().copied()));
        Ok(layout)
    }

    /// Whether a job copies a tensor of the vision tower.
    pub fn is_of_tower(&self, job: &Job) -> bool {
        self.recipe.tower.contains(&job.key)
    }

    fn add_tensors(
        &mut self,
        source: &Checkpoint,
        file: &str,
        matrices: impl IntoIterator<Item = (&'a String, &'a ConvertedMatrix)>,
        plain: &BTreeSet<String>,
    ) -> Result<()> {
        let (mut table, mut jobs) = (Table::default(), Vec::new());
        let extent = |offset, len| Extent { file: 0, offset, len };
        for (key, ConvertedMatrix { stored, format }) in matrices {
            let len = format.matrix_bytes(stored.rows, stored.cols);
            let writes = extent(table.add(key, Dtype::U8, &[len]), len as u64);
            let work = Work::Matrix { stored, format: *format };
            jobs.push(Job { key: key.clone(), work, reads: stored.extents().collect(), writes });
        }
        let plain = plain.iter().map(|name| Ok((name, source.require(name)?)));
        let mut plain = plain.collect::<Result<Vec<_>>>()?;
        // Panels are multiples of 16 bytes, so with the widest type first every tensor is aligned.
        plain.sort_by_key(|(_, tensor)| Reverse(tensor.dtype.bytes()));
        for (name, tensor) in plain {
            let offset = match tensor.blocks {
                Some(_) => table.add(name, Dtype::U8, &[tensor.extent.len as usize]),
                None => table.add(name, tensor.dtype, &tensor.shape),
            };
            let writes = extent(offset, tensor.extent.len);
            jobs.push(Job {
                key: name.clone(),
                work: Work::Copy,
                reads: vec![tensor.extent],
                writes,
            });
        }
        self.add_file(file.to_owned(), table, jobs);
        Ok(())
    }

    fn add_experts(
        &mut self,
        source: &Checkpoint,
        from: &'a ExpertLayer,
        to: &'a ExpertLayer,
    ) -> Result<()> {
        let (mut table, size) = (Table::default(), to.resident_bytes());
        table.add(&records_tensor(to.layer), Dtype::U8, &[to.count as usize, size]);
        let job = |expert: u32| {
            Ok(Job {
                key: record_key(to.layer, expert as usize),
                work: Work::Expert { from, to, expert },
                reads: from.locate(source, expert)?.extents,
                writes: Extent::default().part(expert as usize * size, size),
            })
        };
        let jobs = (0..to.count).map(job).collect::<Result<_>>()?;
        self.add_file(format!("experts-{:03}.safetensors", to.layer), table, jobs);
        Ok(())
    }

    /// The jobs' offsets count from the end of the header, which is known only now.
    fn add_file(&mut self, name: String, table: Table, mut jobs: Vec<Job<'a>>) {
        let (data_len, header) = (table.data_len(), table.into_header());
        for job in &mut jobs {
            job.writes.file = self.files.len();
            job.writes.offset += header.len() as u64;
        }
        self.jobs.append(&mut jobs);
        self.files.push(OutputFile { name, len: header.len() as u64 + data_len, header });
    }

    /// `checksums` must have an entry for every job.
    pub fn manifest(&self, quant: &str, source: &str, checksums: &Checksums) -> Manifest {
        let matrices =
            self.recipe.matrices.iter().map(|(key, ConvertedMatrix { stored, format })| {
                let (rows, cols, checksum) = (stored.rows, stored.cols, checksums[key]);
                (key.clone(), PackedMatrix { format: *format, rows, cols, checksum })
            });
        let experts = self.recipe.experts.iter().map(|ConvertedLayer { to: layer, .. }| {
            let keys = (0..layer.count as usize).map(|expert| record_key(layer.layer, expert));
            let checksums = keys.map(|key| checksums[&key]).collect();
            let (tensor, formats) = (records_tensor(layer.layer), layer.formats());
            (layer.layer, PackedExperts { tensor, formats, checksums })
        });
        let listed = |names: &BTreeSet<String>| {
            names.iter().map(|name| (name.clone(), checksums[name])).collect()
        };
        Manifest {
            coli_container: CONTAINER_VERSION,
            quant: quant.to_owned(),
            source: source.to_owned(),
            matrices: matrices.collect(),
            experts: experts.collect::<BTreeMap<_, _>>(),
            tensors: listed(&self.recipe.plain),
            tower: listed(&self.recipe.tower),
            checked_source: None,
        }
    }
}
