//! The rate limiter in an actix-web app.

use std::time::Duration;

use actix_redis_sentinel::coordination::RateLimiter;
use actix_web::{
    App,
    http::header::RETRY_AFTER,
    test::{TestRequest, call_service, init_service},
    web,
};

use crate::support::standalone::Standalone;

#[actix_rt::test]
async fn denied_and_failed_requests_do_not_reach_the_handler() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let limiter = RateLimiter::new(&client, "api", 1, Duration::from_secs(600));
    let middleware = limiter.into_middleware(|request| request.peer_addr().map(|peer| peer.ip()));
    let app =
        init_service(App::new().wrap(middleware).default_service(web::to(async || "ok"))).await;
    let send_request = async |peer: Option<&str>| {
        let mut request = TestRequest::get();
        if let Some(peer) = peer {
            request = request.peer_addr(peer.parse().unwrap());
        }
        let response = call_service(&app, request.to_request()).await;
        let retry_after = response.headers().get(RETRY_AFTER);
        (response.status().as_u16(), retry_after.map(|it| it.to_str().unwrap().parse().unwrap()))
    };

    for peer in [Some("192.0.2.1:1"), Some("192.0.2.2:1"), None] {
        assert_eq!(send_request(peer).await, (200, None::<u64>));
    }
    for peer in [Some("192.0.2.1:2"), Some("[::ffff:192.0.2.2]:1"), None] {
        let response = send_request(peer).await;
        assert!(matches!(response, (429, Some(540..=600))), "{response:?}");
    }
    client.shutdown().await;
    assert_eq!(send_request(Some("192.0.2.3:1")).await.0, 503);
}
