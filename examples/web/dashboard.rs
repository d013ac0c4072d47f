//! The page, and what it polls: `/state` and `/metrics`.

use std::{
    collections::{HashMap, VecDeque},
    sync::Mutex,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use actix_redis_sentinel::{Client, Event, testing::Lab};
use actix_web::{
    HttpResponse, Responder, rt,
    web::{self, Data, Json, ServiceConfig},
};
use futures_util::StreamExt;
use metrics_exporter_prometheus::PrometheusHandle;
use serde::Serialize;
use serde_json::json;

use crate::load::Load;

const MAX_EVENT_COUNT: usize = 100;

const FILES: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("page.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page.js")),
];

pub(crate) struct Dashboard {
    load: Load,
    metrics: PrometheusHandle,
    /// The newest first.
    events: Mutex<VecDeque<TimedEvent>>,
}

#[derive(Serialize)]
struct TimedEvent {
    unix_ms: u128,
    #[serde(flatten)]
    event: Event,
}

impl Dashboard {
    pub(crate) fn start(client: &Client, load: Load, metrics: PrometheusHandle) -> Data<Self> {
        rt::spawn(run_metrics_upkeep(metrics.clone()));
        let dashboard = Data::new(Self { load, metrics, events: Mutex::default() });
        let listener = dashboard.clone();
        rt::spawn(client.events().map(move |event| listener.record_event(event)).collect::<()>());
        dashboard
    }

    fn record_event(&self, event: Event) {
        let unix_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        let mut events = self.events.lock().unwrap();
        events.push_front(TimedEvent { unix_ms, event });
        events.truncate(MAX_EVENT_COUNT);
    }
}

/// The recorder keeps every latency sample until a scrape or an upkeep run.
async fn run_metrics_upkeep(metrics: PrometheusHandle) {
    loop {
        rt::time::sleep(Duration::from_secs(5)).await;
        metrics.run_upkeep();
    }
}

pub(crate) fn configure_routes(routes: &mut ServiceConfig) {
    routes
        .route("/state", web::get().to(get_state))
        .route("/metrics", web::get().to(render_metrics));
    for (path, content_type, text) in FILES {
        let file = move || async move { HttpResponse::Ok().content_type(content_type).body(text) };
        routes.route(path, web::get().to(file));
    }
}

async fn get_state(
    redis: Client,
    dashboard: Data<Dashboard>,
    lab: Option<Data<Lab>>,
) -> impl Responder {
    Json(json!({
        "health": redis.health(),
        "topology": *redis.topology(),
        "counts": dashboard.load.poll_counts(),
        "events": *dashboard.events.lock().unwrap(),
        "lab": lab.map(|lab| get_process_states(&lab)),
    }))
}

/// The actual state of each server process, which the client can only infer.
fn get_process_states(lab: &Lab) -> HashMap<String, String> {
    let servers = lab.nodes().into_iter().chain(lab.sentinels());
    let states = servers.filter_map(|server| Some((server.to_string(), lab.state(&server).ok()?)));
    states.map(|(server, state)| (server, format!("{state:?}").to_lowercase())).collect()
}

async fn render_metrics(dashboard: Data<Dashboard>) -> HttpResponse {
    HttpResponse::Ok().content_type("text/plain; version=0.0.4").body(dashboard.metrics.render())
}
