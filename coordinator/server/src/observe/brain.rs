//! The grid of experts, packed as `page/brain.js` reads it. Cells are in catalog order.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use coli_cluster::Place;
use coli_engine::Engine;

use super::{Model, Observer};
use crate::state::Server;

const IN_RAM: u8 = 1 << 6;
const MISSING: u8 = 2 << 6;
const ON_GPU: u8 = 3 << 6;
const HOTTEST: f32 = 63.0;

/// Gives two bytes for each cell: its machine (0 is this one, then the workers), and its tier
/// above six bits of heat.
pub fn experts(observer: &Observer, server: &Server) -> Response {
    let (Some(model), Some(scheduler)) = (observer.model.get(), server.scheduler()) else {
        return StatusCode::SERVICE_UNAVAILABLE.into_response();
    };
    let engine = scheduler.engine();
    let mut resident = engine.experts().resident().into_iter().peekable();
    let mut on_card = engine.experts_on_card().into_iter().peekable();
    let mut places = observer.cluster().map(|cluster| cluster.places()).into_iter().flatten();
    let cells = model.catalog.ids().zip(brightness(model, engine)).flat_map(|(id, heat)| {
        let is_cached_here = resident.next_if_eq(&id).is_some();
        let is_on_card = on_card.next_if_eq(&id).is_some();
        let (machine, tier) = match places.next().unwrap_or(Place::Coordinator) {
            _ if is_on_card => (0, ON_GPU),
            _ if is_cached_here => (0, IN_RAM),
            Place::Coordinator => (0, 0),
            Place::Worker { index, in_ram } => (index + 1, if in_ram { IN_RAM } else { 0 }),
            Place::Nowhere => (0, MISSING),
        };
        [u8::try_from(machine).unwrap_or(u8::MAX), tier | heat]
    });
    cells.collect::<Vec<u8>>().into_response()
}

fn brightness(model: &Model, engine: &Engine) -> Vec<u8> {
    let routed = engine.routing().tokens();
    let mut heat = model.earlier_heat.iter().zip(routed).map(|(earlier, now)| earlier + now as f32);
    let layers = model.catalog.layers.iter();
    let rows = layers.map(|layer| heat.by_ref().take(layer.count as usize).collect::<Vec<_>>());
    rows.flat_map(|row| scale(&row)).collect()
}

/// Scales heat against the layer's hottest expert. The square root keeps a few hot experts from
/// blacking out the rest.
fn scale(heat: &[f32]) -> Vec<u8> {
    let most = heat.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
    heat.iter().map(|heat| (HOTTEST * (heat / most).sqrt()).ceil() as u8).collect()
}

/// Gives the count of calls as a little-endian `u64`, then a bit for each cell just routed to.
/// `?after=COUNT` leaves out the layers that have not run since.
pub fn routed(server: &Server, query: Option<String>) -> Response {
    let Some(scheduler) = server.scheduler() else {
        return StatusCode::SERVICE_UNAVAILABLE.into_response();
    };
    let after = query.and_then(|query| query.strip_prefix("after=")?.parse().ok());
    let (calls, routed) = scheduler.engine().routing().latest(after.unwrap_or(0));
    let byte = |bits: &[bool]| bits.iter().rev().fold(0, |byte, &bit| byte << 1 | u8::from(bit));
    let body: Vec<u8> = calls.to_le_bytes().into_iter().chain(routed.chunks(8).map(byte)).collect();
    body.into_response()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_an_expert_that_was_never_used_is_dark() {
        assert_eq!(super::scale(&[0.0, 1.0, 250_000.0, 1e6]), [0, 1, 32, 63]);
        assert_eq!(super::scale(&[0.0, 0.0]), [0, 0]);
    }
}
