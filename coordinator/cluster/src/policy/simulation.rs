//! Seeded clusters in virtual time.

use fixedbitset::FixedBitSet;
use rand::seq::index::sample;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::dispatch::{Dispatch, ORPHAN_SECONDS, Stranded};
use super::member::{COORDINATOR, HEARTBEAT, Member, Standing};
use super::routing::{self, Need};
use super::speed::Speed;
use super::{Layer, placement};

const BYTES: u64 = 1_000_000;
const COMPUTE_RATE: f64 = 1e10;

/// How a simulated worker really behaves, whatever the coordinator believes.
#[derive(Clone, Copy, PartialEq)]
enum Health {
    Well,
    /// Answers heartbeats at once, and calls after this many seconds.
    Slow(f64),
    Frozen,
    /// Reports a failure for every call.
    Broken,
}

struct World {
    layers: Vec<Layer>,
    members: Vec<Member>,
    health: Vec<Health>,
    heat: Vec<u32>,
    replicas: usize,
    random: ChaCha8Rng,
    now: f64,
    next_heartbeat: f64,
    /// Experts computed by each member.
    served: Vec<usize>,
}

impl World {
    /// Resident workers around a coordinator that holds everything and stays in reserve.
    fn new(seed: u64, workers: usize, replicas: usize, per_layer: usize) -> Self {
        let layer =
            |index| Layer { experts: index * per_layer..(index + 1) * per_layer, bytes: BYTES };
        let experts = 12 * per_layer;
        let mut coordinator =
            Member::new(0, Speed::new(COMPUTE_RATE, 1e9, None).without_link(), experts);
        coordinator.standing = Standing::Reserve;
        coordinator.held = (0..experts).collect();
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut world = Self {
            layers: (0..12).map(layer).collect(),
            members: vec![coordinator],
            health: vec![Health::Well],
            heat: (0..experts).map(|_| random.random_range(0..100)).collect(),
            replicas,
            random,
            now: 0.0,
            next_heartbeat: 0.0,
            served: vec![0],
        };
        (0..workers).for_each(|_| _ = world.join());
        world
    }

    fn join(&mut self) -> &mut Member {
        let speed = Speed::new(COMPUTE_RATE * self.random.random_range(0.85..1.15), 1e9, None);
        let mut member = Member::new(self.random.random(), speed, self.heat.len());
        (member.store_bytes, member.cache_bytes) = (1 << 50, 1 << 50);
        self.members.push(member);
        self.health.push(Health::Well);
        self.served.push(0);
        self.members.last_mut().unwrap()
    }

    /// Places and fetches. Returns the fraction of all copies that had to be fetched.
    fn settle(&mut self) -> f64 {
        let shares = placement::storage(&self.members, &self.layers, &self.heat, self.replicas);
        let mut fetched = 0;
        for (member, share) in self.members.iter_mut().zip(shares).skip(1) {
            for expert in share.ones() {
                fetched += usize::from(!member.held.contains(expert));
                member.held.set(expert, true);
                member.resident.set(expert, member.cache_bytes == 1 << 50);
            }
            member.share = share;
        }
        let homes = placement::homes(&self.members, &self.layers, &self.heat);
        self.members.iter_mut().zip(homes).for_each(|(member, home)| member.home = home);
        fetched as f64 / (self.heat.len() * self.replicas) as f64
    }

    fn settled(mut self) -> Self {
        self.settle();
        self
    }

    fn stored(&self, worker: usize) -> usize {
        self.members[worker].share.count_ones(..)
    }

    fn copies(&self, expert: usize) -> usize {
        self.members[1..].iter().filter(|member| member.share.contains(expert)).count()
    }

    fn top_eight(&mut self) -> Vec<Need> {
        let experts = self.layers[self.random.random_range(0..12)].experts.clone();
        let need =
            |index| Need { expert: experts.start + index, bytes: BYTES, rows: 1, row_bytes: 0 };
        sample(&mut self.random, experts.len(), 8).into_iter().map(need).collect()
    }

