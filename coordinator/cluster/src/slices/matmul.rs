//! One dense matmul: the workers' rows go out, the rest are computed here, and the answers are put
//! in their places. A row's result depends on no other row, so the bits are those of the whole.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use coli_kernels::{Activations, Matrix, Rows};
use coli_proto::{Message, wire};
use tokio::sync::Notify;

use super::Kind;
use super::division::{Division, Operand, Part, Piece, weight_bytes};
use super::holder::{Outcome, Progress, Request};
use crate::Cluster;
use crate::policy::member::Standing;
use crate::policy::split::Work;
use crate::state::State;

/// While it waits, the coordinator looks this often for workers that have fallen silent.
const GLANCE: f64 = 0.1;

/// Matmuls that run together.
#[derive(Clone)]
struct Matmul<'a> {
    cluster: &'a Cluster,
    operands: Vec<Operand<'a>>,
    /// Each input once, and the index of each operand's.
    inputs: Vec<&'a Activations>,
    input_of: Vec<usize>,
    work: Work,
}

pub(super) fn run(cluster: &Cluster, products: &[(Matrix, &Activations)]) -> Vec<Rows> {
    let Some(matmul) = Matmul::new(cluster, products) else {
        return Matrix::matmul_all_throttled(cluster.coordinator.store.thread_pool(), products);
    };
    let (outputs, remote_bytes) = match matmul.tokens_in_a_round() {
        Some(tokens) if tokens < matmul.work.tokens => matmul.in_rounds(tokens),
        Some(_) => matmul.round(),
        None => (matmul.at_home(&matmul.whole()), 0),
    };
    cluster.coordinator.dense.remote_bytes.fetch_add(remote_bytes as u64, Relaxed);
    outputs
}

fn to_wire(input: &Activations, tokens: Range<usize>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(tokens.len() * input.form().wire_bytes(input.cols()));
    tokens.for_each(|token| input.write_row(token, &mut bytes));
    bytes
}

/// Copies `values`, which are token after token, to the piece's columns of its output.
fn place(outputs: &mut [Rows], piece: &Piece, values: &[u8]) {
    let rows = outputs[piece.product].iter_mut().zip(values.chunks_exact(4 * piece.rows.len()));
    for (row, values) in rows {
        bytemuck::cast_slice_mut(&mut row[piece.rows.clone()]).copy_from_slice(values);
    }
}

