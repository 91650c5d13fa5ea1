//! The whole crate against a hub on loopback.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use coli_testkit::hub::{Fault, MODEL, MockHub};
use tempfile::TempDir;

use crate::{AccessDenied, Hub, ModelId, Repo, Settings};

const WEIGHTS: &str = "model.safetensors";
const SIZE: usize = 100_000;
/// `git hash-object` of the config below.
const CONFIG_HASH: &str = "9e26dfeeb6e641a33dae4961196235bdb965b21b";

struct Setup {
    server: MockHub,
    cache: TempDir,
    settings: Settings,
}

fn weights() -> Vec<u8> {
    (0..SIZE).map(|i| (i % 251) as u8).collect()
}

fn id() -> ModelId {
    MODEL.parse().unwrap()
}

fn message<T>(result: Result<T>) -> String {
    format!("{:#}", result.err().expect("it should fail"))
}

impl Setup {
    fn new(faults: impl IntoIterator<Item = Fault>) -> Self {
        // In the program, `main` does this.
        #[allow(deprecated, reason = "the alternative provider needs cmake to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let small = ["config.json", "README.md", "empty", "onnx/model.onnx"];
        let contents = ["{}", "hello", "", "other"].map(|text| text.as_bytes().to_vec());
        let files = small.into_iter().zip(contents).chain([(WEIGHTS, weights())]);
        let server = MockHub::start(files.map(|(name, bytes)| (name.into(), bytes)).collect());
        let (server, cache) = (server.unwrap(), tempfile::tempdir().unwrap());
        server.state().faults.extend(faults);
        let settings = Settings {
            endpoint: server.endpoint().to_owned(),
            token: None,
            cache: cache.path().to_owned(),
            offline: false,
            timeout: Duration::from_secs(60),
            backoff: Duration::from_millis(1),
        };
        Self { server, cache, settings }
    }

    fn hub(&self) -> Hub {
        Hub::new(self.settings.clone())
    }

    /// The commit that the cache knows, or else the latest.
    fn open(&self) -> Result<Repo> {
        let hub = self.hub();
        let cached = self.commits().first().and_then(|commit| hub.cached(&id(), commit));
        cached.map_or_else(|| hub.latest(&id()), Ok)
    }

    fn commits(&self) -> Vec<String> {
        self.hub().cache(&id()).commits()
    }

    fn pull(&self) -> Result<PathBuf> {
        let repo = self.open()?;
        repo.download(&["config.json", "empty", WEIGHTS])?;
        let folder = repo.folder();
        repo.remember()?;
        assert_eq!(fs::read(folder.join(WEIGHTS))?, weights());
        Ok(folder)
    }

    fn range(&self, offset: usize, len: usize) -> Result<()> {
        let mut buffer = vec![0; len];
        self.open()?.read_at(WEIGHTS, offset as u64, &mut buffer)?;
        assert_eq!(buffer, weights()[offset..offset + len]);
        Ok(())
    }
}

#[test]
#[cfg(unix)]
fn files_land_in_the_standard_layout() {
    let setup = Setup::new([]);
    let folder = setup.pull().unwrap();
    let root = setup.cache.path().join("models--test--model");
    let commit = fs::read_to_string(root.join("refs/main")).unwrap();
    assert_eq!(folder, root.join("snapshots").join(commit));
    let link = fs::read_link(folder.join("config.json")).unwrap();
    assert_eq!(link, PathBuf::from("../../blobs").join(CONFIG_HASH));
    assert!(!folder.join("README.md").exists());

    setup.open().unwrap().download(&["onnx/model.onnx"]).unwrap();
    assert_eq!(fs::read(folder.join("onnx/model.onnx")).unwrap(), b"other");
}

#[test]
fn a_cached_model_needs_no_request() {
    let setup = Setup::new([]);
    setup.pull().unwrap();
    setup.server.state().requests = 0;
    setup.pull().unwrap();
    setup.range(5, 10).unwrap();
    assert_eq!(setup.server.state().requests, 0);
}

#[test]
fn offline_mode_makes_no_request_and_says_so() {
    let mut setup = Setup::new([]);
    setup.settings.offline = true;
    assert!(message(setup.pull()).contains("HF_HUB_OFFLINE"));
    assert_eq!(setup.server.state().requests, 0);
}

#[test]
fn a_flaky_connection_costs_no_byte_twice() {
    let cuts = std::iter::repeat_n(Fault::Cut(1000), 20);
    let setup = Setup::new([Fault::Status(503), Fault::Status(429)].into_iter().chain(cuts));
    setup.pull().unwrap();
    assert_eq!(setup.server.state().weight_bytes, SIZE);
}

