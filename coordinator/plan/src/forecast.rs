//! Where the experts would lie, and how fast the model would then run. Nothing here does I/O.

use anyhow::{Result, anyhow};
use coli_cluster::policy::shares::{self, Costs};
use coli_cluster::policy::slicing::{self, Candidate, ExpertCache};
use coli_cluster::policy::split::Helper;
use coli_device::gpu::{Demand, RamChange, Speeds};
use coli_kernels::MatmulRate;
use coli_proto::SliceBudget;
use coli_store::budget::{Budget, Refusal};
use serde::Serialize;

use crate::Setup;
use crate::card::CardPlan;
use crate::machine::{Machine, Workers};
use crate::probe::Rates;
use crate::slices::Slices;
use crate::speed::{self, Member, Model, Outlook, Split};
use crate::workload::{Load, Workload};

/// The prompt that prefill is predicted for, which is also that of `bench speed`.
pub const PROMPT_TOKENS: usize = 512;
/// A coding agent's first request is about this long.
pub const LONG_PROMPT_TOKENS: usize = 15_000;
/// The share of a memory's rated bandwidth that reading weights reaches.
const MEMORY_EFFICIENCY: f64 = 0.7;
const OUTPUT_VALUE_BYTES: usize = 2;

#[derive(Debug, Serialize)]
pub struct Forecast {
    pub context: usize,
    pub placement: Vec<Placed>,
    /// The share of dense weight bytes that workers multiply in decode.
    pub dense_remote_share: f64,
    pub hit_rate: Range,
    pub decode_tok_s: Range,
    pub prefill_tok_s: Range,
    /// The wait for [`LONG_PROMPT_TOKENS`], if the context holds so many.
    pub long_prompt_seconds: Option<Range>,
    /// The expected time of one decoded token.
    pub seconds: Split,
    /// The name of the part of `seconds` that takes longest.
    pub bottleneck: &'static str,
}

