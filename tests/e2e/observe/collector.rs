//! An OTLP receiver on loopback, which takes gRPC and HTTP on one port.

use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest as Export, ExportTraceServiceResponse as Receipt,
};
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use tokio::runtime::Runtime;
use tonic::service::Routes;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Request, Response, Status};

pub struct Collector {
    pub url: String,
    inbox: Inbox,
    _runtime: Runtime,
}

#[derive(Clone, Debug)]
pub struct Received {
    pub service: String,
    pub span: Span,
}

#[derive(Clone, Default)]
struct Inbox(Arc<Mutex<Vec<Received>>>);

impl Collector {
    pub fn start() -> Self {
        let (runtime, inbox) = (Runtime::new().unwrap(), Inbox::default());
        let _context = runtime.enter();
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let url = format!("http://{}", incoming.local_addr().unwrap());
        let for_http = inbox.clone();
        let receive = move |body: Bytes| async move { for_http.add(Export::decode(body).unwrap()) };
        let http = axum::Router::new().route("/v1/traces", axum::routing::post(receive));
        let routes = Routes::from(http).add_service(TraceServiceServer::new(inbox.clone()));
        let server = Server::builder().accept_http1(true).add_routes(routes);
        runtime.spawn(server.serve_with_incoming(incoming));
        Self { url, inbox, _runtime: runtime }
    }

    pub fn received(&self) -> Vec<Received> {
        self.inbox.0.lock().unwrap().clone()
    }
}

impl Inbox {
    fn add(&self, export: Export) {
        for batch in export.resource_spans {
            let service = attribute(&batch.resource.unwrap().attributes, "service.name");
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
            let spans = spans.map(|span| Received { service: service.clone(), span });
            self.0.lock().unwrap().extend(spans);
        }
    }
}

#[tonic::async_trait]
impl TraceService for Inbox {
    async fn export(&self, request: Request<Export>) -> Result<Response<Receipt>, Status> {
        self.add(request.into_inner());
        Ok(Response::new(Receipt::default()))
    }
}

#[track_caller]
pub fn attribute(attributes: &[KeyValue], key: &str) -> String {
    let pair = attributes.iter().find(|pair| pair.key == key);
    match pair.and_then(|pair| pair.value.clone()?.value) {
        Some(Value::StringValue(text)) => text,
        Some(Value::IntValue(number)) => number.to_string(),
        other => panic!("{key} is {other:?}"),
    }
}
