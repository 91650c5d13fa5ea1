//! The scheduler on a tiny model, whose expert calls a test can watch, hold and fail.

mod images;
mod prefixes;
mod scoring;
mod turns;

use std::path::{Path, PathBuf};

use coli_checkpoint::expert::ExpertId;
use coli_store::{ExpertCall, ExpertStats, Experts, Pending, Unavailable};
use coli_text::sampling::{Choice, Params, Sampler};
use parking_lot::Condvar;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::draft_setting::Draft;
use crate::{Local, Logits, Options, Weights};

const CHUNK: usize = 100;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

/// Stands between the engine and its experts.
struct Probe {
    experts: Arc<dyn Experts>,
    calls: Mutex<Calls>,
    changed: Condvar,
}

#[derive(Default)]
struct Calls {
    /// Each call's layer and rows.
    made: Vec<(u32, usize)>,
    /// The call that waits, counted from 1.
    held: Option<usize>,
    failing: bool,
}

impl Experts for Probe {
    fn submit(self: Arc<Self>, call: ExpertCall) -> Result<Box<dyn Pending>> {
        let mut calls = self.calls.lock();
        calls.made.push((call.layer, call.input.rows()));
        self.changed.notify_all();
        self.changed.wait_while(&mut calls, |calls| calls.held == Some(calls.made.len()));
        anyhow::ensure!(!calls.failing, Unavailable("the worker is gone".into()));
        self.experts.clone().submit(call)
    }

    fn stats(&self) -> ExpertStats {
        self.experts.stats()
    }

    fn wants_hints(&self) -> bool {
        false
    }

    fn check_available(&self) -> Result<(), Unavailable> {
        self.experts.check_available()
    }

    fn is_cached(&self, id: ExpertId) -> bool {
        self.experts.is_cached(id)
    }

    fn cache_bytes(&self) -> u64 {
        self.experts.cache_bytes()
    }

    fn set_cache_bytes(&self, bytes: u64) {
        self.experts.set_cache_bytes(bytes)
    }

    fn wait_until_warm(&self) {
        self.experts.wait_until_warm()
    }

    fn resident(&self) -> Vec<ExpertId> {
        self.experts.resident()
    }

    fn holds(&self, id: ExpertId) -> bool {
        self.experts.holds(id)
    }

    fn heat(&self) -> Vec<f32> {
        self.experts.heat()
    }
}

struct Rig {
    engine: Arc<Engine>,
    text: Arc<TextModel>,
    probe: Arc<Probe>,
}

impl Rig {
    fn new(model: &str) -> Self {
        Self::drafting(model, Draft::OFF)
    }

    fn drafting(model: &str, draft: Draft) -> Self {
        let (threads, context, chunk) = (Some(1), Some(1000), Some(CHUNK));
        let options = Options { threads, context, chunk, draft, exact: true, ..Options::default() };
        let local = Local::open(Weights::open(&fixture(model)).unwrap(), options).unwrap();
        let (calls, changed) = Default::default();
        let probe = Arc::new(Probe { experts: local.store.clone(), calls, changed });
        let engine = Arc::new(Engine::load(local, probe.clone()).unwrap());
        Self { engine, text: Arc::new(TextModel::open(&fixture("tiny-chat")).unwrap()), probe }
    }

    fn start(&self, config: Config) -> Scheduler {
        self.probe.calls.lock().made.clear();
        Scheduler::start(self.engine.clone(), self.text.clone(), config).unwrap()
    }

    /// Submits a job, and does `meanwhile` while the scheduler is held in expert call `call`.
    fn holding<T>(
        &self,
        call: usize,
        submit: impl FnOnce() -> Generation,
        meanwhile: impl FnOnce(Generation) -> T,
    ) -> T {
        let mut calls = self.probe.calls.lock();
        calls.held = Some(call);
        let generation = submit();
        self.probe.changed.wait_while(&mut calls, |calls| calls.made.len() < call);
        drop(calls);
        let result = meanwhile(generation);
        self.probe.calls.lock().held = None;
        self.probe.changed.notify_all();
        result
    }

    fn calls(&self) -> Vec<(u32, usize)> {
        self.probe.calls.lock().made.clone()
    }

    /// The reply of the bare engine, one token at a time. Log-probabilities make it compare bits.
    fn reference(&self, job: Job) -> Vec<Choice> {
        let mut sampler = Sampler::new(job.params, &job.prompt);
        let (mut sequence, mut next) = (self.engine.new_sequence(), job.prompt);
        let mut reply = Vec::new();
        for _ in 0..job.max_tokens {
            let output = self.engine.extend(sequence, &next, Logits::Last).unwrap();
            let choice = sampler.sample(output.logits.values(), Some(self.text.valid_tokens()));
            let choice = choice.unwrap();
            (sequence, next) = (output.sequence, vec![choice.token]);
            reply.push(choice);
        }
        reply
    }
}

fn prompt(seed: u64, len: usize) -> Vec<u32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..len).map(|_| random.random_range(6..100)).collect()
}

