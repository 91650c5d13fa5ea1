//! The log-probabilities of a prompt's own tokens.

use super::*;
use crate::generate::{FinishReason, Input, Request, Update, generate};

fn echo(scheduler: &Scheduler, prompt: &[u32], max_tokens: usize) -> Update {
    let request =
        Request::new(Input::Tokens(vec![prompt.to_vec()]), job(&[], 0).params, max_tokens);
    let request = Request { prompt_logprobs: Some(2), ignore_eos: true, ..request };
    let (mut replies, mut whole) = (generate(scheduler, request).unwrap(), Update::default());
    while let Some((_, update)) = replies.blocking_next().unwrap() {
        whole.append(update);
    }
    whole
}

#[test]
fn they_match_the_reference_though_the_prompt_is_cached() {
    for model in ["granitemoe", "qwen3.6"] {
        let (rig, file) =
            (Rig::new(model), |name| std::fs::read(fixture(model).join(name)).unwrap());
        let prompt: Vec<u32> = serde_json::from_slice(&file("tokens.json")).unwrap();
        let reference: Vec<f32> = bytemuck::pod_collect_to_vec(&file("logits.f32"));
        let scheduler = rig.start(Config::default());
        run(&scheduler, job(&prompt, 1));

        let Update { prompt: scored, tokens, end, .. } = echo(&scheduler, &prompt, 0);
        assert_eq!((tokens, end.unwrap().reason), (vec![], FinishReason::Length));
        assert_eq!(Vec::from_iter(scored.iter().map(|each| each.token)), prompt);
        assert_eq!(scored[0].logprobs, None);
        for (each, row) in scored[1..].iter().zip(reference.chunks(rig.engine.vocab())) {
            let total = row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
            let (ours, mut sorted) = (each.logprobs.as_ref().unwrap(), row.to_vec());
            sorted.sort_by(|a, b| b.total_cmp(a));
            let expected = [row[each.token as usize], sorted[0], sorted[1]];
            for (ours, logit) in [&ours.chosen, &ours.top[0], &ours.top[1]].iter().zip(expected) {
                assert!((ours.value - (logit - total)).abs() < 2e-3);
            }
        }
    }
}

#[test]
fn a_prompt_of_many_chunks_scores_a_reply_as_it_was_sampled() {
    let rig = Rig::drafting("granitemoe", Draft::Depth(2));
    let (scheduler, start) = (rig.start(Config::default()), prompt(0, 2 * CHUNK - 5));
    let reply = rig.reference(job(&start, 20));
    let text = [start.clone(), reply.iter().map(|choice| choice.token).collect()].concat();
    let Update { prompt: scored, tokens, .. } = echo(&scheduler, &text[..text.len() - 3], 3);
    assert_eq!(tokens, text[text.len() - 3..]);
    let ours =
        scored[start.len()..].iter().map(|each| each.logprobs.as_ref().unwrap().chosen.value);
    assert!(ours.eq(reply[..17].iter().map(|choice| choice.logprobs.as_ref().unwrap().chosen)));
}

#[test]
fn a_job_that_is_preempted_reports_each_token_once() {
    let (rig, long) = (Rig::new("granitemoe"), prompt(0, 3 * CHUNK));
    let scheduler = rig.start(Config { max_running: 1, ..Config::default() });
    let submit = || scheduler.submit(Job { prompt_logprobs: Some(0), ..job(&long, 0) }).unwrap();
    let scores = |generation: Generation| {
        Vec::from_iter(generation.filter_map(|event| match event.unwrap() {
            Event::Prompt(choice) => Some(choice),
            _ => None,
        }))
    };
    let expected = scores(submit());
    scheduler.unread_bytes.fetch_add(channel::MAX_UNREAD_BYTES, Ordering::Relaxed);
    let unread = submit();
    run(&scheduler, job(&prompt(1, 3 * CHUNK), 3));
    assert_eq!(scheduler.status().totals.preempted, 1);
    assert_eq!((expected.len(), scores(unread)), (long.len(), expected));
}
