//! Jobs with images: what is encoded, what is reused, and what goes on meanwhile.

use coli_image::Image;
use tempfile::TempDir;

use super::*;
use crate::Entry;

const MODEL: &str = "qwen3.8-flash-next-vision";
const PLACEHOLDER: u32 = 119;

/// A picture of 48 × 80 pixels and 15 tokens, which differs by its seed.
fn picture(seed: u8) -> Image {
    let shade = |x: u32, y: u32| image::Rgb([seed, (x * y) as u8, (7 * x + y) as u8]);
    let mut bytes = std::io::Cursor::new(Vec::new());
    image::RgbImage::from_fn(80, 48, shade).write_to(&mut bytes, image::ImageFormat::Png).unwrap();
    Image::new(bytes.into_inner()).unwrap()
}

/// A job whose prompt is these texts, with a picture between each two.
fn illustrated(scheduler: &Scheduler, texts: &[&[u32]], seeds: &[u8], caching: Caching) -> Job {
    let pictures: Vec<_> = seeds.iter().copied().map(picture).collect();
    let (tokens, images) = scheduler.show(texts.join(&PLACEHOLDER), &pictures, &caching).unwrap();
    Job { images, caching, ..job(&tokens, 12) }
}

/// The reply of a bare engine of its own, which caches and drafts nothing.
fn reference(texts: &[&[u32]], seeds: &[u8]) -> Vec<Choice> {
    let rig = Rig::new(MODEL);
    let job = illustrated(&rig.start(Config::default()), texts, seeds, Caching::default());
    let seen: Vec<_> = job.prompt.iter().map(|&token| rig.engine.in_vocabulary(token)).collect();
    let mut sampler = Sampler::new(job.params, &seen);
    let mut entry = Entry::new(rig.engine.new_sequence(), job.prompt, Logits::Last);
    let mut reply = Vec::new();
    for _ in 0..job.max_tokens {
        entry.images = job.images.clone();
        let output = rig.engine.forward(vec![entry]).unwrap().remove(0);
        let choice = sampler.sample(output.logits.values(), Some(rig.text.valid_tokens())).unwrap();
        entry = Entry::new(output.sequence, vec![choice.token], Logits::Last);
        reply.push(choice);
    }
    reply
}

#[test]
fn a_prefix_is_reused_only_for_the_same_pixels_in_memory_and_on_disk() {
    let (rig, folder) = (Rig::new(MODEL), TempDir::new().unwrap());
    // The first chunk ends inside the picture.
    let (before, after, more) = (prompt(0, CHUNK - 7), prompt(1, 20), prompt(2, 9));
    let longer = [&after[..], &more].concat();
    let spilling = || Config { spill: Some(Spill::new(folder.path())), ..Config::default() };
    let ask = |scheduler: &Scheduler, after: &[u32], seed| {
        let job = illustrated(scheduler, &[&before, after], &[seed], Caching::default());
        let (reply, turn) = run(scheduler, job);
        assert_eq!(reply, reference(&[&before, after], &[seed]));
        (turn.prompt_tokens, turn.cached_tokens)
    };
    let (scheduler, length) = (rig.start(spilling()), before.len() + 15 + after.len());
    assert_eq!(ask(&scheduler, &after, 1), (length, 0));
    assert_eq!(ask(&scheduler, &longer, 1), (length + 9, length - 3));
    assert_eq!(ask(&scheduler, &longer, 2).1, 0);
    assert_eq!(rig.engine.images_encoded(), 2);
    drop(scheduler);

    let restarted = Rig::new(MODEL);
    let scheduler = restarted.start(spilling());
    assert_eq!(ask(&scheduler, &longer, 1).1, length + 6);
    assert_eq!(restarted.engine.images_encoded(), 0);
    assert_eq!(ask(&scheduler, &longer, 3).1, 0);
}

#[test]
fn a_picture_is_encoded_once_for_each_salt_wherever_it_stands() {
    let rig = Rig::new(MODEL);
    let scheduler = rig.start(Config::default());
    let ask = |seed, caching: Caching| {
        let text = prompt(seed, 30);
        run(&scheduler, illustrated(&scheduler, &[&text, &text, &text], &[1, 1], caching));
        rig.engine.images_encoded()
    };
    let labelled = || Caching { conversation: Some("a".into()), ..Caching::default() };
    let disabled = || Caching { disabled: true, ..Caching::default() };
    assert_eq!([ask(0, labelled()), ask(1, labelled())], [1, 1]);
    assert_eq!(ask(2, Caching { salt: Some("b".into()), ..Caching::default() }), 2);
    assert_eq!([ask(3, disabled()), ask(3, disabled())], [3, 4]);
    scheduler.forget("a");
    assert_eq!(ask(4, labelled()), 5);
}

