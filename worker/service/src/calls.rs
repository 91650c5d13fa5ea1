//! Answering calls, on the thread that computes them.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use coli_checkpoint::expert::ExpertId;
use coli_host::trace;
use coli_kernels::Activations;
use coli_proto::wire::{self, Purpose};
use coli_proto::{Dialer, Link, Message, PAYLOAD_BYTES, Reactor, bits};
use coli_store::{ExpertCall, ExpertOutputs, ExpertStats, Experts, Group, Keys};
use fixedbitset::FixedBitSet;
use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::model::Model;

/// A large call is computed and sent in slices. That bounds memory, overlaps the link with the
/// arithmetic, shows the coordinator progress, and lets a cancellation take effect.
pub const SLICE_OUTPUT_BYTES: usize = 2 << 20;
const SLICE_WEIGHT_BYTES: usize = 256 << 20;
/// Above 100,000 rows of the widest model known.
const MAX_CALL_BYTES: usize = 1 << 30;
const MAX_QUEUED_CALLS: usize = 16;
const MAX_HINTS: usize = 4096;

/// Serves until the link ends, or nobody is left to hear from `session_alive`.
pub fn serve(
    reactor: &Reactor,
    dialer: &Dialer,
    session: u64,
    model: &Model,
    session_alive: &mut oneshot::Sender<anyhow::Error>,
) -> Result<Infallible> {
    let mut link = reactor.block_on(dialer.dial(Purpose::Calls, session))?;
    link.receiver.set_limit(MAX_CALL_BYTES);
    let reported = model.store.stats();
    let (queue, matmul, listed_at) = Default::default();
    let mut server =
        Server { reactor, model, link, session_alive, queue, matmul, reported, listed_at };
    loop {
        server.answer_matmul()?;
        match server.queue.pop_front() {
            Some(call) => server.answer(call)?,
            None => {
                let next = while_alive(server.session_alive, server.link.receiver.recv());
                let message = reactor.block_on(next)?;
                server.note(message)?;
                server.read_ahead(None)?;
            }
        }
    }
}

async fn while_alive<T>(
    session: &mut oneshot::Sender<anyhow::Error>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        outcome = work => outcome,
        () = session.closed() => bail!("the session ended"),
    }
}

struct Server<'a> {
    reactor: &'a Reactor,
    model: &'a Model,
    link: Link,
    session_alive: &'a mut oneshot::Sender<anyhow::Error>,
    queue: VecDeque<wire::Call>,
    /// The coordinator has at most one open.
    matmul: Option<wire::Matmul>,
    reported: ExpertStats,
    /// For each layer, the bytes that had been read when its cached experts were last listed.
    listed_at: HashMap<u32, u64>,
}