/// The part that a machine plays, or each of several that are alike.
#[derive(Debug, Serialize)]
pub struct Placed {
    pub role: &'static str,
    pub count: usize,
    /// Its share of all expert calls.
    pub share: f64,
    pub stored_bytes: u64,
    pub cached_bytes: u64,
    /// The experts on its card, beside those.
    pub gpu_bytes: u64,
    /// Its slices of the dense matrices.
    pub slice_bytes: u64,
    /// Speeds are in bytes a second, and the disk's is known only if it matters.
    pub memory_speed: f64,
    pub disk_speed: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Range {
    pub low: f64,
    pub expected: f64,
    pub high: f64,
}

impl From<[f64; 3]> for Range {
    fn from([low, expected, high]: [f64; 3]) -> Self {
        Self { low: low.min(expected), expected, high: high.max(expected) }
    }
}

/// Machines of one kind, with the RAM that each has for experts.
struct Group {
    role: &'static str,
    cache_bytes: u64,
    /// The RAM that a worker's cache and slices share, whatever `--cap` says.
    slice_budget: Option<SliceBudget>,
    described: Workers,
    card: Option<CardPlan>,
}

impl Group {
    fn card_bytes(&self) -> u64 {
        self.card.as_ref().map_or(0, |card| card.summary().experts)
    }
}

pub(super) fn card_plan(
    machine: &Machine,
    demand: &Demand,
    workload: &Workload,
    rates: &Rates,
) -> Option<CardPlan> {
    let expert: Vec<Load> = workload.expert().collect();
    let rate = matmul_rate(machine, rates, &expert);
    let weights_per_byte = expert.iter().map(|load| load.weights).sum::<f64>()
        / expert.iter().map(|load| load.bytes).sum::<f64>();
    let cpu = Speeds {
        decode_bytes_per_s: rate.single,
        prefill_multiply_adds_per_s: rate.batched * weights_per_byte,
    };
    Some(machine.card?.plan(demand, cpu))
}

/// The coordinator's cache while it decodes with a full `--ctx`, or else after one prompt.
pub(super) fn own_cache(workload: &Workload, setup: &Setup, budget: &Budget) -> u64 {
    let tokens = setup.context.unwrap_or(PROMPT_TOKENS.min(budget.context)) as u64;
    budget.cache_bytes(workload.needs.state_fixed + workload.needs.state_per_token * tokens, 1)
}

fn groups(
    workload: &Workload,
    setup: &Setup,
    budget: &Budget,
    rates: &Rates,
) -> Result<Vec<Group>> {
    let one_a_layer: u64 =
        workload.catalog.layers.iter().map(|layer| layer.resident_bytes() as u64).sum();
    let most = setup.cap.map_or(u64::MAX, |cap| one_a_layer.saturating_mul(cap as u64));
    let coordinator = Group {
        role: "coordinator",
        cache_bytes: own_cache(workload, setup, budget).min(most),
        slice_budget: None,
        card: card_plan(&setup.coordinator, &workload.demand, workload, rates),
        described: Workers {
            count: 1,
            machine: setup.coordinator,
            link_speed: f64::INFINITY,
            round_trip: 0.0,
        },
    };
    let workers = setup.workers.iter().map(|&described| {
        let ceiling = described.machine.ram.unwrap_or(setup.default_ram);
        let card = card_plan(
            &described.machine,
            &coli_service::worker_workload(&workload.catalog).demand,
            workload,
            rates,
        );
        let change = card.as_ref().map_or_else(RamChange::default, CardPlan::ram_change);
        let budget = coli_service::worker_budget(&workload.catalog, ceiling, change).map_err(
            |Refusal { needed, .. }| {
                anyhow!(
                    "a worker for this model needs ram={:.2} or more",
                    needed as f64 / 1e9 + 0.005
                )
            },
        )?;
        let ram_bytes = budget.cache_bytes(0, 0);
        let slice_budget = Some(SliceBudget { ram_bytes });
        let compute_limit = described.machine.compute_limit.or(setup.coordinator.compute_limit);
        let described =
            Workers { machine: Machine { compute_limit, ..described.machine }, ..described };
        Ok(Group {
            role: "worker",
            cache_bytes: ram_bytes.min(most),
            slice_budget,
            described,
            card,
        })
    });
    let serves = setup.local_experts || setup.workers.is_empty();
    serves.then_some(Ok(coordinator)).into_iter().chain(workers).collect()
}

/// A machine's memory speed, and its arithmetic as a multiple of this machine's.
fn pace(machine: &Machine, rates: &Rates) -> (f64, f64) {
    let memory =
        machine.memory_speed.map_or(rates.memory_speed(), |rated| rated * MEMORY_EFFICIENCY);
    (memory, machine.cores.map_or(1.0, |cores| cores as f64 / rates.threads as f64))
}

/// How fast a machine multiplies matrices of these sizes and formats.
fn matmul_rate(machine: &Machine, rates: &Rates, loads: &[Load]) -> MatmulRate {
    let (memory, arithmetic) = pace(machine, rates);
    let (single, batched) = rates.seconds(loads.iter().copied());
    let bytes: f64 = loads.iter().map(|load| load.bytes).sum();
    let single = bytes / single * memory / rates.memory_speed();
    MatmulRate {
        single: machine.compute_limit.map_or(single, |limit| limit.min(single)),
        batched: bytes / batched * arithmetic,
    }
}

/// Deals the slices as the cluster would. `members` has one entry for each machine of `groups`.
fn deal_slices(
    workload: &Workload,
    setup: &Setup,
    rates: &Rates,
    groups: &[Group],
    members: &[Member],
) -> Slices {
    let home = matmul_rate(&setup.coordinator, rates, &workload.dense);
    let experts = workload.catalog.ids().count().max(1) as f64;
    let all = workload.needs.all_experts.max(1) as f64;
    let machines = groups.iter().flat_map(|group| vec![group; group.described.count]).zip(members);
    let candidate = |(group, member): (&Group, &Member)| {
        let Workers { machine, link_speed: link_rate, round_trip, .. } = group.described;
        let cache = ExpertCache {
            bytes: ((member.share * setup.replicas as f64).min(1.0) * all)
                .min(group.cache_bytes as f64),
            experts_per_layer: experts / workload.catalog.layers.len().max(1) as f64,
            disk_pace: member.read * experts / all,
        };
        let room = group.slice_budget.filter(|_| setup.dense_slices);
        let rate = matmul_rate(&machine, rates, &workload.dense);
        Candidate {
            helper: Helper {
                rate,
                round_trip,
                link_rate: if room.is_some() { link_rate } else { 1.0 },
                wait: 0.0,
                most: 1.0,
            },
            room_bytes: room.map_or(0.0, |budget| slicing::room_bytes(budget, cache, home)),
        }
    };
    // The first layers' matrices are on the card, and are not sliced.
    let card = card_plan(&setup.coordinator, &workload.demand, workload, rates);
    let on_card = card
        .map_or(0.0, |card| card.dense_share * workload.dense_groups.len() as f64)
        .ceil() as usize;
    Slices::deal(
        &workload.dense_groups[on_card.min(workload.dense_groups.len())..],
        home,
        machines.map(candidate).collect(),
    )
}

impl Forecast {
    /// Whether experts are read from disk often enough to matter.
    pub fn streams(&self) -> bool {
        self.hit_rate.low < 0.995
    }

