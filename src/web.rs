//! For actix-web: [`Client`] as an extractor, [`Error`] as a response, and a readiness probe.
//!
//! ```no_run
//! use actix_redis_sentinel::{Client, Error, Write, redis::Cmd, web::health};
//! use actix_web::{App, web};
//!
//! async fn count(redis: Client) -> Result<String, Error> {
//!     redis.send(Write::new(Cmd::incr("hits", 1))).await
//! }
//!
//! # let client: Client = unimplemented!();
//! let app = App::new()
//!     .app_data(client.clone())
//!     .route("/hits", web::post().to(count))
//!     .route("/ready", web::get().to(health));
//! ```

use std::future::{Ready, ready};

use actix_web::{
    FromRequest, HttpRequest, HttpResponse, ResponseError,
    dev::Payload,
    error::InternalError,
    http::{
        StatusCode,
        header::{CacheControl, CacheDirective, ContentType, RETRY_AFTER},
    },
    web::Data,
};

use crate::{
    client::Client,
    error::{Error, ErrorKind},
    snapshot::Health,
};

/// A failover takes about this long, and the call has already waited for its own timeout.
const RETRY_AFTER_SECONDS: u32 = 1;

const MISSING_CLIENT_MESSAGE: &str = "a handler takes a Redis `Client`, but the app has none: \
                         add `.app_data(client.clone())` to the `App`";

/// A readiness probe: 200 while calls can be expected to succeed, and 503 otherwise. Without a
/// master, it stays 200 while replicas serve reads and either a failover is in progress or the
/// master was reachable within `timeout`. It sends nothing to Redis.
///
/// The body is `{"status":"ready"}`, or `"degraded"` or `"down"`. The reason names servers, so it
/// is left to [`Client::health`] and the log.
pub async fn health(client: Client) -> HttpResponse {
    let (status, body) = match client.health() {
        Health::Ready => (StatusCode::OK, r#"{"status":"ready"}"#),
        Health::Degraded(_) => (StatusCode::OK, r#"{"status":"degraded"}"#),
        Health::Down(_) => (StatusCode::SERVICE_UNAVAILABLE, r#"{"status":"down"}"#),
    };
    HttpResponse::build(status)
        .insert_header(ContentType::json())
        .insert_header(CacheControl(vec![CacheDirective::NoStore]))
        .body(body)
}

/// Takes the app's `Client`, or else its `web::Data<Client>`. With neither, the request fails with
/// 500 and the log says what to add.
impl FromRequest for Client {
    type Error = actix_web::Error;
    type Future = Ready<Result<Self, Self::Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let wrapped = || request.app_data::<Data<Self>>().map(Data::get_ref);
        ready(request.app_data::<Self>().or_else(wrapped).cloned().ok_or_else(|| {
            log::error!("{MISSING_CLIENT_MESSAGE}");
            InternalError::from_response(
                MISSING_CLIENT_MESSAGE,
                build_status_response(StatusCode::INTERNAL_SERVER_ERROR),
            )
            .into()
        }))
    }
}

/// 503 with `Retry-After` when a retry is safe and may help, 504 when the outcome is unknown, 422
/// for a reused idempotency key, and otherwise 500. The body is only the name of the status.
impl ResponseError for Error {
    fn status_code(&self) -> StatusCode {
        use ErrorKind::*;
        match (self.kind(), self.may_have_executed()) {
            (Server, false) if self.is_transient() => StatusCode::SERVICE_UNAVAILABLE,
            (IdempotencyConflict, _) => StatusCode::UNPROCESSABLE_ENTITY,
            // Either the server replied or the request is invalid, so the outcome is known.
            (Server | Conversion | Unsupported, _) => StatusCode::INTERNAL_SERVER_ERROR,
            (_, true) | (NotReplicated, _) => StatusCode::GATEWAY_TIMEOUT,
            (SentinelsUnreachable | Timeout | ConnectionLost | Overloaded | Closed, false) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            (Config | UnknownMaster | Auth | Tls | Protocol, false) => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
        }
    }

    fn error_response(&self) -> HttpResponse {
        let status = self.status_code();
        // The body hides the cause. Outages and configuration errors are already logged once.
        if status == StatusCode::INTERNAL_SERVER_ERROR && !self.kind().is_misconfiguration() {
            log::error!("a handler's Redis call failed: {self}");
        }
        build_status_response(status)
    }
}

/// A response whose body is only the reason phrase of `status`.
fn build_status_response(status: StatusCode) -> HttpResponse {
    let mut response = HttpResponse::build(status);
    if status == StatusCode::SERVICE_UNAVAILABLE {
        response.insert_header((RETRY_AFTER, RETRY_AFTER_SECONDS));
    }
    response
        .insert_header(ContentType::plaintext())
        .body(status.canonical_reason().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_has_a_status_for_a_known_and_an_unknown_outcome() {
        use ErrorKind::*;
        let cases: [(&[ErrorKind], _); 5] = [
            (&[SentinelsUnreachable, Timeout, ConnectionLost, Overloaded, Closed], [503, 504]),
            (&[Config, UnknownMaster, Auth, Tls, Protocol], [500, 504]),
            (&[Server, Conversion, Unsupported], [500, 500]),
            (&[NotReplicated], [504, 504]),
            (&[IdempotencyConflict], [422, 422]),
        ];
        for (kinds, expected) in cases {
            for &kind in kinds {
                let status = |may_have_executed| {
                    Error::new(kind, "")
                        .with_may_have_executed(may_have_executed)
                        .status_code()
                        .as_u16()
                };
                assert_eq!([false, true].map(status), expected, "{kind:?}");
            }
        }
    }
}
