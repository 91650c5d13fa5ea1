//! What dense slices save, by the cluster's own planner.

use coli_cluster::policy::slicing::{self, Candidate};
use coli_cluster::policy::split::Work;
use coli_kernels::MatmulRate;

use crate::workload::DenseGroup;

/// The slices that a cluster would deal.
pub(super) struct Slices {
    groups: Vec<DenseGroup>,
    home: MatmulRate,
    workers: Vec<Candidate>,
    /// For each group, the fraction of its rows that each worker holds.
    dealt: Vec<Vec<f64>>,
}

impl Slices {
    pub fn deal(groups: &[DenseGroup], home: MatmulRate, workers: Vec<Candidate>) -> Self {
        let works: Vec<Work> = groups.iter().map(|group| group.work).collect();
        Self {
            dealt: slicing::deal(&works, home, &workers),
            groups: groups.to_vec(),
            home,
            workers,
        }
    }

    /// The bytes that so many workers hold together, from the `first`.
    pub fn bytes(&self, first: usize, count: usize) -> f64 {
        let of_group = |(group, dealt): (&DenseGroup, &Vec<f64>)| {
            group.work.weight_bytes * dealt[first..first + count].iter().sum::<f64>()
        };
        self.groups.iter().zip(&self.dealt).map(of_group).sum()
    }

    /// The seconds saved in a step of so many tokens, of which only the last goes through the head.
    pub fn saving(&self, tokens: usize) -> f64 {
        let work = |group: &DenseGroup| Work {
            tokens: if group.is_head { 1 } else { tokens },
            ..group.work
        };
        let works: Vec<Work> = self.groups.iter().map(work).collect();
        let at_home: f64 = works.iter().map(|work| work.seconds_at(self.home)).sum();
        at_home - slicing::seconds(&works, self.home, &self.workers, &self.dealt)
    }
}