fn job(prompt: &[u32], max_tokens: usize) -> Job {
    let params = Params { temperature: 1.5, seed: Some(7), logprobs: Some(2), ..Params::default() };
    let turn_start = prompt.len().saturating_sub(3);
    Job {
        prompt: prompt.to_vec(),
        images: Images::default(),
        turn_start,
        params,
        constraint: None,
        max_tokens,
        ignore_eos: true,
        prompt_logprobs: None,
        caching: Caching::default(),
    }
}

fn read(generation: Generation) -> (Vec<Choice>, Turn) {
    let mut reply = Vec::new();
    for event in generation {
        match event.unwrap() {
            Event::Prefill { .. } | Event::Prompt(_) => {}
            Event::Token(choice) => reply.push(choice),
            Event::Finished(turn) => return (reply, turn),
        }
    }
    panic!("the job had no last event")
}

fn run(scheduler: &Scheduler, job: Job) -> (Vec<Choice>, Turn) {
    read(scheduler.submit(job).unwrap())
}

fn failure(generation: Generation) -> anyhow::Error {
    generation.last().unwrap().unwrap_err()
}

#[test]
fn batched_replies_share_steps_and_equal_lone_ones() {
    let rig = Rig::new("granitemoe");
    let prompts: Vec<_> = (0..8).map(|seed| prompt(seed, 3 + 9 * seed as usize)).collect();
    let expected: Vec<_> = prompts.iter().map(|prompt| rig.reference(job(prompt, 60))).collect();
    let scheduler = rig.start(Config::default());
    let submit = |prompt: &Vec<u32>| scheduler.submit(job(prompt, 60)).unwrap();
    let all: Vec<_> = rig.holding(
        1,
        || submit(&prompts[0]),
        |first| [first].into_iter().chain(prompts[1..].iter().map(submit)).collect(),
    );
    assert_eq!(all.into_iter().map(|each| read(each).0).collect::<Vec<_>>(), expected);
    assert!(rig.calls().len() < 8 * 60, "one step for each token would take twice as many");
}

#[test]
fn drafts_are_accepted_and_rejected_and_change_no_reply() {
    // Among three favoured tokens, a lookup always finds something and is often wrong.
    let job = |seed: u64, temperature| {
        let mut job = job(&prompt(seed, 40), 120);
        job.params.temperature = temperature;
        job.params.frequency_penalty = 0.3;
        job.params.logit_bias = vec![(41, 60.0), (42, 60.0), (43, 60.0)];
        job
    };
    let model = "granitemoe";
    for draft in [Draft::Depth(3), Draft::Auto] {
        let rig = Rig::drafting(model, draft);
        let scheduler = rig.start(Config::default());
        let settings = [(0, 0.0), (1, 1.0)];
        let expected = settings.map(|(seed, heat)| rig.reference(job(seed, heat)));
        let alone = settings.map(|(seed, heat)| run(&scheduler, job(seed, heat)).0);
        let together = settings.map(|(seed, heat)| scheduler.submit(job(seed, heat)).unwrap());
        assert_eq!(alone, expected);
        assert_eq!(together.map(|each| read(each).0), expected);
        let Totals { drafted_tokens, accepted_tokens, .. } = scheduler.status().totals;
        assert!(draft == Draft::Auto || (1..drafted_tokens).contains(&accepted_tokens));
    }
}

#[test]
fn decoding_goes_on_between_the_layers_of_a_long_prompt() {
    let rig = Rig::new("granitemoe");
    let scheduler = rig.start(Config::default());
    let (_talker, long) = rig.holding(
        3,
        || scheduler.submit(job(&prompt(0, 4), 900)).unwrap(),
        |talker| (talker, scheduler.submit(job(&prompt(1, 5 * CHUNK), 1)).unwrap()),
    );
    read(long);
    let inside_a_chunk = |calls: &[(u32, usize)]| calls[0] == (0, CHUNK) && calls[1].1 == 1;
    assert!(rig.calls().windows(2).any(inside_a_chunk));
}

#[test]
fn a_cancelled_chunk_stops_within_a_layer_and_a_retry_resumes_it() {
    let rig = Rig::new("granitemoe");
    let long = prompt(0, 2 * CHUNK + 50);
    let expected = rig.reference(job(&long, 1));
    let scheduler = rig.start(Config::default());
    let submit = || scheduler.submit(job(&long, 1)).unwrap();
    let cancel = |generation: Generation| {
        generation.canceller().cancel();
        generation
    };
    assert_eq!(read(rig.holding(5, submit, cancel)).1.finish, Finish::Cancelled);
    run(&scheduler, job(&prompt(1, 40), 1));
    assert_eq!(run(&scheduler, job(&long, 1)).0, expected);
    let after_the_cancel = [(0, 40), (1, 40), (1, 50), (0, 1), (1, 1)];
    assert_eq!(rig.calls()[5..], after_the_cancel);
}