impl Server<'_> {
    /// Queues a call or a matmul, or applies a cancellation and returns its id.
    fn note(&mut self, message: Message) -> Result<Option<u64>> {
        match message {
            Message::Call(call) => self.queue.push_back(call),
            Message::Matmul(matmul) if self.matmul.is_none() => self.matmul = Some(matmul),
            Message::Cancel(cancel) => {
                self.queue.retain(|call| call.id != cancel.id);
                return Ok(Some(cancel.id));
            }
            _ => bail!("the coordinator sent an unexpected message"),
        }
        Ok(None)
    }

    /// Takes in what has already arrived. True if that cancels the call `current`.
    fn read_ahead(&mut self, current: Option<u64>) -> Result<bool> {
        let mut is_cancelled = false;
        while self.queue.len() < MAX_QUEUED_CALLS {
            let Some(message) = self.link.receiver.recv().now_or_never() else { break };
            is_cancelled |= self.note(message?)?.is_some_and(|id| Some(id) == current);
        }
        Ok(is_cancelled)
    }

    /// A dense matmul goes before any expert, since the coordinator can do nothing until it is done.
    fn answer_matmul(&mut self) -> Result<()> {
        let Some(matmul) = self.matmul.take() else { return Ok(()) };
        let products = self.model.slices.answer(self.model.store.thread_pool(), &matmul);
        drop(matmul);
        self.send([Message::Products(products)])
    }

    /// Only a broken link is an error; a call that cannot be served is answered with the reason.
    fn answer(&mut self, call: wire::Call) -> Result<()> {
        let (id, start) = (call.id, Instant::now());
        let _span = (!call.traceparent.is_empty() && !call.groups.is_empty()).then(|| {
            let (layer, experts) = (i64::from(call.layer), call.groups.len() as i64);
            let span = tracing::info_span!("expert_call", layer, experts);
            trace::set_parent(&span, &call.traceparent);
            span.entered()
        });
        let call = match check(call, &self.model.keys) {
            Ok(call) => call,
            Err(error) => return self.fail(id, &error),
        };
        let (layer, store) = (call.layer, self.model.store.clone());
        if call.groups.is_empty() {
            return store.submit(call).map(drop);
        }
        let record_bytes = self.model.keys.record_bytes(self.model.keys.range(layer)?.start);
        let whole_rows = call.output_rows();
        let submit =
            |slice: ExpertCall| (slice.output_rows(), store.clone().submit_part(slice, whole_rows));
        let mut pending = slices(call, record_bytes).into_iter().map(submit).peekable();
        let mut sending = Duration::ZERO;
        while let Some((rows, slice)) = pending.next() {
            // Peeking starts the next slice's reads.
            let is_last = pending.peek().is_none();
            let outputs = match slice.and_then(|slice| slice.collect()) {
                Ok(outputs) => outputs,
                Err(error) => return self.fail(id, &error),
            };
            let computed = Instant::now();
            let work = is_last.then(|| self.work(layer, computed - start - sending)).transpose()?;
            self.send_rows(id, outputs.bytes(0..rows), work)?;
            if !is_last && self.read_ahead(Some(id))? {
                break;
            }
            self.answer_matmul()?;
            sending += computed.elapsed();
        }
        Ok(())
    }

    fn work(&mut self, layer: u32, busy: Duration) -> Result<wire::Work> {
        let store = &self.model.store;
        let earlier = std::mem::replace(&mut self.reported, store.stats());
        let done = self.reported.since(&earlier);
        let read = self.reported.bytes_read;
        let has_read = self.listed_at.insert(layer, read) != Some(read);
        let count = if has_read { self.model.keys.range(layer)?.len() } else { 0 };
        let mut resident = FixedBitSet::with_capacity(count);
        resident
            .extend((0..count).filter(|&e| store.is_cached(ExpertId { layer, expert: e as u32 })));
        Ok(wire::Work {
            busy_micros: busy.as_micros() as u64,
            hits: done.hits,
            misses: done.uses.saturating_sub(done.hits),
            bytes_read: done.bytes_read,
            resident: bits::encode(&resident),
            layer,
        })
    }

    fn send_rows(&mut self, id: u64, bytes: &[u8], mut work: Option<wire::Work>) -> Result<()> {
        let mut pieces = bytes.chunks(PAYLOAD_BYTES).peekable();
        self.send(std::iter::from_fn(|| {
            let data = Bytes::copy_from_slice(pieces.next()?);
            let work = work.take_if(|_| pieces.peek().is_none());
            Some(Message::Rows(wire::Rows { id, data, work }))
        }))
    }

    fn fail(&mut self, id: u64, error: &anyhow::Error) -> Result<()> {
        tracing::warn!("a call failed: {error:#}");
        self.send([Message::Failure(wire::Failure { id, reason: format!("{error:#}") })])
    }

    fn send(&mut self, messages: impl IntoIterator<Item = Message>) -> Result<()> {
        let sender = &mut self.link.sender;
        self.reactor.flush_after(while_alive(self.session_alive, async {
            for message in messages {
                sender.send(message).await?;
            }
            Ok(())
        }))
    }
}

fn check(call: wire::Call, keys: &Keys) -> Result<ExpertCall> {
    let layer = keys.layer(keys.range(call.layer)?.start);
    let input = Activations::from_wire(layer.input_form(call.exact), layer.width, &call.input)?;
    ensure!(call.groups.is_sorted_by(|a, b| a.expert < b.expert), "experts are out of order");
    for group in &call.groups {
        ensure!(group.expert < layer.count, "layer {} has no expert {}", layer.layer, group.expert);
        let is_known = |&row: &u32| (row as usize) < input.rows();
        ensure!(
            (1..=input.rows()).contains(&group.rows.len()) && group.rows.iter().all(is_known),
            "expert {} is given rows that the input does not have",
            group.expert
        );
    }
    let hints = call.hints.iter().take(MAX_HINTS);
    let group = |group: wire::Group| Group { expert: group.expert, rows: group.rows };
    Ok(ExpertCall {
        layer: call.layer,
        input: Arc::new(input),
        hints: hints.map(|&hint| Ok(keys.id(keys.checked(hint)?))).collect::<Result<_>>()?,
        groups: call.groups.into_iter().map(group).collect(),
    })
}

/// Runs of whole groups. The hints go with the last.
fn slices(mut call: ExpertCall, record_bytes: usize) -> Vec<ExpertCall> {
    let row_bytes = ExpertOutputs::zeros(call.input.form(), 0, call.input.cols()).row_bytes();
    let (mut slices, mut rows) = (Vec::new(), 0);
    for group in std::mem::take(&mut call.groups) {
        let weights = call.groups.len() * record_bytes;
        if rows * row_bytes >= SLICE_OUTPUT_BYTES || weights >= SLICE_WEIGHT_BYTES {
            let groups = std::mem::take(&mut call.groups);
            slices.push(ExpertCall {
                groups,
                hints: Vec::new(),
                input: call.input.clone(),
                ..call
            });
            rows = 0;
        }
        rows += group.rows.len();
        call.groups.push(group);
    }
    slices.push(call);
    slices
}

