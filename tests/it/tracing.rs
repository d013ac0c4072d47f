//! The `tracing` feature: one span per call.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    mem,
    sync::{Arc, Mutex},
};

use actix_redis_sentinel::{
    Options, Read, Role, Write,
    redis::{AsyncCommands, Cmd, Commands, pipe},
};
use tracing::{
    Instrument, Subscriber,
    field::Field,
    info_span,
    span::{Attributes, Id, Record},
};
use tracing_subscriber::{
    Layer,
    layer::{Context, SubscriberExt},
    registry::LookupSpan,
};

use crate::support::{
    nodes::wait_for_blocked_clients,
    standalone::{Standalone, build_write},
    subprocess::run_in_subprocess,
    wait_until,
};

/// A span's fields, and its parent's name as `parent`.
type Fields = BTreeMap<&'static str, String>;

/// Collects the client's spans as they close.
#[derive(Clone, Default)]
struct ClosedSpans(Arc<Mutex<Vec<Fields>>>);

impl ClosedSpans {
    fn install_globally() -> Self {
        let spans = Self::default();
        let subscriber = tracing_subscriber::registry().with(spans.clone());
        tracing::subscriber::set_global_default(subscriber).unwrap();
        spans
    }

    fn count_spans(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    /// Asserts that exactly one span has closed, and returns the values of `names` in it.
    #[track_caller]
    fn take_fields<const N: usize>(&self, names: [&str; N]) -> [String; N] {
        let [fields] = <[_; 1]>::try_from(mem::take(&mut *self.0.lock().unwrap())).unwrap();
        assert!(!format!("{fields:?}").to_lowercase().contains("secret"), "{fields:?}");
        names.map(|name| fields.get(name).cloned().unwrap_or_default())
    }
}

fn build_visitor(fields: &mut Fields) -> impl FnMut(&Field, &dyn Debug) {
    |field, value| drop(fields.insert(field.name(), format!("{value:?}").replace('"', "")))
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for ClosedSpans {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let span = context.span(id).unwrap();
        let mut fields = Fields::from_iter(span.parent().map(|it| ("parent", it.name().into())));
        attributes.record(&mut build_visitor(&mut fields));
        span.extensions_mut().insert(fields);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        let span = context.span(id).unwrap();
        values.record(&mut build_visitor(span.extensions_mut().get_mut().unwrap()));
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        let span = context.span(&id).unwrap();
        if span.metadata().target() == "actix_redis_sentinel" {
            self.0.lock().unwrap().extend(span.extensions_mut().remove::<Fields>());
        }
    }
}

#[test]
fn every_interface_gives_one_child_span_with_database_attributes() {
    run_in_subprocess(async || {
        let server = Standalone::start();
        let mut client = server.connect_client().await;
        let spans = ClosedSpans::install_globally();
        let assert_span = |operation: &str| {
            let names = ["parent", "otel.kind", "db.system.name", "db.namespace", "error.type"];
            let fields = spans.0.lock().unwrap()[0].clone();
            assert_eq!(spans.take_fields(names), ["handler", "client", "redis", "0", ""]);
            assert_eq!([&fields["otel.name"], &fields["db.operation.name"]], [operation; 2]);
            let node = format!("{}:{}", fields["server.address"], fields["server.port"]);
            assert_eq!(node, server.node.to_string());
        };
        let handler = async {
            client.send::<()>(build_write("SET secret secret")).await.unwrap();
            assert_span("SET");
            client.send::<()>(Read::new(Cmd::get("secret"))).await.unwrap();
            assert_span("GET");
            client.addr().send(build_write("DEL secret")).await.unwrap().unwrap();
            assert_span("DEL");
            client.addr().send(Read::new(Cmd::ttl("secret"))).await.unwrap().unwrap();
            assert_span("TTL");
            client.do_send(build_write("UNLINK secret"));
            wait_until("the span", async || spans.count_spans() > 0).await;
            assert_span("UNLINK");
            let () = client.exists("secret").await.unwrap();
            assert_span("EXISTS");
            let () = client.lease(Role::Master).await.unwrap().strlen("secret").await.unwrap();
            assert_span("STRLEN");
            let () = client.blocking().master().unwrap().llen("secret").unwrap();
            assert_span("LLEN");

            server.proxy.cut_after_request("INCR");
            let write = build_write("INCR secret").with(Options::new().idempotency_key("secret"));
            client.send::<()>(write).await.unwrap();
            assert_span("INCR");
        };
        handler.instrument(info_span!("handler")).await;
    });
}

#[test]
fn a_span_describes_a_batch_or_an_error_without_its_data() {
    run_in_subprocess(async || {
        let server = Standalone::start();
        let client = server.connect_client().await;
        let spans = ClosedSpans::install_globally();
        let mut pipeline = pipe();
        pipeline.set("secret", "secret").get("secret");
        let script = Cmd::new().arg(("EVAL", "return {err = 'SECRET text'}", 0)).take();
        for (write, expected) in [
            (Write::new(&pipeline), ["PIPELINE", "2", "", "", ""]),
            (Write::new(pipeline.atomic()), ["MULTI", "2", "", "", ""]),
            (build_write("LPOP secret"), ["LPOP", "", "ERROR", "WRONGTYPE", "WRONGTYPE"]),
            (build_write("secret"), ["", "", "ERROR", "ERR", "ERR"]),
            (Write::new(script), ["EVAL", "", "ERROR", "Server", ""]),
            (build_write("WATCH secret"), ["WATCH", "", "ERROR", "Unsupported", ""]),
        ] {
            drop(client.send::<()>(write).await);
            let actual = spans.take_fields([
                "db.operation.name",
                "db.operation.batch.size",
                "otel.status_code",
                "error.type",
                "db.response.status_code",
            ]);
            assert_eq!(actual, expected);
        }
    });
}

#[test]
fn a_span_ends_when_its_call_completes_or_is_cancelled() {
    run_in_subprocess(async || {
        let server = Standalone::start();
        let client = server.connect_client().await;
        let spans = ClosedSpans::install_globally();
        for is_cancelled in [false, true] {
            let mut reply = Some(client.send::<()>(build_write("BLPOP list 0")));
            wait_for_blocked_clients(&server.lab, &server.node, 1).await;
            assert_eq!(spans.count_spans(), 0);
            if reply.take_if(|_| is_cancelled).is_none() {
                server.run_command::<()>("RPUSH list entry");
            }
            wait_until("the span", async || spans.count_spans() > 0).await;
            assert_eq!(spans.take_fields(["db.operation.name"]), ["BLPOP"]);
        }
    });
}
