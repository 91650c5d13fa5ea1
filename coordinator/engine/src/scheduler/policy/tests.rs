//! The policy in virtual time, on a model in which a layer takes a millisecond for each token.

use std::collections::BTreeMap;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

const LAYERS: usize = 4;
const STEP_TOKENS: usize = 100;
const MINUTE: Duration = Duration::from_secs(60);

/// Jobs on one topic have the same prompt, as far as the shorter goes.
struct SimJob {
    topic: u8,
    prompt: usize,
    tokens: usize,
    limit: usize,
    computed: usize,
}

#[derive(Default)]
struct World {
    jobs: BTreeMap<JobId, SimJob>,
    /// How much of each topic's prompt is cached.
    cached: BTreeMap<u8, usize>,
}

impl Prefixes for World {
    fn cached(&self, job: JobId) -> usize {
        let job = &self.jobs[&job];
        self.cached.get(&job.topic).map_or(0, |&len| len.min(job.prompt - 1))
    }

    fn shared(&self, job: JobId, leader: JobId, len: usize) -> usize {
        let (job, leader) = (&self.jobs[&job], &self.jobs[&leader]);
        if job.topic == leader.topic { len.min(leader.prompt).min(job.prompt - 1) } else { 0 }
    }
}

struct Sim {
    policy: Policy,
    world: World,
    now: Instant,
    /// Each step with the layers that it has run.
    steps: BTreeMap<StepId, (Batch, usize)>,
    /// Every action but the starts of steps.
    log: Vec<Action>,
    finished: Vec<JobId>,
    /// Tokens times layers that were computed.
    work: usize,
    submitted: JobId,
    /// Admitted jobs get their prefix only when the test says so.
    slow_disk: bool,
}

impl Sim {
    /// A token's state takes one byte.
    fn new(max_running: usize, state_bytes: u64) -> Self {
        let policy = Policy::new(Limits {
            max_running,
            queue_timeout: 60 * MINUTE,
            step_tokens: STEP_TOKENS,
            state_bytes,
            footprint: Box::new(|len| len as u64),
        });
        let (world, steps, log, finished) = Default::default();
        let now = Instant::now();
        Self { policy, world, now, steps, log, finished, work: 0, submitted: 0, slow_disk: false }
    }

    fn submit(&mut self, topic: u8, prompt: usize, reply: usize) -> JobId {
        self.submitted += 1;
        let (job, tokens, limit) = (self.submitted, prompt, prompt + reply);
        self.world.jobs.insert(job, SimJob { topic, prompt, tokens, limit, computed: 0 });
        self.policy.add(job, Lengths { tokens, limit, snapshots: vec![prompt] }, self.now);
        job
    }

    fn restore(&mut self, id: JobId) {
        let cached = self.world.cached(id);
        let job = self.world.jobs.get_mut(&id).unwrap();
        job.computed = cached;
        self.policy.ready(id, cached, job.tokens);
    }

    fn schedule(&mut self) {
        loop {
            let actions = self.policy.schedule(self.now, &self.world);
            if actions.is_empty() {
                return;
            }
            for action in actions {
                match action {
                    Action::Start(batch) => {
                        assert!(batch.tokens() <= self.policy.limits.step_tokens);
                        self.steps.insert(batch.step, (batch, 0));
                        continue;
                    }
                    Action::Admit(job) if !self.slow_disk => self.restore(job),
                    Action::Admit(_) | Action::Preempt(_) => {}
                    Action::Release(job) => assert!(self.world.jobs.remove(&job).is_some()),
                    Action::TimeOut(job) => self.policy.end(job),
                    Action::Discard(step) => assert!(self.steps.remove(&step).is_some()),
                }
                self.log.push(action);
            }
        }
    }

    /// Runs one layer, if there is work.
    fn tick(&mut self) -> bool {
        self.schedule();
        let Some(step) = self.policy.next_step() else { return false };
        let (batch, layers) = self.steps.get_mut(&step).unwrap();
        let time = Duration::from_millis(batch.tokens() as u64);
        (self.now, self.work, *layers) = (self.now + time, self.work + batch.tokens(), *layers + 1);
        self.policy.layer_done(batch.lane, time, self.now);
        if *layers == LAYERS {
            let (batch, _) = self.steps.remove(&step).unwrap();
            self.policy.step_done(batch.lane);
            batch.chunks.iter().for_each(|chunk| self.finish(chunk));
        }
        true
    }

