//! Carries a trace from one process to the next, as a W3C `traceparent`.
//!
//! The libraries only make `tracing` spans. A binary that exports them installs a [`Propagator`];
//! without one, nothing here has any effect.

use std::sync::OnceLock;

use tracing::Span;

const LAYER: &str = "layer";

static PROPAGATOR: OnceLock<Box<dyn Propagator>> = OnceLock::new();

pub trait Propagator: Send + Sync {
    /// The span's `traceparent`, or `None` if the span is not being recorded.
    fn traceparent(&self, span: &Span) -> Option<String>;

    /// Makes `span` a child of the span that `traceparent` names. A malformed one is ignored.
    fn set_parent(&self, span: &Span, traceparent: &str);
}

/// Sets the propagator of this process. Only the first call has an effect.
pub fn install(propagator: impl Propagator + 'static) {
    PROPAGATOR.get_or_init(|| Box::new(propagator));
}

/// Makes `span`, which has not been entered yet, a child of another process's.
pub fn set_parent(span: &Span, traceparent: &str) {
    if let Some(propagator) = PROPAGATOR.get() {
        propagator.set_parent(span, traceparent);
    }
}

/// The span of one layer of a step. Outside a request there is no trace for it to join.
pub fn layer_span(layer: usize, tokens: usize) -> Span {
    if PROPAGATOR.get().is_none() || Span::current().is_none() {
        return Span::none();
    }
    tracing::info_span!(LAYER, layer = layer as i64, tokens = tokens as i64)
}

/// The parent for a worker's span. There is one only within a [`layer_span`], so workers
/// trace the same few steps as their coordinator.
pub fn layer_traceparent() -> Option<String> {
    let (propagator, span) = (PROPAGATOR.get()?, Span::current());
    (span.metadata()?.name() == LAYER).then(|| propagator.traceparent(&span))?
}
