//! Which rows of a matmul go to which worker, given what they hold and how busy they are.

use std::ops::Range;

use coli_kernels::Matrix;
use coli_kernels::format::PANEL;

use super::Kind;
use crate::policy::member::Standing;
use crate::policy::split::{Helper, Work, split};
use crate::state::State;

/// A matmul is sliced only if that is predicted to cut its time to this share.
const WORTHWHILE: f64 = 0.95;

/// Some rows of one of a matmul's matrices.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Piece {
    pub product: usize,
    pub rows: Range<usize>,
}

/// What one worker is asked for.
pub(super) struct Part {
    pub worker: usize,
    pub pieces: Vec<Piece>,
}

/// A way to slice a matmul that is predicted to pay.
pub(super) struct Division {
    pub parts: Vec<Part>,
    pub seconds: f64,
}

/// A matmul's matrix, with its number if it may be sliced.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    pub matrix: Matrix<'a>,
    pub number: Option<u32>,
}

impl Piece {
    pub fn of<'a>(&self, operands: &[Operand<'a>]) -> Matrix<'a> {
        operands[self.product].matrix.slice(self.rows.start, self.rows.len())
    }
}

pub(super) fn weight_bytes(pieces: &[Piece], operands: &[Operand]) -> usize {
    pieces.iter().map(|piece| piece.of(operands).bytes().len()).sum()
}

impl Kind {
    pub fn of(work: Work) -> Self {
        Self {
            weight_bytes: work.weight_bytes as u64,
            output_bytes: work.output_bytes as u64,
            tokens: work.tokens.next_power_of_two(),
        }
    }
}

impl Division {
    /// `at_home` is the time to beat.
    pub fn new(
        state: &State,
        operands: &[Operand],
        work: Work,
        at_home: f64,
        now: f64,
    ) -> Option<Self> {
        let (mut parts, mut helpers) = (Vec::new(), Vec::new());
        for worker in state.workers() {
            let (member, holder) = (&state.members[worker], &state.peers[worker].slices);
            if member.standing != Standing::Ready || member.overdue > 0.0 || !holder.is_free() {
                continue;
            }
            let usable = |(product, operand): (usize, &Operand)| {
                Some(Piece { product, rows: holder.usable(operand.number?)? })
            };
            let pieces: Vec<Piece> = operands.iter().enumerate().filter_map(usable).collect();
            if !pieces.is_empty() {
                let most = weight_bytes(&pieces, operands) as f64 / work.weight_bytes;
                helpers.push(Helper { wait: member.wait(now), most, ..holder.helper(member) });
                parts.push(Part { worker, pieces });
            }
        }
        let best = split(work, state.slicing.home.current, &helpers);
        for ((part, helper), fraction) in parts.iter_mut().zip(&helpers).zip(&best.fractions) {
            for Piece { rows, .. } in &mut part.pieces {
                let panels = (rows.len() / PANEL) as f64 * fraction / helper.most;
                rows.end = rows.end.min(rows.start + panels.round() as usize * PANEL);
            }
            part.pieces.retain(|piece| !piece.rows.is_empty());
        }
        parts.retain(|part| !part.pieces.is_empty());
        (!parts.is_empty() && best.seconds < WORTHWHILE * at_home)
            .then_some(Self { parts, seconds: best.seconds })
    }

    /// The rows that no worker has.
    pub fn rest(&self, operands: &[Operand]) -> Vec<Piece> {
        let mut given: Vec<&Piece> = self.parts.iter().flat_map(|part| &part.pieces).collect();
        given.sort_by_key(|piece| piece.rows.start);
        let mut rest = Vec::new();
        for (product, operand) in operands.iter().enumerate() {
            let mut start = 0;
            for piece in given.iter().filter(|piece| piece.product == product) {
                rest.push(Piece { product, rows: start..piece.rows.start });
                start = piece.rows.end;
            }
            rest.push(Piece { product, rows: start..operand.matrix.rows() });
        }
        rest.retain(|piece| !piece.rows.is_empty());
        rest
    }
}
