//! What the prefix cache reuses, keeps and deletes.

use std::fs;

use tempfile::TempDir;

use super::*;

/// The bytes before a file's first segment.
const HEADER: usize = 44;

fn spilling(folder: &TempDir) -> Config {
    Config { spill: Some(Spill::new(folder.path())), ..Config::default() }
}

fn saved_files(folder: &TempDir, rig: &Rig) -> Vec<PathBuf> {
    let folder = folder.path().join("prefixes").join(rig.engine.state_key());
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn cached(scheduler: &Scheduler, prompt: &[u32], caching: &Caching) -> usize {
    read(scheduler.submit(Job { caching: caching.clone(), ..job(prompt, 1) }).unwrap())
        .1
        .cached_tokens
}

/// Tokens that end with a stop token, as a message does.
fn message(rig: &Rig, seed: u64, len: usize) -> Vec<u32> {
    [&prompt(seed, len - 1), &rig.text.stop_ids()[..1]].concat()
}

#[test]
fn a_right_guess_at_the_next_token_reuses_no_more_than_a_wrong_one() {
    let (rig, folder) = (Rig::new("granitemoe"), TempDir::new().unwrap());
    let secret = [message(&rig, 0, 20), message(&rig, 1, 130)].concat();
    for (known, expected) in [(10, 0), (30, 20), (100, 64), (140, 128)] {
        let (right, wrong) = (secret[known], 101);
        // A guess may end the prompt or the message, or have more after it.
        for tail in [&[][..], &[102], rig.text.stop_ids()] {
            for guess in [right, wrong] {
                let scheduler = rig.start(Config::default());
                run(&scheduler, job(&secret, 3));
                let prompt = [&secret[..known], &[guess], tail].concat();
                assert_eq!(cached(&scheduler, &prompt, &Caching::default()), expected);
            }
        }
    }
    run(&rig.start(spilling(&folder)), job(&secret, 3));
    assert_eq!(cached(&rig.start(spilling(&folder)), &secret[..140], &Caching::default()), 128);
}

#[test]
fn the_next_turn_reuses_everything_after_a_restart_too() {
    let (rig, folder) = (Rig::new("granitemoe"), TempDir::new().unwrap());
    let first = message(&rig, 0, 90);
    let (reply, _) = run(&rig.start(spilling(&folder)), job(&first, 11));
    let reply: Vec<_> = reply.iter().map(|choice| choice.token).collect();
    let scheduler = rig.start(spilling(&folder));
    let next = [first, reply, message(&rig, 1, 9)].concat();
    assert_eq!(cached(&scheduler, &next, &Caching::default()), 100);
}

#[test]
fn only_equal_salts_share_in_flight_in_memory_and_on_disk() {
    let (rig, folder) = (Rig::new("granitemoe"), TempDir::new().unwrap());
    let salted = |salt: &str| Caching { salt: Some(salt.into()), ..Caching::default() };
    let (scheduler, long) = (rig.start(spilling(&folder)), prompt(0, 150));
    let submit = |salt| scheduler.submit(Job { caching: salted(salt), ..job(&long, 1) }).unwrap();
    let all = rig.holding(1, || submit("a"), |first| [first, submit("b"), submit("a")]);
    assert_eq!(all.map(|each| read(each).1.cached_tokens), [0, 0, 149]);
    assert_eq!(cached(&scheduler, &long, &Caching::default()), 0);
    drop(scheduler);
    let scheduler = rig.start(spilling(&folder));
    assert_eq!(["c", "b"].map(|salt| cached(&scheduler, &long, &salted(salt))), [0, 149]);
}

#[test]
fn a_job_without_caching_takes_nothing_and_leaves_nothing() {
    for model in ["granitemoe", "inkling"] {
        let (rig, folder) = (Rig::new(model), TempDir::new().unwrap());
        let (off, on) = (Caching { disabled: true, ..Caching::default() }, Caching::default());
        assert_eq!(cached(&rig.start(spilling(&folder)), &prompt(0, 150), &off), 0);
        assert_eq!(saved_files(&folder, &rig), [] as [PathBuf; 0]);
        let scheduler = rig.start(spilling(&folder));
        let counts = [&off, &on, &off].map(|caching| cached(&scheduler, &prompt(0, 150), caching));
        assert_eq!(counts, [0; 3]);
    }
}

#[test]
fn a_recurrent_model_shares_a_long_system_prompt() {
    let (rig, folder) = (Rig::new("inkling"), TempDir::new().unwrap());
    let chat = |seed| job(&[message(&rig, 0, 270), message(&rig, seed, 20)].concat(), 4);
    let scheduler = rig.start(spilling(&folder));
    let submit = |seed| scheduler.submit(chat(seed)).unwrap();
    let both = rig.holding(1, || submit(1), |first| [first, submit(2)]);
    assert_eq!(both.map(|each| read(each).1.cached_tokens), [0, 270]);
    assert_eq!(run(&scheduler, chat(3)).1.cached_tokens, 270);
    drop(scheduler);
    let (reply, turn) = run(&rig.start(spilling(&folder)), chat(4));
    assert_eq!((reply, turn.cached_tokens), (rig.reference(chat(4)), 270));
}

#[test]
fn a_forgotten_conversation_leaves_nothing_and_others_stay() {
    let (rig, folder) = (Rig::new("granitemoe"), TempDir::new().unwrap());
    let chat = |seed: u64| Caching { conversation: Some(seed.to_string()), ..Caching::default() };
    let ask = |scheduler: &Scheduler, seed| cached(scheduler, &prompt(seed, 80), &chat(seed));
    let scheduler = rig.start(spilling(&folder));
    assert_eq!([0, 1, 2].map(|seed| ask(&scheduler, seed)), [0; 3]);
    scheduler.forget("0");
    drop(scheduler);
    forget(folder.path(), "1").unwrap();
    assert_eq!(saved_files(&folder, &rig).len(), 1);
    let scheduler = rig.start(spilling(&folder));
    assert_eq!([0, 1, 2].map(|seed| ask(&scheduler, seed)), [0, 0, 79]);
}

#[test]
fn a_newer_file_is_left_alone() {
    let (rig, folder) = (Rig::new("granitemoe"), TempDir::new().unwrap());
    let attempt = || cached(&rig.start(spilling(&folder)), &prompt(0, 80), &Caching::default());
    attempt();
    let file = saved_files(&folder, &rig).remove(0);
    let mut newer = fs::read(&file).unwrap();
    newer[8] += 1;
    fs::write(&file, &newer).unwrap();
    assert_eq!([attempt(), attempt()], [0, 79]);
    assert_eq!(fs::read(&file).unwrap(), newer);
}

/// A link to itself cannot be opened even by root, for whom permissions do not count.
#[cfg(unix)]
#[test]
fn a_read_error_deletes_nothing() {
    let (rig, folder) = (Rig::new("granitemoe"), TempDir::new().unwrap());
    let ask = |scheduler: &Scheduler| cached(scheduler, &prompt(0, 80), &Caching::default());
    ask(&rig.start(spilling(&folder)));
    let (file, aside) = (saved_files(&folder, &rig).remove(0), folder.path().join("aside"));
    let listed_it = rig.start(Config { state_bytes: Some(0), ..spilling(&folder) });
    // The folder is listed before the first job runs.
    run(&listed_it, job(&prompt(1, 5), 1));
    fs::rename(&file, &aside).unwrap();
    std::os::unix::fs::symlink(&file, &file).unwrap();
    assert_eq!([ask(&listed_it), ask(&rig.start(spilling(&folder)))], [0, 0]);
    assert!(file.is_symlink());
    fs::rename(&aside, &file).unwrap();
    assert_eq!(ask(&listed_it), 79);
}

#[test]
fn prefixes_come_back_from_disk_unless_damaged() {
    let (rig, folder) = (Rig::new("granitemoe"), TempDir::new().unwrap());
    let attempt = || {
        let (reply, turn) = run(&rig.start(spilling(&folder)), job(&prompt(0, 150), 5));
        (reply, turn.cached_tokens)
    };
    let (reply, _) = attempt();
    assert_eq!(attempt(), (reply.clone(), 149));

    let [file] = &saved_files(&folder, &rig)[..] else { panic!("shorter states must be replaced") };
    let whole = fs::read(file).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for damaged in [&flipped[..], &whole[..whole.len() / 8], &whole[..30], &[]] {
        let [file] = &saved_files(&folder, &rig)[..] else { panic!("a damaged file must go") };
        fs::write(file, damaged).unwrap();
        assert_eq!(attempt(), (reply.clone(), 0));
    }
}

#[test]
fn without_memory_the_disk_serves_and_stays_within_its_bound() {
    let (rig, folder) = (Rig::new("granitemoe"), TempDir::new().unwrap());
    let max_bytes = rig.engine.sequence_bytes(60) * 5 / 2;
    let spill = Some(Spill { max_bytes, ..Spill::new(folder.path()) });
    let scheduler = rig.start(Config { spill, state_bytes: Some(0), ..Config::default() });
    let cached = [0, 1, 0, 2, 0, 1].map(|seed| run(&scheduler, job(&prompt(seed, 60), 1)).1);
    assert_eq!(cached.map(|turn| turn.cached_tokens), [0, 0, 59, 0, 59, 0]);
    drop(scheduler);
    let sizes = saved_files(&folder, &rig).into_iter().map(|file| file.metadata().unwrap().len());
    assert!(sizes.sum::<u64>() <= max_bytes);
}

#[test]
fn only_the_folders_of_earlier_numerics_are_deleted() {
    let (rig, folder) = (Rig::new("granitemoe"), TempDir::new().unwrap());
    let keys =
        ["ab-exact-1", "ab-1-rounded-1-lossy-no-indexer", "1-rounded-999", "ab-exact-2", "notes"];
    let paths = keys.map(|key| folder.path().join("prefixes").join(key).join("0.prefix"));
    paths.iter().for_each(|path| coli_host::write_atomic(path, b"text").unwrap());
    drop(rig.start(spilling(&folder)));
    assert_eq!(paths.map(|path| path.exists()), [false, false, true, true, true]);
}

#[test]
fn a_fuzzed_prefix_is_refused_or_can_be_continued() {
    // One family's state can be cut, and the other's has windows and recurrent parts.
    for model in ["granitemoe", "inkling"] {
        let (rig, folder) = (Rig::new(model), TempDir::new().unwrap());
        run(&rig.start(spilling(&folder)), job(&prompt(0, 5), 1));
        let saved = saved_files(&folder, &rig).remove(0);
        let sound = fs::read(&saved).unwrap();
        let (header, content) = (&sound[..HEADER], &sound[HEADER + 8..sound.len() - 8]);
        coli_testkit::fuzz::run(100, [content], |content| {
            let checksum = xxhash_rust::xxh3::xxh3_64(&[header, content].concat()).to_le_bytes();
            let length = (content.len() as u64 + 8).to_le_bytes();
            fs::write(&saved, [header, &length, content, &checksum].concat()).unwrap();
            let state = cache::file::read(&saved, 5, &rig.engine).map_err(anyhow::Error::from);
            state.and_then(|state| rig.engine.extend(state, &[7], Logits::Last)).is_ok()
        });
    }
}

/// Where each segment of a file ends.
fn segment_ends(file: &[u8]) -> Vec<usize> {
    let next =
        |&end: &usize| Some(end + 8 + u64::from_le_bytes(*file[end..].first_chunk()?) as usize);
    std::iter::successors(Some(HEADER), next).skip(1).collect()
}

#[test]
fn a_long_prompt_and_its_next_turn_only_add_to_their_file() {
    let (rig, folder) = (Rig::new("granitemoe"), TempDir::new().unwrap());
    let long = prompt(0, 9 * CHUNK);
    run(&rig.start(spilling(&folder)), job(&long[..4 * CHUNK], 1));
    let [path] = &saved_files(&folder, &rig)[..] else { panic!("the chunks must share a file") };
    let before = fs::read(path).unwrap();
    assert_eq!(segment_ends(&before).len(), 4);

    run(&rig.start(spilling(&folder)), job(&long, 1));
    let after = fs::read(path).unwrap();
    assert!(after.starts_with(&before) && segment_ends(&after).len() == 9);
    let (reply, turn) = run(&rig.start(spilling(&folder)), job(&long, 3));
    assert_eq!((reply, turn.cached_tokens), (rig.reference(job(&long, 3)), long.len() - 1));
}

#[test]
fn an_append_that_was_killed_costs_only_its_own_segment() {
    let (rig, folder) = (Rig::new("granitemoe"), TempDir::new().unwrap());
    let long = prompt(0, 3 * CHUNK);
    let attempt = || {
        let (reply, turn) = run(&rig.start(spilling(&folder)), job(&long, 1));
        assert_eq!(reply, rig.reference(job(&long, 1)));
        turn.cached_tokens
    };
    attempt();
    let path = saved_files(&folder, &rig).remove(0);
    let whole = fs::read(&path).unwrap();
    let last = segment_ends(&whole)[1];
    let mut unfinished = whole.clone();
    unfinished[last..][..8].fill(0);
    for torn in [&unfinished[..], &unfinished[..last + 3], &whole[..whole.len() - 1]] {
        fs::write(&path, torn).unwrap();
        assert_eq!(attempt(), 2 * CHUNK);
        assert!(fs::read(&path).unwrap() == whole);
    }
}

#[test]
fn a_file_that_another_process_holds_or_has_changed_is_written_anew() {
    for is_locked in [true, false] {
        let (rig, folder) = (Rig::new("granitemoe"), TempDir::new().unwrap());
        let (ours, other) = (prompt(0, 2 * CHUNK), TempDir::new().unwrap());
        run(&rig.start(spilling(&folder)), job(&ours[..CHUNK], 1));
        run(&rig.start(spilling(&other)), job(&prompt(1, CHUNK), 1));
        let (path, scheduler) =
            (saved_files(&folder, &rig).remove(0), rig.start(spilling(&folder)));
        run(&scheduler, job(&ours[..CHUNK], 1));
        let held = fs::File::open(&path).unwrap();
        match is_locked {
            true => held.lock().unwrap(),
            false => drop(fs::copy(&saved_files(&other, &rig)[0], &path).unwrap()),
        }
        run(&scheduler, job(&ours, 1));
        drop(scheduler);
        assert_eq!(segment_ends(&fs::read(&path).unwrap()).len(), 1);
        let (reply, turn) = run(&rig.start(spilling(&folder)), job(&ours, 1));
        assert_eq!((reply, turn.cached_tokens), (rig.reference(job(&ours, 1)), ours.len() - 1));
    }
}

#[test]
fn a_state_read_in_segments_continues_as_the_one_that_was_written() {
    // These have windows, recurrent parts, and entries of several tokens.
    for model in ["inkling", "deepseek-v4-flash"] {
        let engine = Rig::new(model).engine;
        let (mut written, mut read) = (engine.new_sequence(), engine.new_sequence());
        for count in [3, 61, 1, 70, 100, 100] {
            let (saved, mut segment) = (written.tokens().len(), Vec::new());
            written = engine.extend(written, &prompt(1, count), Logits::None).unwrap().sequence;
            written.write_since(saved, &mut segment).unwrap();
            assert!((0..1000).contains(&(segment.len() as u64 - written.bytes_since(saved))));
            read = read.read_more(engine.context(), &mut &segment[..]).unwrap();
        }
        let [expected, ours] =
            [written, read].map(|state| engine.extend(state, &[7], Logits::Last));
        assert_eq!(ours.unwrap().logits, expected.unwrap().logits);
    }
}
