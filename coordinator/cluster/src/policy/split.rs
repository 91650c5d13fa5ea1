//! How the rows of one dense matmul are divided, so that all machines finish together.

use coli_kernels::MatmulRate;
use coli_kernels::format::Format;

/// The coordinator's own time for each worker that it asks: a request out and an answer in.
const HANDLING_SECONDS: f64 = 30e-6;
/// Bytes a second that one thread encrypts and copies.
const HANDLING_RATE: f64 = 1.5e9;
/// Beyond this many, a further worker gains less than it costs to consider.
const MOST_HELPERS: usize = 32;

/// Matmuls that run together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub weight_bytes: f64,
    pub tokens: usize,
    /// For each token. Every worker gets the whole input, and returns its part of the output.
    pub input_bytes: f64,
    pub output_bytes: f64,
}

impl Work {
    /// One token through matrices of these formats, rows and columns, which share their input.
    pub fn of_token(matrices: impl IntoIterator<Item = (Format, usize, usize)>) -> Self {
        let (mut work, mut forms) = (Self { tokens: 1, ..Self::default() }, Vec::new());
        for (format, rows, cols) in matrices {
            work.weight_bytes += format.matrix_bytes(rows, cols) as f64;
            work.output_bytes += 4.0 * rows as f64;
            let form = format.input_form(false);
            if !forms.contains(&form) {
                forms.push(form);
                work.input_bytes += form.wire_bytes(cols) as f64;
            }
        }
        work
    }

    pub fn seconds_at(&self, rate: MatmulRate) -> f64 {
        rate.seconds(self.weight_bytes, self.tokens)
    }
}

/// A worker that could take rows.
#[derive(Clone, Copy, Debug)]
pub struct Helper {
    pub rate: MatmulRate,
    pub round_trip: f64,
    /// Bytes a second.
    pub link_rate: f64,
    /// Seconds until it is done with the experts that it has been asked for.
    pub wait: f64,
    /// The largest fraction of the rows that it can take.
    pub most: f64,
}

#[derive(Clone, Debug)]
pub struct Split {
    /// The rows of each helper. The coordinator has the rest.
    pub fractions: Vec<f64>,
    pub seconds: f64,
}

/// One helper's time for a fraction `f` of the rows is `lead + f * whole`.
struct Offer {
    helper: usize,
    lead: f64,
    whole: f64,
    most: f64,
}

/// The quickest division, which may be to ask nobody.
///
/// Inputs leave and outputs arrive through the coordinator's one port, which is taken to be as fast
/// as the fastest link.
pub fn split(work: Work, home: MatmulRate, helpers: &[Helper]) -> Split {
    let at_home = work.seconds_at(home);
    let mut best = Split { fractions: vec![0.0; helpers.len()], seconds: at_home };
    let [input, output] =
        [work.input_bytes, work.output_bytes].map(|bytes| bytes * work.tokens as f64);
    // What the coordinator would save if it gave every row away.
    let saving = at_home - output / HANDLING_RATE;
    if saving <= HANDLING_SECONDS {
        return best;
    }
    let port = helpers.iter().map(|helper| helper.link_rate).fold(0.0, f64::max);
    let mut offers = offers(work, helpers, port, at_home);
    for (place, offer) in offers.iter_mut().enumerate() {
        offer.lead += (place + 1) as f64 * (HANDLING_SECONDS + input / port);
    }
    for count in 1..=offers.len() {
        let asked = &offers[..count];
        let unaided = at_home + count as f64 * (HANDLING_SECONDS + input / HANDLING_RATE);
        let needed = |deadline: f64| ((unaided - deadline) / saving).max(0.0);
        let taken = |offer: &Offer, deadline: f64| {
            let time = deadline - offer.lead - needed(deadline) * output / port;
            (time / offer.whole).clamp(0.0, offer.most)
        };
        let offered = |deadline| asked.iter().map(|offer| taken(offer, deadline)).sum::<f64>();
        let is_met = |deadline| offered(deadline).min(1.0) >= needed(deadline);
        if !is_met(best.seconds) {
            continue;
        }
        let (mut early, mut deadline) = (0.0, best.seconds);
        for _ in 0..16 {
            let middle = (early + deadline) / 2.0;
            *(if is_met(middle) { &mut deadline } else { &mut early }) = middle;
        }
        let scale = needed(deadline) / offered(deadline);
        for offer in asked {
            best.fractions[offer.helper] = taken(offer, deadline) * scale;
        }
        best.seconds = deadline;
    }
    best
}