#[test]
fn finished_chunks_outlive_a_cancelled_one_that_had_to_go() {
    let rig = Rig::new("granitemoe");
    let long = prompt(0, 3 * CHUNK);
    let scheduler = rig.start(Config::default());
    rig.holding(3, || scheduler.submit(job(&long, 1)).unwrap(), drop);
    run(&scheduler, job(&prompt(1, CHUNK), 1));
    assert_eq!(run(&scheduler, job(&long, 1)).1.cached_tokens, CHUNK);
}

#[test]
fn equal_prompts_that_arrive_together_are_computed_once() {
    let rig = Rig::new("granitemoe");
    let scheduler = rig.start(Config::default());
    let submit = || scheduler.submit(job(&prompt(0, 250), 2)).unwrap();
    let all = rig.holding(1, submit, |first| [first, submit(), submit()]);
    assert_eq!(all.map(|each| read(each).1.cached_tokens), [0, 249, 249]);
}

#[test]
fn replies_that_outgrow_the_memory_take_turns_and_stay_the_same() {
    let rig = Rig::new("granitemoe");
    let expected = [0, 1].map(|seed| rig.reference(job(&prompt(seed, 5), 400)));
    let state_bytes = Some(rig.engine.sequence_bytes(640));
    let scheduler = rig.start(Config { state_bytes, ..Config::default() });
    let submit = |seed| scheduler.submit(job(&prompt(seed, 5), 400)).unwrap();
    let both = rig.holding(1, || submit(0), |first| [first, submit(1)]);
    assert_eq!(both.map(|each| read(each).0), expected);
    let status = scheduler.status();
    assert_eq!(status.totals.preempted, 1);
    assert!(Some(status.cache.bytes) <= state_bytes);
}

#[test]
fn the_queue_is_bounded_in_length_and_time() {
    let rig = Rig::new("granitemoe");
    let queue_timeout = Duration::from_nanos(1);
    let lenient = rig.start(Config { max_running: 1, max_queue: 1, ..Config::default() });
    let submit = |scheduler: &Scheduler| scheduler.submit(job(&prompt(0, 5), 3));
    let (all, refused) = rig.holding(
        1,
        || submit(&lenient).unwrap(),
        |first| ([first, submit(&lenient).unwrap()], submit(&lenient).err()),
    );
    assert_eq!(refused, Some(Rejected::QueueFull));
    assert_eq!(all.map(|each| read(each).1.finish), [Finish::Length; 2]);

    let strict = rig.start(Config { max_running: 1, queue_timeout, ..Config::default() });
    let (first, second) =
        rig.holding(1, || submit(&strict).unwrap(), |first| (first, submit(&strict).unwrap()));
    assert_eq!(failure(second).downcast_ref(), Some(&Rejected::QueueTimeout));
    assert_eq!(read(first).1.finish, Finish::Length);
}

#[test]
fn a_failed_step_fails_its_jobs_and_keeps_the_chunks_before_it() {
    let rig = Rig::new("granitemoe");
    let scheduler = rig.start(Config::default());
    let submit = || scheduler.submit(job(&prompt(0, 250), 1)).unwrap();
    let doomed = rig.holding(3, submit, |generation| {
        rig.probe.calls.lock().failing = true;
        generation
    });
    assert_eq!(failure(doomed).downcast_ref(), Some(&Unavailable("the worker is gone".into())));
    rig.probe.calls.lock().failing = false;
    assert_eq!(read(submit()).1.cached_tokens, CHUNK);
}

#[test]
fn unfit_jobs_are_refused_and_a_reply_ends_with_the_context() {
    let rig = Rig::new("granitemoe");
    let scheduler = rig.start(Config::default());
    let refusal = |job| scheduler.submit(job).err().unwrap();
    let too_long = Rejected::TooLong { tokens: 1000, context: 1000 };
    assert_eq!(refusal(job(&prompt(0, 1000), 1)), too_long);
    for unfit in [job(&[], 1), job(&[123], 1), job(&[7], 0)] {
        assert!(matches!(refusal(unfit), Rejected::Invalid(_)));
    }
    let (reply, turn) = run(&scheduler, job(&prompt(0, 990), usize::MAX));
    assert_eq!((reply.len(), turn.finish), (10, Finish::Length));
}

#[test]
fn a_job_waits_for_its_reader_once_unread_events_fill_their_memory() {
    let rig = Rig::new("granitemoe");
    let expected = rig.reference(job(&prompt(0, 5), 300));
    let scheduler = rig.start(Config { max_running: 1, ..Config::default() });
    scheduler.unread_bytes.fetch_add(channel::MAX_UNREAD_BYTES, Ordering::Relaxed);
    let unread = scheduler.submit(job(&prompt(0, 5), 300)).unwrap();
    run(&scheduler, job(&prompt(1, 5), 3));
    let Totals { completed, preempted, .. } = scheduler.status().totals;
    assert_eq!((completed, preempted), (1, 1));
    assert_eq!(read(unread).0, expected);
    assert_eq!(scheduler.unread_bytes.load(Ordering::Relaxed), channel::MAX_UNREAD_BYTES);
}
