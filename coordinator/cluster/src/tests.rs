//! The coordinator's state without sockets: damaged messages from a worker, and its loss.

use std::sync::Arc;

use anyhow::Result;
use coli_checkpoint::expert::{Catalog, ExpertLayer, ExpertNames};
use coli_kernels::format::Encoding;
use coli_kernels::{Activation, MatmulRate};
use coli_proto::wire::{Failure, Frame, Holdings, Offer, Rows, SliceOffer, Work};
use coli_proto::{Message, Transport, bits};
use coli_store::{ExpertOutputs, Keys};
use fixedbitset::FixedBitSet;
use prost::Message as _;
use tokio::sync::{mpsc, watch};

use super::call::Call;
use super::policy::member::{Member, Standing};
use super::policy::routing::Need;
use super::policy::speed::Speed;
use super::policy::{Layer, placement};
use super::roster::Roster;
use super::slices::Slicing;
use super::state::{Arrival, Outbox, State};

const EXPERTS: usize = 8;
const WIDTH: usize = 4;

fn layer() -> ExpertLayer {
    ExpertLayer {
        layer: 0,
        count: EXPERTS as u32,
        width: WIDTH,
        inner: WIDTH,
        activation: Activation::Silu,
        names: ExpertNames::Records { tensor: "experts".into() },
        encodings: [Encoding::F32; 3],
        biases: None,
    }
}

fn offer(id: u64) -> Offer {
    let all = || bits::encode(&(0..EXPERTS).collect());
    Offer {
        id,
        name: "box".into(),
        cache_bytes: 1 << 62,
        compute_rate: 1e10,
        disk_limit: 1e8,
        disk_rate: 1e9,
        has_origin: true,
        compute_limit: 0.0,
        slices: Some(SliceOffer { single_rate: 1e10, batched_rate: 1e11, ram_bytes: 1 << 30 }),
        holdings: Some(Holdings {
            held: all(),
            own: all(),
            unchecked: all(),
            store_bytes: 1 << 40,
            resident: all(),
            trouble: "no".into(),
        }),
    }
}

fn alone() -> State {
    let mut coordinator = Member::new(0, Speed::new(1e10, 1e9, None), EXPERTS);
    coordinator.standing = Standing::Reserve;
    State::new(coordinator, vec![1; EXPERTS], Slicing::new(MatmulRate::NONE))
}

fn admit(state: &mut State, offer: Offer) -> Result<usize> {
    let (calls, share) = (mpsc::unbounded_channel().0, watch::channel(None).0);
    let (address, transport) = (([127, 0, 0, 1], 1).into(), Transport::Grpc);
    let outbox = Outbox { session: offer.id, calls, share, slices: watch::channel(None).0 };
    let round_trips = vec![1e-4];
    state.admit(Arrival { offer, address, transport, round_trips, link_rate: 1e9, outbox }, 0.0)
}

/// A cluster of these workers, with call 0 in flight for experts 0 and 1.
fn calling(offers: impl IntoIterator<Item = Offer>) -> Result<State> {
    let mut state = alone();
    for offer in offers {
        admit(&mut state, offer)?;
    }
    let need = |expert| Need { expert, bytes: 4096, rows: 1, row_bytes: 4 * WIDTH };
    let outputs = ExpertOutputs::zeros(layer().input_form(true), 2, WIDTH);
    let mut call = Call::new(vec![need(0), need(1)], outputs);
    call.advance(&mut state.members, 0.0).ok();
    state.calls.insert(0, call);
    Ok(state)
}

#[test]
fn a_fuzzed_offer_is_refused_or_placed() {
    coli_testkit::fuzz::run(1000, [offer(2).encode_to_vec()], |bytes| {
        let Ok(fuzzed) = Offer::decode(bytes) else { return false };
        let Ok(state) = calling([fuzzed, offer(1)]) else { return false };
        let layers = [Layer { experts: 0..EXPERTS, bytes: 4096 }];
        let shares = placement::storage(&state.members, &layers, &state.heat, 1);
        assert!((0..EXPERTS).all(|expert| shares.iter().any(|share| share.contains(expert))));
        assert!(state.calls[&0].dispatch.next_deadline(0.0).is_finite());
        assert!(state.peers.iter().all(|peer| !peer.name.contains(char::is_control)));
        true
    });
}