    fn finish(&mut self, chunk: &Chunk) {
        let job = self.world.jobs.get_mut(&chunk.job).unwrap();
        assert_eq!(std::mem::replace(&mut job.computed, chunk.tokens.end), chunk.tokens.start);
        job.tokens += usize::from(job.computed == job.tokens);
        let cached = self.world.cached.entry(job.topic).or_default();
        *cached = job.computed.min(job.prompt).max(*cached);
        self.policy.ready(chunk.job, job.computed, job.tokens);
        if job.tokens == job.limit {
            self.finished.push(chunk.job);
            self.policy.end(chunk.job);
        }
    }

    fn run(&mut self, layers: usize) {
        (0..layers).for_each(|_| assert!(self.tick()));
    }

    fn run_until_idle(&mut self) {
        assert!((0..1_000_000).any(|_| !self.tick()));
    }

    fn generated(&self, job: JobId) -> usize {
        self.world.jobs[&job].tokens - self.world.jobs[&job].prompt
    }
}

#[test]
fn decoding_gets_half_of_the_time_beside_a_long_prompt() {
    let mut sim = Sim::new(4, u64::MAX);
    let (talker, long) = (sim.submit(0, 1, 5000), sim.submit(1, 1000, 1));
    while !sim.finished.contains(&long) {
        sim.run(1);
    }
    // The prompt takes 4 s and a token 4 ms. Decoding has its share of the last layer afterwards.
    assert!((975..=1000).contains(&sim.generated(talker)), "{}", sim.generated(talker));
}

#[test]
fn a_short_request_takes_a_few_of_its_own_steps_beside_a_long_prompt() {
    // The last shares a preamble with the long prompt, and each finds another long one queued.
    for (topic, prompt) in [(2, 10), (2, 40), (2, 300), (2, 1000), (0, 64)] {
        let mut sim = Sim::new(4, 30_000);
        sim.policy.limits.step_tokens = 1000;
        sim.submit(0, 20_000, 1);
        sim.submit(1, 20_000, 1);
        sim.run(1);
        let (short, arrived) = (sim.submit(topic, prompt, 1), sim.now);
        while !sim.finished.contains(&short) {
            sim.run(1);
        }
        let (own, long_layer) = ((prompt * LAYERS) as u128, 1000);
        assert!((sim.now - arrived).as_millis() <= 2 * own + long_layer, "{prompt}");
    }
}

#[test]
fn short_prompts_share_one_step_when_no_long_one_runs() {
    let mut sim = Sim::new(4, u64::MAX);
    let jobs = [(0, 40), (1, 50)].map(|(topic, prompt)| sim.submit(topic, prompt, 1));
    sim.run(LAYERS);
    assert_eq!(sim.finished, jobs);
}

#[test]
fn equal_prompts_are_computed_once_and_others_pass_those_that_wait() {
    let mut sim = Sim::new(4, u64::MAX);
    let [leader, follower, other] = [(0, 300), (0, 300), (1, 5)].map(|(t, n)| sim.submit(t, n, 1));
    sim.run_until_idle();
    assert_eq!((&sim.finished[..], sim.work), (&[other, leader, follower][..], 306 * LAYERS));
}

#[test]
fn a_cancelled_step_waits_a_quarter_of_an_hour_for_a_retry() {
    for (wait, lost_layers) in [(14 * MINUTE, 0), (16 * MINUTE, 2)] {
        let mut sim = Sim::new(4, u64::MAX);
        let first = sim.submit(0, 150, 1);
        sim.run(2);
        sim.policy.end(first);
        assert!(!sim.tick() && sim.policy.idle_steps().count() == 1);
        sim.now += wait;
        sim.submit(0, 150, 1);
        sim.run_until_idle();
        assert_eq!(sim.work, 150 * LAYERS + lost_layers * STEP_TOKENS);
    }
}

#[test]
fn a_shared_preamble_does_not_revive_a_cancelled_step() {
    let mut sim = Sim::new(4, u64::MAX);
    let first = sim.submit(0, 150, 1);
    sim.run(1);
    sim.policy.end(first);
    sim.submit(0, 40, 1);
    sim.run_until_idle();
    assert_eq!(sim.work, STEP_TOKENS + 40 * LAYERS);
}