#[test]
fn a_silent_connection_is_given_up_and_resumed() {
    let mut setup = Setup::new([Fault::Stall(1000)]);
    setup.settings.timeout = Duration::from_secs(1);
    setup.pull().unwrap();
}

#[test]
fn a_later_run_resumes_a_failed_download() {
    let setup = Setup::new([Fault::Cut(60_000)].into_iter().chain([Fault::Status(500); 8]));
    assert!(message(setup.pull()).contains("busy or down"));
    setup.pull().unwrap();
    assert_eq!(setup.server.state().weight_bytes, SIZE);
}

#[test]
fn a_server_without_ranges_serves_whole_files_only() {
    let setup = Setup::new([Fault::IgnoreRange, Fault::Cut(500), Fault::IgnoreRange]);
    assert!(message(setup.range(10, 10)).contains("ignores byte ranges"));
    setup.pull().unwrap();
}

#[test]
fn corruption_is_fetched_again_once_and_never_kept() {
    Setup::new([Fault::FlipBit]).pull().unwrap();
    let setup = Setup::new([Fault::FlipBit; 2]);
    assert!(message(setup.pull()).contains("wrong checksum"));
    assert!(setup.hub().latest(&id()).unwrap().cached_file(WEIGHTS).is_none());
    setup.pull().unwrap();
}

#[test]
fn truncated_weights_in_the_cache_are_replaced() {
    let setup = Setup::new([]);
    fs::write(setup.pull().unwrap().join(WEIGHTS), "cut").unwrap();
    setup.pull().unwrap();
}

#[test]
fn repair_replaces_damaged_weights_and_keeps_a_copy_of_each_edit() {
    let setup = Setup::new([]);
    let folder = setup.pull().unwrap();
    fs::write(folder.join(WEIGHTS), vec![0; SIZE]).unwrap();
    for edit in ["[1]", "[2]"] {
        fs::write(folder.join("config.json"), edit).unwrap();
        setup.open().unwrap().repair(&["config.json", WEIGHTS]).unwrap();
        assert_eq!(fs::read(folder.join("config.json")).unwrap(), b"{}");
    }
    assert_eq!(fs::read(folder.join(WEIGHTS)).unwrap(), weights());
    assert_eq!(setup.server.state().weight_bytes, 2 * SIZE);
    let edited = setup.hub().cache(&id()).assets().join("edited");
    assert_eq!(fs::read(edited.join("config.json")).unwrap(), b"[1]");
    assert_eq!(fs::read(edited.join("config.json.new")).unwrap(), b"[2]");
}

#[test]
fn a_damaged_blob_is_not_linked_again() {
    let setup = Setup::new([]);
    let link = setup.pull().unwrap().join(WEIGHTS);
    fs::write(&link, vec![0; SIZE]).unwrap();
    fs::remove_file(&link).unwrap();
    setup.pull().unwrap();
}

#[test]
fn a_new_commit_reuses_unchanged_files_and_takes_over_when_remembered() {
    let setup = Setup::new([]);
    let old = setup.pull().unwrap();
    setup.server.state().files.insert("config.json".into(), b"[]".into());
    let latest = setup.hub().latest(&id()).unwrap();
    latest.download(&["config.json", WEIGHTS]).unwrap();
    assert_eq!(setup.open().unwrap().folder(), old);
    latest.remember().unwrap();
    assert_eq!(setup.open().unwrap().folder(), latest.folder());
    assert_eq!(setup.server.state().weight_bytes, SIZE);
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let mut setup = Setup::new([]);
    setup.server.state().token = Some("secret".into());
    setup.settings.token = Some("secret".into());
    let repo = setup.open().unwrap();
    for offset in 0..2 {
        repo.read_at(WEIGHTS, offset, &mut [0; 4]).unwrap();
    }
    setup.pull().unwrap();
    assert!(!setup.server.state().storage_saw_token);
}

#[test]
fn ranges_resume_and_outlive_their_storage_address() {
    let setup = Setup::new([Fault::Cut(7), Fault::Status(403)]);
    setup.range(4093, 50_000).unwrap();
    assert_eq!(setup.server.state().weight_bytes, 50_000);
    setup.range(SIZE, 0).unwrap();
    assert!(message(setup.range(SIZE - 1, 2)).contains("truncated"));
}