#[test]
fn a_fuzzed_answer_ends_the_session_or_leaves_the_call_able_to_go_on() {
    let keys = Keys::validated(Arc::new(Catalog { layers: vec![layer()] })).unwrap();
    let resident = bits::encode(&FixedBitSet::with_capacity(EXPERTS));
    let work = Work { busy_micros: 90, hits: 1, misses: 1, bytes_read: 4096, resident, layer: 0 };
    let rows = |bytes, work| Message::Rows(Rows { id: 0, data: vec![7; bytes].into(), work });
    let failure = Message::Failure(Failure { id: 0, reason: "the disk is gone".into() });
    let samples = [rows(8 * WIDTH, Some(work)), rows(5 * WIDTH, None), failure];
    let samples = samples.map(|message| Frame { message: Some(message) }.encode_to_vec());
    coli_testkit::fuzz::run(2000, samples, |bytes| {
        let Ok(Frame { message: Some(message) }) = Frame::decode(bytes) else { return false };
        let mut state = calling([offer(1)]).unwrap();
        let is_accepted = state.hear(1, message, &keys, 0.001).is_ok();
        let call = state.calls.get_mut(&0).unwrap();
        assert!(call.advance(&mut state.members, 0.002).is_ok());
        assert!(state.members[1].speed.patience(0.0).is_finite());
        is_accepted
    });
}

#[test]
fn experts_are_missing_while_their_only_worker_cannot_be_asked() {
    let keys = Keys::new(Arc::new(Catalog { layers: vec![layer()] }));
    let mut state = calling([offer(1)]).unwrap();
    state.members[0].held.insert_range(..5);
    assert!(state.missing().is_empty());
    for standing in [Standing::Silent, Standing::Leaving, Standing::Absent] {
        state.members[1].standing = standing;
        assert_eq!(state.missing(), [5, 6, 7]);
    }
    let reason = state.unavailable(&keys, &state.missing(), None).to_string();
    assert!(reason.contains("layer 0: experts 5-7 (worker box had the only copy"), "{reason}");
}

/// Worker 7 has experts 0, 2 and 7 of its own copy, and has been missed for 30 s.
const ROSTER_1: &str = r#"{"version": 1, "experts": 8, "replicas": 1, "workers": [{"id": 7,
    "name": "attic", "address": "192.0.2.7:50000", "transport": "quic", "compute_rate": 1e10,
    "compute_limit": 0, "disk_rate": 1e8, "disk_limit": 1e8, "cache_bytes": 4611686018427387904,
    "store_bytes": 1099511627776, "has_origin": true, "share": "hQ==", "own": "/w==",
    "absent_seconds": 30}]}"#;

fn restarted(folder: &tempfile::TempDir, json: &[u8], replicas: usize) -> (State, Roster) {
    std::fs::create_dir_all(folder.path().join("members")).unwrap();
    std::fs::write(folder.path().join("members/model.json"), json).unwrap();
    let mut state = alone();
    let roster = Roster::open(folder.path(), "model", &mut state, replicas);
    (state, roster)
}

#[test]
fn a_version_1_roster_seats_its_workers_and_one_that_returns_keeps_its_share() {
    let folder = tempfile::tempdir().unwrap();
    let (mut state, mut roster) = restarted(&folder, ROSTER_1.as_bytes(), 1);
    assert_eq!((state.members[1].standing, &*state.peers[1].name), (Standing::Absent, "attic"));
    assert!(!roster.update(&state, 1, 5.0) && roster.update(&state, 1, 15.0));
    assert_eq!(admit(&mut state, offer(7)).unwrap(), 1);
    assert!(state.members[1].share.ones().eq([0, 2, 7]));
    assert!(state.has_plan && state.unplanned_since.is_none());
    assert!(restarted(&folder, ROSTER_1.as_bytes(), 2).0.unplanned_since.is_some());
}

#[test]
fn a_roster_of_a_later_release_is_left_alone() {
    let (folder, later) = (tempfile::tempdir().unwrap(), br#"{"version": 2}"#);
    let (state, mut roster) = restarted(&folder, later, 1);
    roster.write();
    assert_eq!(state.members.len(), 1);
    assert_eq!(std::fs::read(folder.path().join("members/model.json")).unwrap(), later);
}

#[test]
fn a_fuzzed_roster_is_passed_over_or_can_be_placed() {
    let folder = tempfile::tempdir().unwrap();
    coli_testkit::fuzz::run(500, [ROSTER_1.as_bytes().to_vec()], |json| {
        let mut state = restarted(&folder, json, 1).0;
        let is_used = state.has_plan;
        admit(&mut state, offer(1)).unwrap();
        let layers = [Layer { experts: 0..EXPERTS, bytes: 4096 }];
        let shares = placement::storage(&state.members, &layers, &state.heat, 1);
        assert!((0..EXPERTS).all(|expert| shares.iter().any(|share| share.contains(expert))));
        is_used
    });
}
