//! OpenTelemetry export, set up by the standard `OTEL_*` variables.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use coli_host::trace;
use opentelemetry::KeyValue;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::resource::{EnvResourceDetector, TelemetryResourceDetector};
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tokio::runtime::Runtime;
use tracing::{Level, Span, Subscriber};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::registry::LookupSpan;

/// The most that a collector which does not answer adds to the exit.
const LAST_EXPORT: Duration = Duration::from_secs(1);
const TRACEPARENT: &str = "traceparent";

pub struct Traces {
    provider: SdkTracerProvider,
    /// Drives the gRPC exporter's connection.
    runtime: Option<Runtime>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_wanted() -> bool {
    let endpoint =
        variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").or(variable("OTEL_EXPORTER_OTLP_ENDPOINT"));
    let is_disabled = variable("OTEL_SDK_DISABLED").is_some_and(|v| v.eq_ignore_ascii_case("true"));
    let exporters = variable("OTEL_TRACES_EXPORTER");
    !is_disabled && exporters.map_or(endpoint.is_some(), |names| names.contains("otlp"))
}

fn resource() -> Resource {
    let defaults = Resource::builder_empty().with_service_name("coli").with_attributes([
        KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
        KeyValue::new("host.name", coli_host::name()),
    ]);
    defaults
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_detector(Box::new(EnvResourceDetector::new()))
        .with_attributes(variable("OTEL_SERVICE_NAME").map(|v| KeyValue::new("service.name", v)))
        .build()
}

impl Traces {
    /// `None` unless the variables ask for traces.
    pub fn from_env() -> Result<Option<Self>> {
        if !is_wanted() {
            return Ok(None);
        }
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let otlp = {
            let _context = runtime.enter();
            opentelemetry_otlp::SpanExporter::builder().build()
        };
        let exporter = Reporting {
            otlp: otlp.context("cannot export traces; check the OTEL_EXPORTER_OTLP_* variables")?,
            is_failing: AtomicBool::new(false),
        };
        let provider = SdkTracerProvider::builder().with_resource(resource());
        trace::install(TraceContext);
        Ok(Some(Self {
            provider: provider.with_batch_exporter(exporter).build(),
            runtime: Some(runtime),
        }))
    }

    /// Exports our own spans, whatever the level of the logs.
    pub fn layer<S>(&self) -> impl Layer<S> + use<S>
    where
        S: Subscriber + for<'span> LookupSpan<'span>,
    {
        tracing_opentelemetry::layer()
            .with_tracer(self.provider.tracer("coli"))
            .with_location(false)
            .with_threads(false)
            .with_target(false)
            .with_tracked_inactivity(false)
            .with_filter(Targets::new().with_target("coli", Level::INFO))
    }
}

impl Drop for Traces {
    fn drop(&mut self) {
        let _ = self.provider.shutdown_with_timeout(LAST_EXPORT);
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// Logs once when exports start to fail, and once when they work again.
#[derive(Debug)]
struct Reporting {
    otlp: opentelemetry_otlp::SpanExporter,
    is_failing: AtomicBool,
}

impl SpanExporter for Reporting {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.otlp.export(batch).await;
        match (&outcome, self.is_failing.swap(outcome.is_err(), Ordering::Relaxed)) {
            (Err(error), false) => tracing::warn!(
                "traces are being dropped ({error}); check the collector, \
                 OTEL_EXPORTER_OTLP_ENDPOINT and OTEL_EXPORTER_OTLP_PROTOCOL"
            ),
            (Ok(()), true) => tracing::info!("traces reach the collector again"),
            _ => {}
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

struct TraceContext;

impl trace::Propagator for TraceContext {
    fn traceparent(&self, span: &Span) -> Option<String> {
        let (context, mut fields) = (span.context(), HashMap::new());
        if context.span().span_context().is_sampled() {
            TraceContextPropagator::new().inject_context(&context, &mut fields);
        }
        fields.remove(TRACEPARENT)
    }

    fn set_parent(&self, span: &Span, traceparent: &str) {
        let fields = HashMap::from([(TRACEPARENT.to_owned(), traceparent.to_owned())]);
        // It fails only for a span that is not exported.
        let _ = span.set_parent(TraceContextPropagator::new().extract(&fields));
    }
}