#[test]
fn neighbours_drafts_and_a_tight_budget_change_no_reply() {
    // A lookup finds what followed this text before, which is a picture.
    let text = prompt(0, 70);
    let texts = [&text[..], &text, &text];
    let expected = [[1, 2], [2, 1], [3, 3]].map(|seeds| (seeds, reference(&texts, &seeds)));
    let rig = Rig::drafting(MODEL, Draft::Depth(3));
    let plain = rig.reference(job(&text, 40));
    for state_bytes in [None, Some(1)] {
        let scheduler = rig.start(Config { state_bytes, ..Config::default() });
        let submit = |seeds: &[u8]| {
            scheduler.submit(illustrated(&scheduler, &texts, seeds, Caching::default())).unwrap()
        };
        let neighbour = scheduler.submit(job(&text, 40)).unwrap();
        let running = expected.each_ref().map(|(seeds, reply)| (submit(seeds), reply));
        running.into_iter().for_each(|(own, reply)| assert_eq!(&read(own).0, reply));
        assert_eq!(read(neighbour).0, plain);
    }
}

#[test]
fn a_preempted_job_goes_on_from_its_state_or_from_its_picture() {
    let (rig, text) = (Rig::new(MODEL), prompt(0, 5));
    for disabled in [false, true] {
        let scheduler = rig.start(Config { max_running: 1, ..Config::default() });
        let caching = Caching { disabled, ..Caching::default() };
        let long = || Job {
            max_tokens: 120,
            ..illustrated(&scheduler, &[&text, &text], &[1], caching.clone())
        };
        let (expected, _) = run(&scheduler, long());
        // A job whose reader is this far behind gives its place up.
        scheduler.unread_bytes.fetch_add(channel::MAX_UNREAD_BYTES, Ordering::Relaxed);
        let unread = scheduler.submit(long()).unwrap();
        run(&scheduler, job(&prompt(1, 5), 3));
        assert_eq!(scheduler.status().totals.preempted, 1);
        assert_eq!(read(unread).0, expected);
    }
}

#[test]
fn a_job_that_is_cancelled_before_its_turn_leaves_its_picture_unencoded() {
    let rig = Rig::new(MODEL);
    let (scheduler, text) = (rig.start(Config::default()), prompt(0, 5));
    let with = |seed| illustrated(&scheduler, &[&text, &text], &[seed], Caching::default());
    let unwanted = with(1);
    let talker = rig.holding(
        1,
        || scheduler.submit(job(&text, 5)).unwrap(),
        |talker| {
            drop(scheduler.submit(unwanted).unwrap());
            talker
        },
    );
    read(talker);
    run(&scheduler, with(2));
    assert_eq!(rig.engine.images_encoded(), 1);
}

#[test]
fn the_ids_of_an_image_are_refused_without_it() {
    let rig = Rig::new(MODEL);
    let scheduler = rig.start(Config::default());
    let shown = illustrated(&scheduler, &[&[7], &[8]], &[1], Caching::default());
    let refusal = scheduler.submit(job(&shown.prompt, 1)).err().unwrap();
    assert!(refusal.to_string().contains("this model's ids are below"));
    assert!(rig.engine.extend(rig.engine.new_sequence(), &shown.prompt, Logits::Last).is_err());
}

#[test]
fn loans_come_out_of_the_expert_cache_and_idle_ones_are_recalled() {
    use coli_image::Memory;
    let rig = Rig::new(MODEL);
    let (engine, text) = (&rig.engine, prompt(0, 5));
    let ask = || {
        let scheduler = rig.start(Config::default());
        run(&scheduler, illustrated(&scheduler, &[&text, &text], &[1], Caching::default()))
    };
    let (first, _) = ask();
    assert!(engine.recall_loans(u64::MAX) > 0);
    assert_eq!(engine.recall_loans(0), 0);
    assert_eq!((ask().0, engine.images_encoded()), (first, 2));
    let error = engine.take(1 << 60).unwrap_err().to_string();
    assert!(error.contains("raise --ram"), "{error}");
    let spare = engine.spare_bytes(0, engine.chunk());
    engine.take(spare / 4 * 3).unwrap();
    assert!(rig.probe.cache_bytes() <= spare / 3 && engine.take(spare / 2).is_err());
}