#[test]
fn a_model_larger_than_the_disk_is_refused_before_any_transfer() {
    let setup = Setup::new([]);
    setup.server.state().claimed_sizes.insert(WEIGHTS.into(), 1 << 44);
    assert!(message(setup.pull()).contains("point HF_HOME at a larger disk"));
    assert_eq!(setup.server.state().weight_bytes, 0);
}

#[test]
fn unknown_models_and_unsafe_names_are_refused() {
    let setup = Setup::new([]);
    assert!(
        message(setup.hub().latest(&"no/such".parse().unwrap())).contains("check the spelling")
    );
    setup.server.state().files.insert("../outside".into(), Vec::new());
    assert!(message(setup.pull()).contains("impossible entry"));
}

#[test]
fn concurrent_downloads_take_turns_on_the_standard_lock() {
    let setup = Setup::new([]);
    let locks = setup.cache.path().join(".locks/models--test--model");
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join(format!("{CONFIG_HASH}.lock"))).unwrap();
    lock.lock().unwrap();
    let repo = setup.open().unwrap();
    std::thread::scope(|scope| {
        let pulls = [(); 3].map(|()| scope.spawn(|| setup.pull().unwrap()));
        while repo.cached_file(WEIGHTS).is_none() && !pulls.iter().all(|pull| pull.is_finished()) {
            std::thread::sleep(Duration::from_millis(10));
        }
        let written_while_locked = repo.cached_file("config.json").is_some();
        drop(lock);
        assert!(!written_while_locked);
    });
    assert_eq!(setup.server.state().weight_bytes, SIZE);
}

#[test]
fn many_ranges_cost_one_resolve_until_the_address_expires() {
    let setup = Setup::new([]);
    let repo = setup.open().unwrap();
    for round in 1..=2 {
        std::thread::scope(|scope| {
            for offset in 0..20 {
                let repo = &repo;
                scope.spawn(move || {
                    let mut byte = [0];
                    repo.read_at(WEIGHTS, offset.into(), &mut byte).unwrap();
                    assert_eq!(byte, [offset]);
                });
            }
        });
        let mut state = setup.server.state();
        assert_eq!((state.resolves, state.weight_bytes), (round, round * 20));
        state.signing_key += 1;
    }
}

#[test]
fn a_renamed_model_is_followed_to_its_storage() {
    let setup = Setup::new([]);
    let repo = setup.hub().latest(&"test/renamed".parse().unwrap()).unwrap();
    for offset in 0..3 {
        repo.read_at(WEIGHTS, offset, &mut [0; 4]).unwrap();
    }
    assert_eq!(setup.server.state().resolves, 1);
}

#[test]
fn the_rate_limit_is_waited_out_and_not_run_into() {
    // With none left, the first request cannot know, and is refused once.
    for (left, refusals) in [(1, 0), (0, 1)] {
        let setup = Setup::new([]);
        setup.server.state().resolves_left = Some(left);
        let repo = setup.open().unwrap();
        repo.read_at(WEIGHTS, 1, &mut [0; 4]).unwrap();
        assert_eq!(repo.read("README.md").unwrap(), b"hello");
        assert_eq!(setup.server.state().over_limit, refusals);
    }
}

#[test]
fn gated_models_and_bad_tokens_are_called_so() {
    let mut setup = Setup::new([]);
    setup.server.state().token = Some("secret".into());
    let gated = "gated; accept its terms on its page, and set HF_TOKEN";
    for (token, cause) in [(None, gated), (Some("old"), "token as invalid or expired")] {
        setup.settings.token = token.map(String::from);
        let error = setup.pull().unwrap_err();
        assert!(error.is::<AccessDenied>() && format!("{error:#}").contains(cause), "{error:#}");
    }
}

#[test]
fn a_commit_that_another_revision_names_does_not_stand_in_for_this_one() {
    let setup = Setup::new([]);
    let root = setup.cache.path().join("models--test--model");
    let [earlier, tagged, latest] = ["a", "b", "c"].map(|digit| digit.repeat(40));
    for commit in [&earlier, &tagged, &latest] {
        fs::create_dir_all(root.join("snapshots").join(commit)).unwrap();
    }
    coli_host::write_atomic(&root.join("refs/refs/pr/3"), tagged.as_bytes()).unwrap();
    assert!(setup.commits().is_empty());
    fs::write(root.join("refs/main"), &latest).unwrap();
    assert_eq!(setup.commits(), [&*latest, &earlier]);

    // A download that coli has finished comes before any guess.
    setup.pull().unwrap();
    let pulled = setup.commits().remove(0);
    fs::write(root.join("refs/main"), &latest).unwrap();
    assert_eq!(setup.commits(), [latest, pulled, earlier]);
}
