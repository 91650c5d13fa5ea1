//! What a running server shows of itself: Prometheus metrics and the dashboard.
//!
//! Everything is read when someone asks. The generation loop pays only for one record a turn.

mod brain;
mod dashboard;
mod ledger;
mod markdown;
mod metrics;
mod profile;
mod readings;

use std::sync::{Arc, OnceLock, Weak};

use axum::extract::{RawQuery, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use coli_checkpoint::expert::{Catalog, ExpertId};
use coli_cluster::Cluster;
use coli_engine::scheduler::Turn;
use coli_engine::{Engine, Stats};
use parking_lot::Mutex;

use crate::state::Server;
use ledger::Ledger;

pub(crate) use dashboard::page;

#[derive(Default)]
pub struct Observer {
    /// This is weak, since the command decides when and where a cluster is dropped.
    cluster: OnceLock<Weak<Cluster>>,
    model: OnceLock<Model>,
    ledger: Mutex<Ledger>,
}

/// What stays the same once the model is loaded. Lists are in the order of [`Catalog::ids`].
struct Model {
    catalog: Catalog,
    /// The size of the experts that this machine's disks hold.
    stored_bytes: u64,
    /// Tokens routed to each expert by earlier runs.
    earlier_heat: Vec<f32>,
}

impl Model {
    fn bytes(&self, experts: impl Iterator<Item = ExpertId>) -> u64 {
        let mut counts = vec![0; self.catalog.layers.last().map_or(0, |l| l.layer as usize + 1)];
        experts.for_each(|id| counts[id.layer as usize] += 1);
        let layers = self.catalog.layers.iter();
        layers.map(|layer| counts[layer.layer as usize] * layer.resident_bytes() as u64).sum()
    }
}

impl Observer {
    /// Workers are shown from now on, while the model may still be loading.
    pub fn watch_cluster(&self, cluster: &Arc<Cluster>) {
        self.cluster.get_or_init(|| Arc::downgrade(cluster));
    }

    /// Call this before the engine's first step, which adds to the heat that it reads.
    pub fn watch_engine(&self, engine: &Engine) {
        let (catalog, store) = (engine.blueprint().running_catalog(), engine.experts());
        let mut model = Model { catalog, stored_bytes: 0, earlier_heat: store.heat() };
        model.stored_bytes = model.bytes(model.catalog.ids().filter(|&id| store.holds(id)));
        self.model.get_or_init(|| model);
    }

    pub fn record(&self, turn: &Turn) {
        let bottleneck = self.bottleneck(&turn.work);
        self.ledger.lock().record(turn, bottleneck);
    }

    fn bottleneck(&self, work: &Stats) -> Option<String> {
        profile::bottleneck(
            work,
            &self.cluster().map(|cluster| cluster.waits()).unwrap_or_default(),
        )
    }

    /// The metrics and the dashboard's data, all of which need the API key.
    pub(crate) fn routes(self: &Arc<Self>) -> Router<Arc<Server>> {
        let route = |answer: fn(&Self, &Server, Option<String>) -> Response| {
            let observer = self.clone();
            get(move |State(server): State<Arc<Server>>, RawQuery(query): RawQuery| async move {
                // A look at a large model takes milliseconds, which streamed replies cannot spare.
                let look = tokio::task::spawn_blocking(move || answer(&observer, &server, query));
                look.await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
            })
        };
        Router::new()
            .route("/metrics", route(|this, server, _| metrics::scrape(this, server)))
            .route(
                "/dashboard/state",
                route(|this, server, _| Json(dashboard::state(this, server)).into_response()),
            )
            .route("/dashboard/experts", route(|this, server, _| brain::experts(this, server)))
            .route("/dashboard/routed", route(|_, server, query| brain::routed(server, query)))
            .route("/dashboard/markdown", post(markdown::render))
    }

    fn cluster(&self) -> Option<Arc<Cluster>> {
        self.cluster.get()?.upgrade()
    }
}
