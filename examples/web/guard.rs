//! Rejects cross-site requests. Binding to loopback is not enough: other sites' scripts run in your
//! browser.

use actix_web::{
    Error,
    body::MessageBody,
    dev::{ServiceRequest, ServiceResponse},
    error::ErrorForbidden,
    http::{
        header::{self, HeaderValue},
        uri::Authority,
    },
    middleware::Next,
};

const CONTENT_POLICY: &str = "default-src 'self'; img-src data:; frame-ancestors 'none'";

pub(crate) async fn reject_cross_site(
    request: ServiceRequest,
    next: Next<impl MessageBody>,
) -> Result<ServiceResponse<impl MessageBody>, Error> {
    let get_header =
        |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    // With DNS rebinding, a site can resolve its own name to 127.0.0.1 and count as same-origin.
    let Some(host) = get_header("host").filter(|host| is_loopback(host)) else {
        return Err(ErrorForbidden("The demo answers only as localhost or 127.0.0.1.\n"));
    };
    let is_cross_site = get_header("origin")
        .is_some_and(|it| it.strip_prefix("http://") != Some(host))
        || get_header("sec-fetch-site").is_some_and(|it| !matches!(it, "same-origin" | "none"));
    if is_cross_site && !request.method().is_safe() {
        return Err(ErrorForbidden("The demo refuses cross-site requests.\n"));
    }

    let mut response = next.call(request).await?;
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    Ok(response)
}

fn is_loopback(host: &str) -> bool {
    let names = ["127.0.0.1", "localhost", "[::1]"];
    let host = host.parse::<Authority>();
    host.is_ok_and(|host| names.iter().any(|name| host.host().eq_ignore_ascii_case(name)))
}