    pub(super) fn new(
        workload: &Workload,
        setup: &Setup,
        budget: &Budget,
        rates: &Rates,
        own_disk: impl FnOnce() -> Result<f64>,
    ) -> Result<Self> {
        let groups = groups(workload, setup, budget, rates)?;
        let (catalog, all) = (&workload.catalog, workload.needs.all_experts.max(1) as f64);
        let experts = catalog.ids().count().max(1) as f64;
        let dense_bytes: f64 = workload.dense.iter().map(|load| load.bytes).sum();
        // Slices that do not fit beside the experts push some out, if the disk is fast enough.
        let wanted = match setup.dense_slices && !setup.workers.is_empty() {
            true => all * setup.replicas as f64 + dense_bytes,
            false => all,
        };
        let is_short = groups
            .iter()
            .map(|group| {
                (group.cache_bytes + group.card_bytes()) as f64 * group.described.count as f64
            })
            .sum::<f64>()
            < wanted;
        let undescribed = groups.iter().any(|group| group.described.machine.disk_speed.is_none());
        let own_disk = (is_short && undescribed).then(own_disk).transpose()?;
        let disk_of = |group: &Group| group.described.machine.disk_speed.or(own_disk);

        let expert: Vec<Load> = workload.expert().collect();
        let expert_bytes: f64 = expert.iter().map(|load| load.bytes).sum();
        let (input, output) = catalog.layers.last().map_or((0, 0), |layer| {
            let wide = layer.input_form(false) == layer.input_form(true);
            (
                layer.input_form(false).wire_bytes(layer.width),
                layer.width * if wide { 4 } else { OUTPUT_VALUE_BYTES },
            )
        });
        let member = |group: &Group| {
            let Workers { machine, link_speed, round_trip, .. } = group.described;
            let rate = matmul_rate(&machine, rates, &expert);
            let on_cpu = Member {
                share: 0.0,
                cached: (group.cache_bytes + group.card_bytes()) as f64 / all,
                compute: rate.seconds(expert_bytes, 1),
                batched_compute: expert_bytes / rate.batched,
                // Where RAM is enough the disk is not timed, and is only a thing to be avoided.
                read: disk_of(group)
                    .map_or(1.0, |speed| catalog.stored_bytes() as f64 / experts / speed),
                reply: output as f64 / link_speed,
                round_trip: round_trip + input as f64 / link_speed,
            };
            let (weights, likely) = (
                expert.iter().map(|load| load.weights).sum(),
                Outlook::range(workload.flat_routing)[1],
            );
            let tokens = (PROMPT_TOKENS * workload.experts_per_token * catalog.layers.len()) as f64
                / experts;
            let served =
                all / groups.iter().map(|group| group.described.count).sum::<usize>() as f64;
            group.card.as_ref().map_or(on_cpu, |card| {
                card.member(on_cpu, expert_bytes, weights, tokens, served, likely)
            })
        };
        let mut members: Vec<_> =
            groups.iter().flat_map(|group| vec![member(group); group.described.count]).collect();
        share_out(&mut members);
        let slices = deal_slices(workload, setup, rates, &groups, &members);

        let mut first = 0;
        let placement = groups.iter().map(|group| {
            let (share, count) = (members[first].share, group.described.count);
            let slice_bytes = (slices.bytes(first, count) / count as f64) as u64;
            let room =
                group.slice_budget.map_or(u64::MAX, |budget| budget.cache_bytes(slice_bytes));
            let cache_bytes = group.cache_bytes.min(room);
            for member in &mut members[first..first + count] {
                member.cached = (cache_bytes + group.card_bytes()) as f64 / all / member.share;
            }
            first += count;
            let copies = if group.role == "worker" { setup.replicas as f64 } else { f64::INFINITY };
            let stored = (share.max(f64::MIN_POSITIVE) * copies).min(1.0);
            Placed {
                role: group.role,
                count,
                share,
                stored_bytes: (stored * catalog.stored_bytes() as f64) as u64,
                cached_bytes: cache_bytes.min((stored * all) as u64),
                gpu_bytes: group.card_bytes().min((stored * all) as u64),
                slice_bytes,
                memory_speed: pace(&group.described.machine, rates).0,
                disk_speed: disk_of(group),
            }
        });
        let placement = placement.collect();

        let chunk = budget.chunk.min(PROMPT_TOKENS);
        let (decode_saving, prefill_saving) = (slices.saving(1), slices.saving(chunk));
        let model =
            Model { decode_saving, prefill_saving, ..dense_model(workload, setup, rates, experts) };
        let outlooks = Outlook::range(workload.flat_routing);
        let splits = outlooks.map(|outlook| speed::decode(&model, &members, outlook));
        let long_prompt = |outlook| {
            let chunk = budget.chunk.min(LONG_PROMPT_TOKENS);
            let model = Model { prefill_saving: slices.saving(chunk), ..model };
            let attention = attention_seconds(workload, setup, rates);
            speed::long_prompt(&model, &members, LONG_PROMPT_TOKENS, chunk, attention, outlook)
        };
        let [worst, likeliest, best] = outlooks;
        let seconds = splits[1];
        let parts = [
            ("dense", seconds.dense),
            ("experts", seconds.experts),
            ("disk", seconds.disk),
            ("network", seconds.network),
        ];
        Ok(Self {
            context: budget.context,
            placement,
            dense_remote_share: slices.bytes(0, members.len()) / dense_bytes,
            hit_rate: outlooks.map(|outlook| outlook.hit_rate(&members).min(1.0)).into(),
            decode_tok_s: splits.map(|split| split.total().recip()).into(),
            prefill_tok_s: outlooks
                .map(|outlook| speed::prefill(&model, &members, chunk, outlook).recip())
                .into(),
            long_prompt_seconds: (budget.context > LONG_PROMPT_TOKENS)
                .then(|| [best, likeliest, worst].map(long_prompt).into()),
            seconds,
            bottleneck: parts
                .into_iter()
                .max_by(|a, b| a.1.total_cmp(&b.1))
                .map_or("dense", |part| part.0),
        })
    }
}

/// Gives each member the share that the cluster would.
fn share_out(members: &mut [Member]) {
    let costs = members.iter().map(|member| Costs {
        distance: member.round_trip,
        compute: member.compute + member.reply,
        disk: member.read,
        cache: member.cached,
        room: 1.0,
    });
    let shares = shares::fractions(&costs.collect::<Vec<_>>(), 1);
    let total: f64 = shares.iter().sum();
    for (member, share) in members.iter_mut().zip(shares) {
        member.share = share / total;
    }
}

/// What attention adds to the long prompt. It is never shared with workers.
fn attention_seconds(workload: &Workload, setup: &Setup, rates: &Rates) -> f64 {
    let on_cpu = rates.attention_products() * pace(&setup.coordinator, rates).1;
    let card = card_plan(&setup.coordinator, &workload.demand, workload, rates);
    let rate = card.and_then(|card| card.attention_products()).unwrap_or(on_cpu);
    workload.attention / rate
}

fn dense_model(workload: &Workload, setup: &Setup, rates: &Rates, experts: f64) -> Model {
    let memory = pace(&setup.coordinator, rates).0;
    let rate = matmul_rate(&setup.coordinator, rates, &workload.dense);
    let bytes: f64 = workload.dense.iter().map(|load| load.bytes).sum();
    let weights: f64 = workload.dense.iter().map(|load| load.weights).sum();
    // Recurrent state is read and written once a token.
    let state = 2.0 * workload.needs.state_fixed as f64 / memory;
    let expert_layers = workload.catalog.layers.len();
    let on_cpu = Model {
        dense_seconds: rate.seconds(bytes, 1) + state,
        dense_batched_seconds: bytes / rate.batched * (1.0 - workload.head_weights / weights),
        decode_saving: 0.0,
        prefill_saving: 0.0,
        layers: workload.layers,
        expert_layers,
        experts_per_layer: experts / expert_layers.max(1) as f64,
        experts_per_token: workload.experts_per_token,
        replicas: setup.replicas,
    };
    match card_plan(&setup.coordinator, &workload.demand, workload, rates) {
        Some(card) => card.dense(on_cpu, bytes, weights - workload.head_weights),
        None => on_cpu,
    }
}