    /// How many times fewer experts the busiest worker computes than a lone one would.
    fn speed_up(&mut self) -> f64 {
        let mut busiest = 0;
        for _ in 0..500 {
            let needs = self.top_eight();
            let choices = routing::choose(&self.members, &needs, |_, _| true);
            let count = |choice| choices.iter().filter(|other| *other == choice).count();
            busiest += choices.iter().map(count).max().unwrap();
        }
        8.0 * 500.0 / busiest as f64
    }

    /// Runs one call to its end, and returns how long it took.
    fn call(&mut self) -> Result<f64, Stranded> {
        let (start, mut dispatch) = (self.now, Dispatch::new(self.top_eight()));
        let mut answers: Vec<(f64, usize)> = Vec::new();
        let outcome = loop {
            if dispatch.is_done() {
                break Ok(self.now - start);
            }
            let sent = match dispatch.advance(&mut self.members, self.now) {
                Ok(sent) => sent,
                Err(stranded) => break Err(stranded),
            };
            answers.extend(sent.map(|index| (self.answer_time(&dispatch, index), index)));
            let next = dispatch.next_deadline(self.now).min(self.next_heartbeat);
            self.now = answers.iter().map(|answer| answer.0).fold(next, f64::min);
            let now = self.now;
            for (_, index) in answers.extract_if(.., |answer| answer.0 <= now) {
                self.answer(&mut dispatch, index);
            }
            if now >= self.next_heartbeat {
                self.heartbeat(&mut dispatch);
            }
            assert!(now - start < 60.0, "the call neither ends nor fails");
        };
        (0..dispatch.attempts().len()).for_each(|index| dispatch.close(index, &mut self.members));
        assert!(self.members.iter().all(|member| member.backlog < 1e-9));
        outcome
    }

    fn answer_time(&self, dispatch: &Dispatch, index: usize) -> f64 {
        let attempt = &dispatch.attempts()[index];
        let member = &self.members[attempt.member];
        assert!(
            attempt.needs.iter().all(|&need| member.held.contains(dispatch.needs()[need].expert))
        );
        let delay = match self.health[attempt.member] {
            Health::Well | Health::Broken => member.speed.round_trip(),
            Health::Slow(seconds) => seconds,
            Health::Frozen => f64::INFINITY,
        };
        self.now + delay + attempt.load.computed / COMPUTE_RATE
    }

    fn answer(&mut self, dispatch: &mut Dispatch, index: usize) {
        let (member, needs) =
            (dispatch.attempts()[index].member, dispatch.attempts()[index].needs.len());
        if self.health[member] == Health::Broken {
            return dispatch.failed(index, &mut self.members, self.now);
        }
        self.served[member] += needs;
        dispatch.progressed(index, needs, self.now);
        dispatch.close(index, &mut self.members);
    }

    fn heartbeat(&mut self, dispatch: &mut Dispatch) {
        self.next_heartbeat += HEARTBEAT;
        for worker in 1..self.members.len() {
            if self.health[worker] != Health::Frozen {
                self.members[worker].heard();
            } else if self.members[worker].is_connected() && !self.members[worker].pinged() {
                self.members[worker].standing = Standing::Absent;
                for index in 0..dispatch.attempts().len() {
                    if dispatch.attempts()[index].member == worker {
                        dispatch.close(index, &mut self.members);
                    }
                }
            }
        }
    }

    fn run(&mut self, calls: usize) -> f64 {
        (0..calls).map(|_| self.call().unwrap()).sum()
    }
}

#[test]
fn every_expert_gets_its_copies_and_every_layer_is_spread() {
    for (seed, workers, replicas) in [(1, 1, 2), (2, 2, 1), (3, 3, 2), (4, 5, 3), (5, 64, 2)] {
        let world = World::new(seed, workers, replicas, 128).settled();
        let copies = replicas.min(workers);
        assert!((0..world.heat.len()).all(|expert| world.copies(expert) == copies));
        let due = (128 * copies) as f64 / workers as f64;
        for (member, layer) in world.members[1..].iter().zip(world.layers.iter().cycle()) {
            let stored = layer.experts.clone().filter(|&e| member.share.contains(e)).count();
            assert!((stored as f64 - due).abs() <= 3.0, "{workers} workers: {stored}, not {due}");
        }
    }
}