#[cfg(test)]
mod tests {
    use coli_checkpoint::expert::Catalog;
    use coli_checkpoint::expert::ExpertLayer;
    use coli_checkpoint::expert::ExpertNames;
    use coli_host::Buffer;
    use coli_kernels::Activation;
    use coli_kernels::ThreadPool;
    use coli_kernels::format::Encoding;
    use prost::Message as _;

    use super::*;
    use coli_store::Job;
    use coli_store::compute;

    const WIDTH: usize = 64;

    fn keys() -> Keys {
        let layer = |layer| ExpertLayer {
            layer,
            count: 4,
            width: WIDTH,
            inner: 32,
            activation: Activation::Silu,
            names: ExpertNames::Stacked {
                gate_up: "a".into(),
                down: "b".into(),
                interleaved: false,
            },
            encodings: [Encoding::F32; 3],
            biases: None,
        };
        Keys::validated(Arc::new(Catalog { layers: vec![layer(1), layer(3)] })).unwrap()
    }

    fn call(rows: u32) -> wire::Call {
        wire::Call {
            layer: 1,
            input: vec![0; rows as usize * WIDTH * 4].into(),
            groups: (0..3)
                .map(|expert| wire::Group { expert, rows: (0..rows).collect() })
                .collect(),
            hints: vec![6],
            ..wire::Call::default()
        }
    }

    #[test]
    fn every_field_of_a_call_is_checked() {
        let keys = keys();
        assert_eq!(check(call(2), &keys).unwrap().hints, [ExpertId { layer: 3, expert: 2 }]);
        let faults: [fn(&mut wire::Call); 8] = [
            |call| call.layer = 2,
            |call| call.input.truncate(5),
            |call| call.groups[2].expert = 4,
            |call| call.groups[1].expert = 0,
            |call| call.groups[0].rows = vec![2],
            |call| call.groups[0].rows = vec![0; 3],
            |call| call.groups[0].rows.clear(),
            |call| call.hints.push(8),
        ];
        for (index, spoil) in faults.into_iter().enumerate() {
            let mut call = call(2);
            spoil(&mut call);
            assert!(check(call, &keys).is_err(), "fault {index}");
        }
    }

    #[test]
    fn a_large_call_is_cut_between_groups_with_the_hints_last() {
        let shapes = |rows, record_bytes| -> Vec<(usize, usize)> {
            let slices = slices(check(call(rows), &keys()).unwrap(), record_bytes);
            slices.iter().map(|slice| (slice.groups.len(), slice.hints.len())).collect()
        };
        assert_eq!(shapes(2, 1000), [(3, 1)]);
        assert_eq!(shapes(5000, 1000), [(2, 0), (1, 1)]);
        assert_eq!(shapes(2, SLICE_WEIGHT_BYTES), [(1, 0), (1, 0), (1, 1)]);
    }

    #[test]
    fn a_fuzzed_call_is_refused_or_computed() {
        let (keys, thread_pool) = (keys(), ThreadPool::new(1));
        let layer = keys.layer(0);
        let record = Buffer::zeroed(layer.resident_bytes()).unwrap();
        coli_testkit::fuzz::run(
            2000,
            [call(1), call(2)].map(|call| call.encode_to_vec()),
            |bytes| {
                let Ok(call) = wire::Call::decode(bytes) else { return false };
                let Ok(call) = check(call, &keys) else { return false };
                for slice in slices(call, record.len()) {
                    let groups = slice.groups.iter().zip(slice.first_outputs());
                    let expert = layer.view(&record);
                    let jobs: Vec<_> = groups
                        .map(|(group, first_output)| Job {
                            expert,
                            rows: &group.rows,
                            first_output,
                        })
                        .collect();
                    compute(&thread_pool, &slice.input, &jobs, &mut slice.empty_outputs());
                }
                true
            },
        );
    }

    #[test]
    fn a_fuzzed_catalog_is_refused_or_describes_experts_that_run() {
        let mut catalog = Catalog::clone(keys().catalog());
        let int4 = r#"{"integer": {"codes": "int4", "group": 64, "scale": "f16"}}"#;
        catalog.layers[0].encodings = [
            Encoding::Packed(serde_json::from_str(int4).unwrap()),
            Encoding::Colibri { bits: 4, group: 64 },
            Encoding::Nvfp4,
        ];
        catalog.layers[0].biases = Some(Encoding::Bf16);
        let thread_pool = ThreadPool::new(1);
        coli_testkit::fuzz::run(2000, [serde_json::to_vec(&catalog).unwrap()], |json| {
            let Ok(catalog) = serde_json::from_slice(json) else { return false };
            let Ok(keys) = Keys::validated(catalog) else { return false };
            assert!(keys.catalog().stored_bytes() > 0);
            let layer = keys.layer(0);
            if layer.resident_bytes() < 1 << 16 {
                assert!(coli_store::measure::compute_rate(&thread_pool, layer).unwrap() > 0.0);
            }
            true
        });
    }
}
