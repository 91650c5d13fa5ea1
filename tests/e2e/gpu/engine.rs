//! Every family's bits on a card, and what a token costs there.

use coli_device::gpu::{Counts, Settings};
use coli_engine::{Draft, Engine, Entry, Logits, Options, Sequence};

use super::{device, shared_state};
use crate::families::sequences::{follow, open};
use crate::families::tokens;
use crate::support::{bits, fixture};

const CONTEXT: usize = 320;

fn options() -> Options {
    Options { context: Some(CONTEXT), draft: Draft::Depth(3), ..Options::default() }
}

fn on_card(name: &str, vram: Option<u64>, options: Options) -> Engine {
    let gpu = Settings {
        choice: device().parse().unwrap(),
        vram,
        state_dir: Some(shared_state()),
        tester: None,
    };
    let engine = open(&fixture(name), Options { gpu, ..options });
    engine.experts().wait_until_warm();
    engine
}

fn counts(engine: &Engine) -> Counts {
    let stats = engine.stats().gpu.unwrap();
    assert!(!stats.failed, "{:?}", engine.gpu().unwrap().failure());
    stats.counts
}

/// The logits of a prefill, of decoded tokens, of a ragged batch beside a snapshot, of a sequence that
/// was saved and read again, and of a text with drafts.
fn exercise(engine: &Engine, tokens: &[u32]) -> Vec<Vec<u32>> {
    let mut all = Vec::new();
    let mut step = |entries: Vec<(Sequence, &[u32])>| {
        let entry = |(sequence, tokens): (Sequence, &[u32])| {
            Entry::new(sequence, tokens.to_vec(), Logits::All)
        };
        let mut outputs = engine.forward(entries.into_iter().map(entry).collect()).unwrap();
        all.extend(outputs.iter().map(|output| bits(output.logits.values())));
        outputs.remove(0).sequence
    };
    let (prompt, rest) = tokens.split_at(tokens.len() - 8);
    let mut sequence = step(vec![(engine.new_sequence(), prompt)]);
    for token in rest[..2].chunks(1) {
        sequence = step(vec![(sequence, token)]);
    }
    let (snapshot, mut saved) = (sequence.clone(), Vec::new());
    let sequence = step(vec![
        (sequence, &rest[2..5]),
        (snapshot, &prompt[..1]),
        (engine.new_sequence(), &rest[..2]),
    ]);
    sequence.write_since(0, &mut saved).unwrap();
    let restored = engine.new_sequence().read_more(CONTEXT, &mut &saved[..]).unwrap();
    step(vec![(restored, &rest[5..])]);
    all.push(saved.into_iter().map(u32::from).collect());
    all.push(follow(engine, &[&tokens[..4], &tokens[..3], &tokens[9..11]].concat(), |_, _| ()).0);
    all
}

#[track_caller]
fn assert_same(found: &[Vec<u32>], expected: &[Vec<u32>], case: &str) {
    assert_eq!(found.iter().zip(expected).position(|(a, b)| a != b), None, "{case}");
}

/// The most memory at which no more than `parts` parts lie on the card.
fn vram_for(engine: &Engine, name: &str, parts: usize) -> u64 {
    let mut workload = engine.blueprint().workload(None, CONTEXT, CONTEXT);
    let dimensions = engine.blueprint().dimensions;
    coli_store::add_experts(
        &mut workload,
        &engine.blueprint().running_catalog(),
        dimensions.experts_per_token,
        &[],
    );
    let placed = |vram| {
        coli_device::gpu::Placement::new(
            &workload.demand,
            vram,
            1 << 27,
            coli_device::gpu::Tuning::ALWAYS,
        )
        .parts
    };
    (1..).map(|step| step * 4000).take_while(|&vram| placed(vram) <= parts).last().expect(name)
}

fn has_the_cpus_bits(name: &str, most_dispatches: u64) {
    let (cpu, tokens) = (open(&fixture(name), options()), tokens(name));
    let (expected, layers) = (exercise(&cpu, &tokens), cpu.layers());
    let whole = on_card(name, None, options());
    assert_eq!(whole.gpu().unwrap().placement().parts, layers + 1);
    assert_same(&exercise(&whole, &tokens), &expected, "all on the card");
    a_warm_token_is_one_round_trip_a_layer(&whole, &tokens, most_dispatches);
    for parts in [layers / 2, 0] {
        let engine = on_card(name, Some(vram_for(&cpu, name, parts)), options());
        assert_same(&exercise(&engine, &tokens), &expected, &format!("{parts} layers on the card"));
        assert!(
            engine.gpu().unwrap().placement().parts == parts
                && (counts(&engine).dispatches > 0 || parts == 0)
        );
    }
}

