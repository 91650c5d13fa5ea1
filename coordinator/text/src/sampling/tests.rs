use super::*;

fn plain() -> Params {
    Params { temperature: 1.0, top_p: 1.0, seed: Some(7), ..Params::default() }
}

fn greedy() -> Params {
    Params { temperature: 0.0, ..plain() }
}

fn draws(params: Params, prompt: &[u32], logits: &[f32], count: usize) -> Vec<u32> {
    let mut sampler = Sampler::new(params, prompt);
    (0..count).map(|_| sampler.sample(logits, None).unwrap().token).collect()
}

#[test]
fn draws_follow_the_filtered_distribution() {
    let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
    let cases = [
        (plain(), [1.0, 4.0, 2.0, 3.0]),
        (Params { temperature: 0.5, ..plain() }, [1.0, 16.0, 4.0, 9.0]),
        (Params { top_k: 2, ..plain() }, [0.0, 4.0, 0.0, 3.0]),
        (Params { top_p: 0.75, ..plain() }, [0.0, 4.0, 2.0, 3.0]),
        (Params { top_p: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0]),
        (Params { min_p: 0.6, ..plain() }, [0.0, 4.0, 0.0, 3.0]),
        (Params { logit_bias: vec![(1, -100.0)], ..plain() }, [1.0, 0.0, 2.0, 3.0]),
    ];
    for (params, weights) in cases {
        let tokens = draws(params.clone(), &[], &logits, 4000);
        for (token, weight) in (0..).zip(weights) {
            let expected = weight / weights.iter().sum::<f64>();
            let found = tokens.iter().filter(|&&t| t == token).count() as f64 / 4000.0;
            let four_sigma = 4.0 * (expected * (1.0 - expected) / 4000.0).sqrt();
            assert!((found - expected).abs() <= four_sigma, "{params:?}: {token} has {found}");
        }
    }
}

#[test]
fn a_wide_nucleus_equals_that_of_a_full_sort() {
    let mut generator = ChaCha8Rng::seed_from_u64(1);
    let mut candidates: Vec<Scored> =
        (0..3000).map(|token| Scored { token, score: generator.random() }).collect();
    let mut sorted = candidates.clone();
    sorted.sort_by(|a, b| b.score.total_cmp(&a.score));
    keep_nucleus(&mut candidates, 0.75);
    let kept = candidates.len();
    assert_eq!(candidates, sorted[..kept]);
    let wanted = 0.75 * total_weight(&sorted);
    assert!(total_weight(&sorted[..kept - 1]) < wanted && wanted <= total_weight(&candidates));
}

#[test]
fn a_draw_depends_on_the_seed_and_the_position_alone() {
    let logits = [0.0; 50];
    let whole = draws(plain(), &[1, 2], &logits, 20);
    assert_eq!(draws(plain(), &[9; 7], &logits, 15), whole[5..]);
    assert_ne!(draws(Params { seed: Some(8), ..plain() }, &[1, 2], &logits, 20), whole);
}

#[test]
fn penalties_count_the_right_tokens() {
    let logits = [3.0, 2.5, 0.9];
    let presence = Params { presence_penalty: 2.0, ..greedy() };
    assert_eq!(draws(presence, &[0], &logits, 4), [0, 1, 0, 0]);
    let frequency = Params { frequency_penalty: 2.0, ..greedy() };
    assert_eq!(draws(frequency, &[0], &logits, 4), [0, 1, 0, 2]);
    let repetition = Params { repetition_penalty: 2.0, ..greedy() };
    assert_eq!(draws(repetition, &[0], &logits, 2), [1, 0]);
}

#[test]
fn a_mask_hides_tokens_but_not_their_logprobs() {
    let mut logits = [f32::NEG_INFINITY; 70];
    (logits[3], logits[40], logits[69]) = (0.1f32.ln(), 0.3f32.ln(), 0.6f32.ln());
    let mut sampler = Sampler::new(Params { logprobs: Some(1), ..greedy() }, &[]);
    let choice = sampler.sample(&logits, Some(&[3, 40].into_iter().collect())).unwrap();
    let Logprobs { chosen, top } = choice.logprobs.unwrap();
    assert_eq!((choice.token, top.len(), top[0].0), (40, 1, 69));
    assert!((chosen.exp() - 0.3).abs() < 1e-6 && (top[0].1.exp() - 0.6).abs() < 1e-6);
    assert!(sampler.sample(&logits, Some(&TokenMask::default())).is_err());
}

#[test]
fn bad_numbers_are_errors() {
    assert!(Sampler::new(plain(), &[]).sample(&[0.0, f32::NAN], None).is_err());
    assert!(Params { temperature: f32::NAN, ..plain() }.check(4).is_err());
    assert!(Params { logit_bias: vec![(4, 1.0)], ..plain() }.check(4).is_err());
    assert_eq!(draws(Params { temperature: 1e-45, ..plain() }, &[], &[1.0, 2.0], 3), [1, 1, 1]);
}

#[test]
fn a_vocabulary_of_many_blocks_is_ranked_as_a_whole_in_any_order_of_tasks() {
    let mut generator = ChaCha8Rng::seed_from_u64(2);
    let logits: Vec<f32> =
        (0..3 * blocks::BLOCK + 77).map(|_| generator.random_range(-9.0..9.0)).collect();
    let mut ranking: Vec<u32> = (0..logits.len() as u32).collect();
    ranking.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    let mask: TokenMask = ranking[1..].iter().copied().collect();
    let choices = |params: Params| {
        let backwards: Spread = Box::new(|count, task| (0..count).rev().for_each(task));
        let samplers =
            [Sampler::new(params.clone(), &[]), Sampler::new(params, &[]).spread_by(backwards)];
        let [plain, spread] = samplers.map(|mut sampler| {
            Vec::from_iter((0..40).map(|_| sampler.sample(&logits, Some(&mask)).unwrap()))
        });
        assert_eq!(plain, spread);
        plain
    };
    let tokens = |params| Vec::from_iter(choices(params).iter().map(|choice| choice.token));
    assert_eq!(tokens(Params { presence_penalty: 2.0, ..greedy() }), ranking[1..41]);
    let drawn = HashSet::<u32>::from_iter(tokens(Params { top_k: 4, ..plain() }));
    assert_eq!(drawn, ranking[1..5].iter().copied().collect());

    let top = choices(Params { logprobs: Some(9), ..plain() }).remove(0).logprobs.unwrap().top;
    let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
    assert!(top.iter().map(|best| best.0).eq(ranking[..9].iter().copied()));
    assert!((f64::from(top[0].1 - logits[ranking[0] as usize]) + total.ln()).abs() < 1e-5);
}