/// The helpers that could do anything in time, those that could do the most first.
fn offers(work: Work, helpers: &[Helper], port: f64, at_home: f64) -> Vec<Offer> {
    let offer = |(index, helper): (usize, &Helper)| {
        let beyond_port = work.tokens as f64 * (helper.link_rate.recip() - port.recip());
        Offer {
            helper: index,
            lead: helper.round_trip + helper.wait + work.input_bytes * beyond_port,
            whole: work.seconds_at(helper.rate) + work.output_bytes * beyond_port,
            most: helper.most,
        }
    };
    let mut offers: Vec<Offer> = helpers.iter().enumerate().map(offer).collect();
    offers.retain(|offer| offer.most > 0.0 && offer.lead < at_home);
    let even = (offers.len().min(MOST_HELPERS) as f64 + 1.0).recip();
    let finish = |offer: &Offer| offer.lead + even * offer.whole;
    offers.sort_by(|a, b| finish(a).total_cmp(&finish(b)));
    offers.truncate(MOST_HELPERS);
    offers
}

#[cfg(test)]
pub(super) mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    pub const RATE: MatmulRate = MatmulRate { single: 50e9, batched: 1e12 };
    /// On ten-gigabit Ethernet.
    pub const NEAR: Helper =
        Helper { rate: RATE, round_trip: 200e-6, link_rate: 1.25e9, wait: 0.0, most: 1.0 };

    /// One token through a square matrix of bf16.
    pub fn square(width: f64) -> Work {
        Work {
            weight_bytes: 2.0 * width * width,
            tokens: 1,
            input_bytes: 4.0 * width,
            output_bytes: 4.0 * width,
        }
    }

    #[test]
    fn where_the_link_is_nothing_shares_follow_speed() {
        let twice = Helper { rate: MatmulRate { single: 100e9, ..RATE }, ..NEAR };
        let Split { fractions, seconds } = split(square(1e6), RATE, &[NEAR, twice]);
        assert!((fractions[0] - 0.25).abs() < 0.001 && (fractions[1] - 0.5).abs() < 0.001);
        assert!((seconds - 10.0).abs() < 0.02, "{seconds}");
    }

    #[test]
    fn a_small_matmul_a_distant_or_busy_worker_and_a_faster_home_get_no_split() {
        let is_split = |work, home, helper| split(work, home, &[helper; 4]).fractions != [0.0; 4];
        assert!(is_split(square(8192.0), RATE, NEAR));
        assert!(!is_split(square(2048.0), RATE, NEAR));
        assert!(!is_split(square(8192.0), RATE, Helper { round_trip: 3e-3, ..NEAR }));
        assert!(!is_split(square(8192.0), RATE, Helper { link_rate: 10e6, ..NEAR }));
        assert!(!is_split(square(8192.0), RATE, Helper { wait: 0.01, ..NEAR }));
        assert!(!is_split(square(8192.0), MatmulRate { single: 900e9, ..RATE }, NEAR));
    }

    #[test]
    fn no_machine_and_no_link_is_asked_for_more_than_it_can_do_in_the_time() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let mut splits = 0;
        for _ in 0..2000 {
            let mut figure = |low: f64, high: f64| low * (high / low).powf(random.random());
            let work = Work { tokens: figure(1.0, 500.0) as usize, ..square(figure(500.0, 3e4)) };
            let helpers: Vec<Helper> = (0..figure(1.0, 50.0) as usize)
                .map(|_| Helper {
                    rate: MatmulRate { single: figure(1e9, 1e12), batched: figure(1e10, 1e13) },
                    round_trip: figure(1e-5, 1e-2),
                    link_rate: figure(1e7, 1e10),
                    wait: figure(1e-6, 1e-2),
                    most: figure(0.01, 1.0),
                })
                .collect();
            let Split { fractions, seconds } = split(work, RATE, &helpers);
            let given: f64 = fractions.iter().sum();
            assert!(given <= 1.0 + 1e-9 && seconds <= work.seconds_at(RATE));
            assert!((1.0 - given) * work.seconds_at(RATE) <= seconds * 1.001);
            for (helper, &part) in helpers.iter().zip(&fractions).filter(|(_, part)| **part > 0.0) {
                let bytes = work.tokens as f64 * (work.input_bytes + part * work.output_bytes);
                let own = part * work.seconds_at(helper.rate) + bytes / helper.link_rate;
                assert!(part <= helper.most && helper.round_trip + helper.wait + own <= seconds);
            }
            splits += usize::from(given > 0.0);
        }
        assert!(splits > 500, "{splits}");
    }
}