#[test]
fn the_youngest_gives_way_when_replies_outgrow_the_memory() {
    let mut sim = Sim::new(4, 640);
    let [old, young] = [0, 1].map(|topic| sim.submit(topic, 5, 400));
    sim.run_until_idle();
    use Action::{Admit, Preempt, Release};
    let expected = [Admit(old), Admit(young), Preempt(young), Release(old), Admit(young)];
    assert_eq!((&sim.log[..5], &sim.finished[..]), (&expected[..], &[old, young][..]));
}

#[test]
fn jobs_neither_enter_nor_grow_into_the_memory_that_an_image_has() {
    let mut sim = Sim::new(4, 1000);
    let talker = sim.submit(0, 5, 50);
    sim.run(LAYERS);
    sim.policy.set_lent_bytes(700);
    let late = sim.submit(1, 400, 1);
    sim.run(LAYERS);
    assert_eq!((sim.policy.queued(), sim.policy.spare_bytes()), (1, 293));
    sim.policy.set_lent_bytes(990);
    sim.run_until_idle();
    assert_eq!(sim.generated(talker), 5);
    sim.policy.set_lent_bytes(0);
    sim.run_until_idle();
    assert!(sim.finished.contains(&talker) && sim.finished.contains(&late));
    assert!(!sim.log.contains(&Action::Preempt(talker)));
}

#[test]
fn a_job_times_out_in_the_queue_unless_its_prefix_is_being_computed() {
    let mut sim = Sim::new(2, 1500);
    let [leader, follower, unfit] = [0, 0, 1].map(|topic| sim.submit(topic, 1000, 1));
    sim.run(1);
    sim.now += 59 * MINUTE;
    sim.run(1);
    assert!(!sim.log.contains(&Action::TimeOut(unfit)));
    sim.now += 2 * MINUTE;
    sim.run(1);
    assert!(sim.log.contains(&Action::TimeOut(unfit)));
    sim.run_until_idle();
    assert_eq!(sim.finished, [leader, follower]);
}

#[test]
fn a_stalled_job_gives_up_its_place_and_goes_on_later() {
    let mut sim = Sim::new(1, u64::MAX);
    let slow = sim.submit(0, 5, 50);
    sim.run(10 * LAYERS);
    sim.policy.set_stalled(slow, true);
    let other = sim.submit(1, 5, 50);
    sim.run_until_idle();
    assert_eq!((sim.generated(slow), &sim.finished[..]), (10, &[other][..]));
    sim.policy.set_stalled(slow, false);
    sim.run_until_idle();
    assert_eq!(sim.finished, [other, slow]);
}

#[test]
fn decoding_goes_on_while_a_prefix_is_read() {
    let mut sim = Sim::new(4, u64::MAX);
    let talker = sim.submit(0, 5, 50);
    sim.run(LAYERS);
    sim.slow_disk = true;
    let reader = sim.submit(1, 500, 1);
    sim.run_until_idle();
    assert_eq!(sim.finished, [talker]);
    sim.restore(reader);
    sim.run_until_idle();
    assert_eq!(sim.finished, [talker, reader]);
}

#[test]
fn under_random_arrivals_cancellations_and_stalls_every_other_job_finishes() {
    for seed in 0..40 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut sim = Sim::new(random.random_range(1..5), random.random_range(0..2000));
        let mut cancelled = Vec::new();
        for _ in 0..600 {
            let job = random.random_range(0..=sim.submitted);
            match random.random_range(0..30) {
                0 => {
                    let (prompt, reply) = (random.random_range(1..400), random.random_range(1..40));
                    sim.submit(random.random_range(0..4), prompt, reply);
                }
                1 => {
                    sim.policy.end(job);
                    cancelled.push(job);
                }
                2..=4 => sim.policy.set_stalled(job, random.random()),
                _ => drop(sim.tick()),
            }
            assert!(sim.policy.open_running() <= sim.policy.limits.max_running);
        }
        (1..=sim.submitted).for_each(|job| sim.policy.set_stalled(job, false));
        sim.run_until_idle();
        let ended = |job| sim.finished.contains(&job) || cancelled.contains(&job);
        assert!((1..=sim.submitted).all(ended), "seed {seed}");
    }
}
