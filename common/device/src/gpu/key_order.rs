//! Rearranging a page of keys. The CPU wants sixteen keys side by side, and a card wants one after
//! another, so that two tokens never write the same word.

use coli_kernels::format::PANEL;

#[derive(Clone, Copy)]
pub struct KeyOrder {
    pub width: usize,
    pub element_bytes: usize,
}

impl KeyOrder {
    fn card_entry_bytes(self) -> usize {
        self.width.next_multiple_of(PANEL) * self.element_bytes
    }

    /// Where each number lies on the card, in the order in which the host has them.
    fn card_offsets(self) -> impl Iterator<Item = usize> {
        let of_panel = move |panel: usize| {
            let of_column = move |col: usize| {
                let entries = panel * PANEL..(panel + 1) * PANEL;
                entries.map(move |entry| entry * self.card_entry_bytes() + col * self.element_bytes)
            };
            (0..self.width).flat_map(of_column)
        };
        (0..).flat_map(of_panel)
    }

    pub fn to_card(self, host: &[u8], card: &mut [u8]) {
        for (number, offset) in host.chunks_exact(self.element_bytes).zip(self.card_offsets()) {
            card[offset..][..number.len()].copy_from_slice(number);
        }
    }

    pub fn to_host(self, card: &[u8], host: &mut [u8]) {
        for (number, offset) in host.chunks_exact_mut(self.element_bytes).zip(self.card_offsets()) {
            number.copy_from_slice(&card[offset..][..number.len()]);
        }
    }
}