impl<'a> Matmul<'a> {
    /// `None` if no worker could ever have a part in it.
    fn new(cluster: &'a Cluster, products: &[(Matrix<'a>, &'a Activations)]) -> Option<Self> {
        let (model, tokens) = (cluster.coordinator.dense.model.get()?, products.first()?.1.rows());
        let operand =
            |&(matrix, _): &(Matrix<'a>, _)| Operand { matrix, number: model.number(&matrix) };
        let operands: Vec<Operand> = products.iter().map(operand).collect();
        let is_batch = tokens > 0 && products.iter().all(|(_, input)| input.rows() == tokens);
        if !is_batch || operands.iter().all(|operand| operand.number.is_none()) {
            return None;
        }
        let (mut inputs, mut input_of) = (Vec::<&Activations>::new(), Vec::new());
        let mut work = Work { tokens, ..Work::default() };
        for &(matrix, input) in products {
            let known = inputs.iter().position(|&known| std::ptr::eq(known, input));
            input_of.push(known.unwrap_or(inputs.len()));
            if known.is_none() {
                inputs.push(input);
                work.input_bytes += input.form().wire_bytes(input.cols()) as f64;
            }
            work.weight_bytes += matrix.bytes().len() as f64;
            work.output_bytes += 4.0 * matrix.rows() as f64;
        }
        Some(Self { cluster, operands, inputs, input_of, work })
    }

    fn whole(&self) -> Vec<Piece> {
        let whole = |(product, operand): (usize, &Operand)| Piece {
            product,
            rows: 0..operand.matrix.rows(),
        };
        self.operands.iter().enumerate().map(whole).collect()
    }

    /// A large batch is cut into rounds, which bounds the memory that it takes on every machine.
    /// `None` if it is better left whole and at home.
    fn tokens_in_a_round(&self) -> Option<usize> {
        let (coordinator, work) = (&self.cluster.coordinator, self.work);
        let state = coordinator.state.lock();
        let holders =
            state.peers.iter().map(|peer| &peer.slices).filter(|holder| !holder.dealt.is_empty());
        let bytes = holders
            .map(|holder| holder.budget.matmul_bytes())
            .min()?
            .min(state.slicing.round_bytes());
        let most = (bytes as f64 / (work.input_bytes + work.output_bytes)) as usize;
        let rounds = (most > 0).then(|| work.tokens.div_ceil(most))?;
        let round = Work { tokens: work.tokens.div_ceil(rounds), ..work };
        let at_home = work.seconds_at(state.slicing.home.current) / rounds as f64;
        let pays =
            || Division::new(&state, &self.operands, round, at_home, coordinator.now()).is_some();
        (rounds == 1 || pays()).then_some(round.tokens)
    }

    /// As [`Self::round`], for so many tokens at a time.
    fn in_rounds(&self, tokens: usize) -> (Vec<Rows>, usize) {
        let (mut outputs, mut remote_bytes) = (self.zeros(), 0);
        for first in (0..self.work.tokens).step_by(tokens) {
            let tokens = first..self.work.tokens.min(first + tokens);
            let select = |input: &&Activations| {
                Activations::from_wire(input.form(), input.cols(), &to_wire(input, tokens.clone()))
                    .expect("the wire loses nothing")
            };
            let inputs: Vec<Activations> = self.inputs.iter().map(select).collect();
            let work = Work { tokens: tokens.len(), ..self.work };
            let (parts, bytes) =
                Matmul { inputs: inputs.iter().collect(), work, ..self.clone() }.round();
            for (output, part) in outputs.iter_mut().zip(parts) {
                let start = first * part.width();
                output.values_mut()[start..][..part.values().len()].copy_from_slice(part.values());
            }
            remote_bytes += bytes * tokens.len();
        }
        (outputs, remote_bytes / self.work.tokens)
    }

    fn zeros(&self) -> Vec<Rows> {
        let zeros = |operand: &Operand| Rows::zeros(self.work.tokens, operand.matrix.rows());
        self.operands.iter().map(zeros).collect()
    }

    /// The outputs, and the weight bytes that workers multiplied for them.
    fn round(&self) -> (Vec<Rows>, usize) {
        let (coordinator, kind) = (&self.cluster.coordinator, Kind::of(self.work));
        let (start, mut state) = (coordinator.now(), coordinator.state.lock());
        let at_home = self.work.seconds_at(state.slicing.home.current);
        let Some(division) = Division::new(&state, &self.operands, self.work, at_home, start)
        else {
            drop(state);
            return (self.at_home(&self.whole()), 0);
        };
        let is_sliced = state.slicing.trials.entry(kind).or_default().wants_slices();
        let sent = is_sliced.then(|| self.send(&mut state, &division));
        drop(state);
        let result = match sent {
            Some(sent) => self.with_workers(division, sent),
            None => (self.at_home(&self.whole()), 0),
        };
        let (elapsed, slicing) = (coordinator.now() - start, &mut coordinator.state.lock().slicing);
        let time = elapsed / self.work.seconds_at(slicing.home.measured);
        slicing.trials.entry(kind).or_default().record(is_sliced, time);
        result
    }

    /// An output for each piece.
    fn at_home(&self, pieces: &[Piece]) -> Vec<Rows> {
        let coordinator = &self.cluster.coordinator;
        let product =
            |piece: &Piece| (piece.of(&self.operands), self.inputs[self.input_of[piece.product]]);
        let (products, start) = (pieces.iter().map(product).collect::<Vec<_>>(), coordinator.now());
        let outputs = Matrix::matmul_all_throttled(coordinator.store.thread_pool(), &products);
        let (bytes, seconds) = (weight_bytes(pieces, &self.operands), coordinator.now() - start);
        if bytes > 0 {
            coordinator.state.lock().slicing.home.learn(bytes as f64, self.work.tokens, seconds);
        }
        outputs
    }

    fn fill_at_home(&self, outputs: &mut [Rows], pieces: &[Piece]) {
        for (piece, values) in pieces.iter().zip(self.at_home(pieces)) {
            place(outputs, piece, bytemuck::cast_slice(values.values()));
        }
    }

    fn answer_bytes(&self, piece: &Piece) -> usize {
        4 * piece.rows.len() * self.work.tokens
    }

    fn send(&self, state: &mut State, division: &Division) -> Sent {
        state.next_call += 1;
        let sent =
            Sent { id: state.next_call, at: self.cluster.coordinator.now(), wake: Arc::default() };
        let tokens = self.work.tokens;
        let inputs: Vec<Bytes> =
            self.inputs.iter().map(|input| to_wire(input, 0..tokens).into()).collect();
        let exact = self.operands.iter().zip(&self.input_of).any(|(operand, &input)| {
            self.inputs[input].form() != operand.matrix.format().input_form(false)
        });
        for Part { worker, pieces } in &division.parts {
            let product = |piece: &Piece| wire::Product {
                slice: self.operands[piece.product]
                    .number
                    .map(|number| wire::Slice::new(number, piece.rows.clone())),
                input: self.input_of[piece.product] as u32,
            };
            let (peer, products) =
                (&mut state.peers[*worker], pieces.iter().map(product).collect());
            peer.slices.open(Request {
                id: sent.id,
                weight_bytes: weight_bytes(pieces, &self.operands),
                tokens,
                answer_bytes: pieces.iter().map(|piece| self.answer_bytes(piece)).sum(),
                progress: Progress::Awaited(sent.wake.clone()),
            });
            peer.send(Message::Matmul(wire::Matmul {
                id: sent.id,
                inputs: inputs.clone(),
                exact,
                products,
            }));
        }
        sent
    }

    fn with_workers(&self, division: Division, sent: Sent) -> (Vec<Rows>, usize) {
        let Cluster { coordinator, reactor, .. } = self.cluster;
        let (work, mut outputs) = (self.work, self.zeros());
        let traffic = division.parts.len() as f64 * work.input_bytes + work.output_bytes;
        reactor.flush_and_leave((traffic * work.tokens as f64) as usize);
        self.fill_at_home(&mut outputs, &division.rest(&self.operands));
        // If our own rows took longer than predicted, so will the workers'.
        let expected = division.seconds.max(coordinator.now() - sent.at);

        let (mut open, mut remote_bytes) = (division.parts, 0);
        let mut wait = Wait::default();
        while !open.is_empty() {
            let (settled, deadline) = self.settle(&mut open, &sent, expected, wait);
            wait = Wait::default();
            if settled.is_empty() {
                let start = coordinator.now();
                let limit = Duration::from_secs_f64((deadline - start).clamp(0.0, GLANCE));
                let was_in_vain = reactor.wait(limit, sent.wake.notified()).is_none();
                wait = Wait { seconds: coordinator.now() - start, was_in_vain };
            }
            for (part, answer) in settled {
                let Some(mut answer) = answer else {
                    self.fill_at_home(&mut outputs, &part.pieces);
                    continue;
                };
                for piece in &part.pieces {
                    place(&mut outputs, piece, &answer.split_to(self.answer_bytes(piece)));
                }
                remote_bytes += weight_bytes(&part.pieces, &self.operands);
            }
        }
        (outputs, remote_bytes)
    }

    /// Takes out the parts that have an answer or will get none, and says when the next is late.
    fn settle(
        &self,
        open: &mut Vec<Part>,
        sent: &Sent,
        expected: f64,
        wait: Wait,
    ) -> (Vec<(Part, Option<Bytes>)>, f64) {
        let coordinator = &self.cluster.coordinator;
        let (now, state) = (coordinator.now(), &mut *coordinator.state.lock());
        let (mut settled, mut next_deadline) = (Vec::new(), f64::INFINITY);
        let waited = wait.seconds / open.len() as f64;
        for part in std::mem::take(open) {
            let (member, peer) = (&state.members[part.worker], &mut state.peers[part.worker]);
            let deadline = sent.at + member.speed.patience(expected);
            // An answer may lie unread until the sockets have been waited on.
            let is_late = wait.was_in_vain && now >= deadline;
            peer.counters.waited_seconds += waited;
            match peer.slices.outcome(sent.id, is_late || member.standing == Standing::Silent) {
                Outcome::Waiting => {
                    next_deadline = next_deadline.min(deadline);
                    open.push(part);
                }
                Outcome::Answer(data) => {
                    peer.counters.dense_bytes += weight_bytes(&part.pieces, &self.operands) as u64;
                    settled.push((part, Some(data)));
                }
                Outcome::Lost => {
                    peer.counters.failovers += 1;
                    settled.push((part, None));
                }
            }
        }
        (settled, next_deadline)
    }
}

/// The requests of one round.
struct Sent {
    id: u64,
    at: f64,
    wake: Arc<Notify>,
}

/// The coordinator's latest wait for answers.
#[derive(Clone, Copy, Default)]
struct Wait {
    seconds: f64,
    was_in_vain: bool,
}
