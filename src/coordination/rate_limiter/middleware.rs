//! The rate limiter as actix-web middleware.

use std::{
    fmt,
    future::{Ready, ready},
    net::IpAddr,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use actix_web::{
    HttpResponse,
    body::EitherBody,
    dev::{Service, ServiceRequest, ServiceResponse, Transform, forward_ready},
    http::header::{ContentType, RETRY_AFTER},
};
use futures_util::future::LocalBoxFuture;

use super::RateLimiter;

impl RateLimiter {
    /// Converts the limiter into middleware that checks the key that `key_fn` returns.
    ///
    /// A denied request gets 429 with `Retry-After`. If the check fails, the request gets the
    /// [`Error`](crate::Error)'s response. The handler runs in neither case.
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # use actix_redis_sentinel::{Client, coordination::RateLimiter};
    /// # let client: Client = unimplemented!();
    /// let limiter = RateLimiter::new(&client, "api", 100, Duration::from_secs(60));
    /// let app = actix_web::App::new()
    ///     .wrap(limiter.into_middleware(|request| request.peer_addr().map(|peer| peer.ip())));
    /// ```
    pub fn into_middleware<F, K>(self, key_fn: F) -> RateLimitMiddleware<F>
    where
        F: Fn(&ServiceRequest) -> K,
        K: RateLimitKey,
    {
        RateLimitMiddleware { limiter: self, key_fn: Arc::new(key_fn) }
    }
}

/// What the key function of [`RateLimiter::into_middleware`] can return.
pub trait RateLimitKey {
    /// Converts to the key for [`RateLimiter::check_key`].
    fn into_key(self) -> Vec<u8>;
}

impl RateLimitKey for Vec<u8> {
    fn into_key(self) -> Vec<u8> {
        self
    }
}

impl RateLimitKey for String {
    fn into_key(self) -> Vec<u8> {
        self.into()
    }
}

impl RateLimitKey for &str {
    fn into_key(self) -> Vec<u8> {
        self.into()
    }
}

/// The address as text. An IPv4-mapped IPv6 address has the key of its IPv4 address.
impl RateLimitKey for IpAddr {
    fn into_key(self) -> Vec<u8> {
        self.to_canonical().to_string().into()
    }
}

/// All requests with `None` share the empty key, so omitting a header cannot bypass the limit.
impl<K: RateLimitKey> RateLimitKey for Option<K> {
    fn into_key(self) -> Vec<u8> {
        self.map(K::into_key).unwrap_or_default()
    }
}

/// The middleware that [`RateLimiter::into_middleware`] returns. Pass it to `wrap`.
pub struct RateLimitMiddleware<F> {
    limiter: RateLimiter,
    key_fn: Arc<F>,
}

impl<F> Clone for RateLimitMiddleware<F> {
    fn clone(&self) -> Self {
        Self { limiter: self.limiter.clone(), key_fn: Arc::clone(&self.key_fn) }
    }
}

impl<F> fmt::Debug for RateLimitMiddleware<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitMiddleware")
            .field("limiter", &self.limiter)
            .finish_non_exhaustive()
    }
}

impl<S, B, F, K> Transform<S, ServiceRequest> for RateLimitMiddleware<F>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = actix_web::Error> + 'static,
    F: Fn(&ServiceRequest) -> K,
    K: RateLimitKey,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = actix_web::Error;
    type Transform = RateLimitService<S, F>;
    type InitError = ();
    type Future = Ready<Result<Self::Transform, ()>>;

    fn new_transform(&self, service: S) -> Self::Future {
        ready(Ok(RateLimitService { service: Rc::new(service), middleware: self.clone() }))
    }
}

/// A service wrapped in [`RateLimitMiddleware`]. actix-web creates one for each worker.
#[derive(Debug)]
pub struct RateLimitService<S, F> {
    service: Rc<S>,
    middleware: RateLimitMiddleware<F>,
}

impl<S, B, F, K> Service<ServiceRequest> for RateLimitService<S, F>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = actix_web::Error> + 'static,
    F: Fn(&ServiceRequest) -> K,
    K: RateLimitKey,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = actix_web::Error;
    type Future = LocalBoxFuture<'static, Result<Self::Response, Self::Error>>;

    forward_ready!(service);

    fn call(&self, request: ServiceRequest) -> Self::Future {
        let key = (self.middleware.key_fn)(&request).into_key();
        let (limiter, service) = (self.middleware.limiter.clone(), Rc::clone(&self.service));
        Box::pin(async move {
            let response = match limiter.check_key(key).await {
                Ok(decision) if decision.is_allowed() => {
                    return Ok(service.call(request).await?.map_into_left_body());
                }
                Ok(decision) => create_denied_response(decision.retry_after()),
                Err(error) => HttpResponse::from_error(error),
            };
            Ok(request.into_response(response).map_into_right_body())
        })
    }
}

/// `Retry-After` is in whole seconds, rounded up so that a client that obeys it is not early.
fn create_denied_response(retry_after: Duration) -> HttpResponse {
    let seconds = retry_after.as_secs() + u64::from(retry_after.subsec_nanos() > 0);
    HttpResponse::TooManyRequests()
        .insert_header((RETRY_AFTER, seconds))
        .insert_header(ContentType::plaintext())
        .body("Too Many Requests")
}