#[test]
fn a_join_or_a_departure_moves_about_one_nth() {
    for (seed, workers, replicas) in [(1, 2, 1), (2, 4, 1), (3, 4, 2), (4, 9, 2), (5, 63, 2)] {
        let mut world = World::new(seed, workers, replicas, 128).settled();
        let nth = 1.0 / (workers + 1) as f64;
        world.join();
        let moved = world.settle();
        assert!((0.9 * nth..1.1 * nth).contains(&moved), "join of {workers}: {moved}");
        world.members[1].standing = Standing::Forgotten;
        let moved = world.settle();
        assert!(moved < 1.1 * nth, "departure from {workers}: {moved}");
        assert!((0..world.heat.len()).all(|expert| world.copies(expert) == replicas));
    }
}

#[test]
fn restarts_move_nothing() {
    for (seed, workers, replicas) in [(1, 3, 1), (2, 5, 2), (3, 64, 2)] {
        let mut world = World::new(seed, workers, replicas, 64).settled();
        world.members[2].standing = Standing::Absent;
        assert_eq!(world.settle(), 0.0, "while a worker is down");
        world.members[2].standing = Standing::Ready;
        // A new coordinator meets them in another order, with other measurements and other heat.
        world.members[1..].reverse();
        world.heat.reverse();
        for member in &mut world.members[1..] {
            member.speed =
                Speed::new(COMPUTE_RATE * world.random.random_range(0.8..1.2), 1e9, None);
        }
        assert_eq!(world.settle(), 0.0, "after the coordinator's restart");
    }
}

#[test]
fn scarce_room_covers_the_model_before_it_repeats_it() {
    let mut world = World::new(1, 3, 2, 32);
    let room = [50, 150, 250];
    (0..3).for_each(|worker| world.members[worker + 1].store_bytes = room[worker] * BYTES);
    world.settle();
    assert!((0..3).all(|worker| world.stored(worker + 1) <= room[worker] as usize));
    assert!((0..384).all(|expert| world.copies(expert) >= 1));
}

#[test]
fn experts_without_a_source_go_only_to_workers_that_have_them() {
    let mut world = World::new(1, 2, 1, 32);
    world.members[COORDINATOR].held = FixedBitSet::with_capacity(384);
    world.members[1].held = FixedBitSet::with_capacity(384);
    world.members[1].held.insert_range(..100);
    world.settle();
    assert_eq!((world.stored(1), world.stored(2)), (100, 0));
    assert_eq!(placement::spare(&world.members, 1), FixedBitSet::with_capacity(384));
    world.members[2].has_origin = true;
    world.settle();
    assert!((0..384).all(|expert| world.copies(expert) == 1));
}

#[test]
fn shares_follow_ram_when_disks_are_slow() {
    let mut world = World::new(1, 2, 1, 32);
    for (worker, experts) in [(1, 290), (2, 100)] {
        world.members[worker].speed = Speed::new(COMPUTE_RATE, 1e9, Some(1e8));
        world.members[worker].cache_bytes = experts * BYTES;
    }
    world.settle();
    assert!((275..=295).contains(&world.stored(1)), "{}", world.stored(1));
}

#[test]
fn ram_is_pooled_and_not_duplicated() {
    let mut world = World::new(1, 4, 2, 32);
    world.members.iter_mut().for_each(|member| member.cache_bytes = 60 * BYTES);
    world.settle();
    let cached = |member| placement::cache_order(member, &world.heat).into_iter().take(60);
    let distinct: std::collections::HashSet<_> =
        world.members[1..].iter().flat_map(cached).collect();
    assert_eq!(distinct.len(), 240);
    assert!((0..384).all(|expert| world.heat[expert] < 60 || distinct.contains(&expert)));
}