fn a_warm_token_is_one_round_trip_a_layer(engine: &Engine, tokens: &[u32], most_dispatches: u64) {
    let blueprint = engine.blueprint();
    let sparse: Vec<_> = blueprint
        .catalog
        .layers
        .iter()
        .filter(|own| (own.layer as usize) < engine.layers())
        .collect();
    let sequence = engine
        .extend(engine.new_sequence(), &tokens[..tokens.len() - 2], Logits::Last)
        .unwrap()
        .sequence;
    let (before, uses) = (counts(engine), engine.stats().experts.uses);
    engine.extend(sequence, &tokens[..1], Logits::Last).unwrap();
    let (token, layers, moe) =
        (counts(engine).since(before), engine.layers() as u64, sparse.len() as u64);
    assert_eq!(token.expert_hits, engine.stats().experts.uses - uses);
    assert!(token.readbacks <= moe + 1 && token.submissions <= moe + 1, "{token:?}");
    assert!(
        token.dispatches <= most_dispatches * layers && token.upload_bytes <= 4096 * layers,
        "{token:?}"
    );
    // A layer reads its input and its scores, and the head its logits and the final state. One row
    // may be read for the CPU to check.
    let of_layers: usize = sparse.iter().map(|layer| layer.width + layer.count as usize + 2).sum();
    let state = blueprint.model.transformer.state_width();
    let words = of_layers + engine.vocab() + state + blueprint.dimensions.hidden;
    assert!(token.readback_bytes <= 4 * words as u64, "{token:?}");
}

macro_rules! families {
    ($($test:ident: $fixture:literal $dispatches:literal,)*) => {$(
        #[test]
        #[ignore = "needs a device"]
        fn $test() {
            has_the_cpus_bits($fixture, $dispatches);
        }
    )*};
}

families! {
    deepseek_v3: "deepseek-v3" 32,
    deepseek_v4: "deepseek-v4-flash" 32,
    deepseek_v41: "deepseek-v4.1-flash" 32,
    gemma_4: "gemma-4" 20,
    glm_4_5: "glm-4.5" 20,
    glm_5_2_fp8: "glm-5.2-fp8" 32,
    glm_5_2_g64: "glm-5.2-colibri-g64" 32,
    glm_5_3: "glm-5.3-flash" 32,
    gpt_oss: "gpt-oss" 20,
    granitemoe: "granitemoe" 20,
    inkling: "inkling" 20,
    kimi_k2: "kimi-k2" 32,
    kimi_k3: "kimi-k3" 32,
    mimo_v2: "mimo-v2" 32,
    minimax_m2: "minimax-m2" 20,
    mixtral: "mixtral" 20,
    olmoe: "olmoe" 20,
    qwen3_6: "qwen3.6" 20,
    qwen3_8: "qwen3.8-flash-next" 32,
    qwen3_moe: "qwen3-moe" 20,
    qwen3_next: "qwen3-next" 20,
    qwen4: "qwen4" 32,
}

#[test]
#[ignore = "needs a device"]
fn exact_mode_has_the_cpus_bits() {
    let (name, options) = ("glm-5.2-colibri-row", || Options { exact: true, ..options() });
    let (engine, cpu) = (on_card(name, None, options()), open(&fixture(name), options()));
    assert_same(&exercise(&engine, &tokens(name)), &exercise(&cpu, &tokens(name)), "exact");
    assert!(counts(&engine).expert_hits > 0);
}

/// Some experts are on the card. Sequences then pile up, as in a prefix cache, and evict them.
#[test]
#[ignore = "needs a device"]
fn misses_are_promoted_and_sequences_outgrow_the_card() {
    let (name, cpu) = ("olmoe", open(&fixture("olmoe"), options()));
    let (tokens, experts) = (tokens(name), cpu.blueprint().catalog.resident_bytes());
    let engine = on_card(name, Some(vram_for(&cpu, name, cpu.layers()) + experts / 2), options());
    let held = engine.experts_on_card();
    assert!(
        !held.is_empty()
            && engine.stats().gpu.unwrap().weight_bytes
                < cpu.blueprint().dense_bytes(None) + experts
    );

    let decode = |engine: &Engine, mut sequence: Sequence, tokens: &[u32]| {
        let mut all = Vec::new();
        for token in tokens.chunks(1) {
            let (before, uses) = (engine.stats(), engine.stats().experts.uses);
            let output = engine.extend(sequence, token, Logits::Last).unwrap();
            if let Some(gpu) =
                engine.stats().since(&before).gpu.filter(|gpu| gpu.counts.promotions == 0)
            {
                let (layers, missed) = (
                    engine.layers() as u64,
                    engine.stats().experts.uses - uses - gpu.counts.expert_hits,
                );
                assert!(
                    gpu.counts.readbacks <= layers + 1
                        && gpu.counts.submissions <= layers + 1 + missed.min(layers) + 2
                );
            }
            all.push(bits(output.logits.values()));
            sequence = output.sequence;
        }
        all
    };
    assert_same(
        &decode(&engine, engine.new_sequence(), &tokens[..20]),
        &decode(&cpu, cpu.new_sequence(), &tokens[..20]),
        "decode",
    );
    assert!(counts(&engine).promotions > 0 && engine.experts_on_card() != held);

    let crowd = |engine: &Engine| {
        let start = |first: usize| {
            engine
                .extend(engine.new_sequence(), &tokens[first..first + 2], Logits::None)
                .unwrap()
                .sequence
        };
        let sequences: Vec<_> = (0..24).map(start).collect();
        let entry = |sequence: &Sequence| Entry::new(sequence.clone(), vec![1], Logits::Last);
        let batches = [&sequences[..1], &sequences[..], &sequences[3..5]]
            .map(|some| engine.forward(some.iter().map(entry).collect()).unwrap());
        batches.iter().flatten().map(|output| bits(output.logits.values())).collect::<Vec<_>>()
    };
    assert_same(&crowd(&engine), &crowd(&cpu), "a crowd");
    assert!(counts(&engine).dispatches > 0);
}
