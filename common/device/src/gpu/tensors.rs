//! Moving tensors, vectors and selections between the host and the card.

use anyhow::Result;
use coli_kernels::{Form, Rows};

use super::card::Recording;
use super::instructions::Heads;
use super::memory::CardRows;
use crate::ops::{CardSelection, Selection};
use crate::tensor::{Rounded, Tensor};
use crate::weights::Vector;

impl Recording<'_> {
    /// A tensor's rows on the card, which are uploaded at their first use.
    pub fn input(&mut self, x: &Tensor) -> CardRows {
        let upload = || self.uploaded(x.rows.width(), bytemuck::cast_slice(x.rows.values())).into();
        x.card.get_or_init(upload).rows.clone()
    }

    /// As [`Self::input`], for rows that are about to change.
    pub fn in_place(&mut self, x: &mut Tensor) -> CardRows {
        let rows = self.input(x);
        *x = Tensor::on_card(rows.clone());
        rows
    }

    pub fn vector(&mut self, vector: &Vector) -> CardRows {
        vector.0.vector_on_card().get_or_init(|| self.lasting(bytemuck::cast_slice(vector))).clone()
    }

    /// Rounds a tensor, unless that has been done.
    pub fn rounded(&mut self, x: &Tensor, form: Form) -> Rounded {
        let rows = self.input(x);
        let mut known = x.card.get().expect("it was just uploaded").rounded.lock();
        known.iter().find(|rounded| rounded.form == form).cloned().unwrap_or_else(|| {
            known.push(Rounded { words: self.round(&rows, Heads::whole(&rows), form), form });
            known[known.len() - 1].clone()
        })
    }

    /// The host's copies of tensors, and the words of `others`, in one wait.
    pub fn download(
        &mut self,
        tensors: &[&Tensor],
        others: &[&CardRows],
    ) -> Result<(Vec<Rows>, Vec<Vec<u32>>)> {
        let away = tensors.iter().filter_map(|tensor| tensor.only_on_card());
        let mut words =
            self.read(&away.chain(others.iter().copied()).collect::<Vec<_>>())?.into_iter();
        let rows = tensors.iter().map(|tensor| match tensor.only_on_card() {
            Some(rows) => {
                Rows::from_values(rows.width, bytemuck::cast_vec(words.next().unwrap_or_default()))
            }
            None => tensor.rows.clone(),
        });
        Ok((rows.collect(), words.collect()))
    }

    /// A selection's lists on the card, if any row has one.
    pub fn selection(&mut self, selection: &Selection) -> Option<CardRows> {
        if selection.card.get().is_none() {
            let budget = selection.rows.iter().flatten().next()?.len();
            let lists = selection
                .rows
                .iter()
                .flat_map(|row| row.clone().unwrap_or_else(|| vec![0; budget]));
            let lists = self.uploaded(budget, &lists.collect::<Vec<_>>());
            selection.card.get_or_init(|| CardSelection { lists, listed: Vec::new() });
        }
        Some(selection.card.get()?.lists.clone())
    }
}

impl Selection {
    /// Its lists on a card, unless the host has them too.
    pub(super) fn only_on_card(&self) -> Option<&CardRows> {
        self.card.get().filter(|card| !card.listed.is_empty()).map(|card| &card.lists)
    }

    pub(super) fn skip_rows(mut self, count: usize) -> Self {
        self.rows.drain(..count.min(self.rows.len()));
        self
    }

    /// A copy for the CPU, given the words of [`Self::only_on_card`].
    pub(super) fn on_host(&self, words: Option<&Vec<u32>>) -> Self {
        let rows = match (self.card.get(), words) {
            (Some(CardSelection { lists, listed }), Some(words)) => words
                .chunks(lists.width)
                .zip(listed)
                .map(|(list, listed)| listed.then(|| list.to_vec()))
                .collect(),
            _ => self.rows.clone(),
        };
        Self { rows, group: self.group, drops_tail: self.drops_tail, ..Self::default() }
    }
}
