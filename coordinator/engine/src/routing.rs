//! Which experts the router chose, wherever they then ran.

use coli_checkpoint::expert::Catalog;
use coli_store::ExpertCall;
use parking_lot::Mutex;

pub struct Routing(Mutex<Record>);

struct Record {
    calls: u64,
    layers: Vec<Layer>,
}

struct Layer {
    number: u32,
    latest_call: u64,
    /// For each expert, the tokens routed to it and the last call that it was in.
    experts: Vec<(u64, u64)>,
}

impl Routing {
    pub(super) fn new(catalog: &Catalog) -> Self {
        let layers = catalog.layers.iter().map(|layer| Layer {
            number: layer.layer,
            latest_call: 0,
            experts: vec![(0, 0); layer.count as usize],
        });
        Self(Mutex::new(Record { calls: 0, layers: layers.collect() }))
    }

    pub(super) fn record(&self, call: &ExpertCall) {
        let Record { calls, layers } = &mut *self.0.lock();
        let Some(layer) = layers.iter_mut().find(|layer| layer.number == call.layer) else {
            return;
        };
        *calls += 1;
        layer.latest_call = *calls;
        for group in &call.groups {
            let (tokens, last_call) = &mut layer.experts[group.expert as usize];
            (*tokens, *last_call) = (*tokens + group.rows.len() as u64, *calls);
        }
    }

    /// The tokens routed to each expert since the start, in the order of [`Catalog::ids`].
    pub fn tokens(&self) -> Vec<u64> {
        let record = self.0.lock();
        record.layers.iter().flat_map(|layer| &layer.experts).map(|expert| expert.0).collect()
    }

    /// The number of calls so far, and for each expert whether it was in its layer's latest call.
    /// Layers that have not run since the count was `after` have none.
    pub fn latest(&self, after: u64) -> (u64, Vec<bool>) {
        let record = self.0.lock();
        let routed = record.layers.iter().flat_map(|layer| {
            layer.experts.iter().map(move |&(_, call)| call > after && call == layer.latest_call)
        });
        (record.calls, routed.collect())
    }
}
