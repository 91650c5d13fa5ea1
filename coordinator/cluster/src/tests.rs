//! The coordinator's state without sockets: damaged messages from a worker, and its loss.

use std::sync::Arc;

use anyhow::Result;
use coli_checkpoint::expert::{Catalog, ExpertLayer, ExpertNames};
use coli_kernels::Activation;
use coli_kernels::format::Encoding;
use coli_proto::wire::{Failure, Frame, Holdings, Offer, Rows, Work};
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

/// A cluster of these workers, with call 0 in flight for experts 0 and 1.
fn calling(offers: impl IntoIterator<Item = Offer>) -> Result<State> {
    let mut coordinator = Member::new(0, Speed::new(1e10, 1e9, None), EXPERTS);
    coordinator.standing = Standing::Reserve;
    let mut state = State::new(coordinator, vec![1; EXPERTS]);
    for offer in offers {
        let (calls, share) = (mpsc::unbounded_channel().0, watch::channel(None).0);
        let (address, transport) = (([127, 0, 0, 1], 1).into(), Transport::Grpc);
        let outbox = Outbox { session: offer.id, calls, share };
        state.admit(Arrival { offer, address, transport, round_trips: vec![1e-4], outbox }, 0.0)?;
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
