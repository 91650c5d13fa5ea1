//! What fraction of the model each worker should store.

/// About how many experts a token takes from a layer. Only the order of magnitude matters.
pub(super) const ROUTED: f64 = 8.0;
/// Round trips this close to the best one count as equal.
pub const SAME_DISTANCE: f64 = 2.5e-3;
/// Speeds within this factor of the median count as equal, so that noise moves no weights.
const SAME_SPEED: f64 = 2.0;
/// Delays below this are lost in the noise of a round trip.
const NEGLIGIBLE: f64 = 1e-4;
/// Added to every expert's arithmetic, since shorter times cannot be measured reliably.
const OVERHEAD: f64 = 2e-5;
/// The weight of a worker that should get only what fits nowhere else.
const LAST_RESORT: f64 = 1e-6;

/// A worker's costs, in seconds for an average expert and fractions of the model.
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    /// The round trip between it and the coordinator.
    pub distance: f64,
    pub compute: f64,
    pub disk: f64,
    pub cache: f64,
    /// The most that it can store.
    pub room: f64,
}

impl Costs {
    /// The fraction of a layer's calls that it can answer in `time`.
    fn served_in(&self, time: f64) -> f64 {
        let each = (time - self.distance).max(0.0) / ROUTED;
        let with_disk = (each + self.cache * self.disk) / (self.compute + self.disk);
        (each / self.compute).min(with_disk).min(self.room)
    }

    /// The time for a single expert, when it serves `share` of the model.
    fn one_expert(&self, share: f64) -> f64 {
        let missed = if share > self.cache { 1.0 - self.cache / share } else { 0.0 };
        self.distance + self.compute + missed * self.disk
    }
}

/// Fractions of the model that add up to `copies` if there is room. `costs` is not empty.
pub fn fractions(costs: &[Costs], copies: usize) -> Vec<f64> {
    let costs = without_noise(costs);
    // All finish a layer together when each takes what it can serve in that time.
    let time = solve(1.0, |time| costs.iter().map(|costs| costs.served_in(time)).sum());
    let served: Vec<f64> = costs.iter().map(|costs| costs.served_in(time)).collect();
    let single: Vec<f64> = costs.iter().zip(&served).map(|(c, &s)| c.one_expert(s)).collect();
    // Experts are not divisible: a layer waits for at least one from whoever it calls.
    let typical: f64 = single.iter().zip(&served).map(|(single, share)| single * share).sum();
    let tolerable = (2.0 * time).max(1.5 * typical) + NEGLIGIBLE;
    let weight = |worker: usize| {
        if single[worker] > tolerable { LAST_RESORT } else { served[worker].max(LAST_RESORT) }
    };
    let stored = |worker: usize, scale: f64| (weight(worker) * scale).min(costs[worker].room);
    let scale = solve(copies as f64, |scale| (0..costs.len()).map(|w| stored(w, scale)).sum());
    (0..costs.len()).map(|worker| stored(worker, scale)).collect()
}

fn without_noise(costs: &[Costs]) -> Vec<Costs> {
    let nearest = costs.iter().map(|costs| costs.distance).fold(f64::INFINITY, f64::min);
    let compute = evened(costs.iter().map(|costs| costs.compute + OVERHEAD).collect());
    let disk = evened(costs.iter().map(|costs| costs.disk).collect());
    let of = |(index, costs): (usize, &Costs)| Costs {
        distance: (costs.distance - nearest - SAME_DISTANCE).max(0.0),
        compute: compute[index],
        disk: disk[index],
        ..*costs
    };
    costs.iter().enumerate().map(of).collect()
}

fn evened(costs: Vec<f64>) -> Vec<f64> {
    let mut sorted = costs.clone();
    sorted.sort_by(f64::total_cmp);
    let median = sorted[sorted.len() / 2];
    let near = median / SAME_SPEED..median * SAME_SPEED;
    costs.into_iter().map(|cost| if near.contains(&cost) { median } else { cost }).collect()
}

/// The least positive x at which the increasing `f` reaches `target`; a huge one if it never does.
fn solve(target: f64, f: impl Fn(f64) -> f64) -> f64 {
    let (mut low, mut high) = (1e-12_f64, 1e12_f64);
    for _ in 0..64 {
        let middle = (low * high).sqrt();
        *(if f(middle) < target { &mut low } else { &mut high }) = middle;
    }
    high
}