#[test]
fn a_slow_or_distant_worker_gets_nothing() {
    for replicas in [1, 2] {
        let mut world = World::new(1, 4, replicas, 32);
        world.join().speed.heard_heartbeat(0.02);
        world.settle();
        assert_eq!(world.stored(5), 0);

        let mut world = World::new(2, 5, replicas, 32);
        for (index, member) in world.members.iter_mut().enumerate() {
            member.speed = Speed::new(COMPUTE_RATE, 1e9, Some(if index == 5 { 2e7 } else { 1e8 }));
            member.cache_bytes = 0;
        }
        world.settle();
        assert_eq!(world.stored(5), 0);
    }
}

#[test]
fn choosing_between_two_copies_evens_out_a_layer() {
    let one = World::new(1, 4, 1, 256).settled().speed_up();
    let two = World::new(1, 4, 2, 256).settled().speed_up();
    assert!(one > 2.2 && two > 3.1, "{one} {two}");
}

#[test]
fn a_call_follows_ram_and_then_its_hint() {
    let mut world = World::new(1, 2, 2, 32).settled();
    world.members.iter_mut().for_each(|member| member.resident = FixedBitSet::with_capacity(384));
    let needs = world.top_eight();
    needs[..4].iter().for_each(|need| world.members[2].resident.set(need.expert, true));
    routing::hint(&mut world.members, &needs);
    assert_eq!(
        world.members.iter().map(|member| member.hinted.len()).collect::<Vec<_>>(),
        [0, 2, 2]
    );
    let choices = routing::choose(&world.members, &needs, |_, _| true);
    assert_eq!(choices[..4], [Some(2); 4]);
    for (need, choice) in needs.iter().zip(choices).skip(4) {
        assert!(world.members[choice.unwrap()].hinted.contains(&need.expert));
    }
}

#[test]
fn a_frozen_worker_costs_one_short_wait() {
    for (workers, replicas, pause) in [(4, 2, 0.04), (64, 2, 0.04), (3, 1, 2.0)] {
        let mut world = World::new(1, workers, replicas, 64).settled();
        let healthy = world.run(300);
        world.health[2] = Health::Frozen;
        let frozen = world.run(300);
        // With one copy the coordinator steps in, and it reads from disk.
        assert!(frozen < 2.0 * healthy + pause, "{workers} workers: {frozen} against {healthy}");
        assert_eq!(world.served[COORDINATOR] > 0, replicas == 1);
    }
}

#[test]
fn a_slow_disk_is_not_mistaken_for_death() {
    let mut world = World::new(1, 1, 1, 32).settled();
    world.health[1] = Health::Slow(40.0);
    assert!(world.call().unwrap() >= 40.0);
    assert_eq!((world.members[1].standing, world.served[COORDINATOR]), (Standing::Ready, 0));
}

#[test]
fn without_a_copy_a_call_fails_in_time_and_names_the_experts() {
    for health in [Health::Frozen, Health::Broken] {
        let mut world = World::new(1, 2, 1, 8).settled();
        world.members[COORDINATOR].held = FixedBitSet::with_capacity(96);
        world.health[1] = health;
        let Stranded(experts) = world.call().unwrap_err();
        assert!(!experts.is_empty() && experts.iter().all(|&e| world.members[1].held.contains(e)));
        assert!(world.now < 2.0 * ORPHAN_SECONDS + 1.0);
        (world.health[1], world.members[1].standing) = (Health::Well, Standing::Ready);
        assert!(world.call().is_ok());
    }
}

#[test]
fn calls_survive_random_faults_among_64_workers() {
    for seed in 0..4 {
        let mut world = World::new(seed, 64, 2, 64).settled();
        for _ in 0..300 {
            let worker = world.random.random_range(1..=64);
            let faults = [Health::Well, Health::Slow(0.2), Health::Frozen, Health::Broken];
            world.health[worker] = faults[world.random.random_range(0..4)];
            if world.health[worker] != Health::Frozen {
                world.members[worker].standing = Standing::Ready;
            }
            assert!(world.call().unwrap() < 3.0);
        }
    }
}
