//! `PUT` and `GET /kv/{key}`: all that an app needs to do to survive a failover.

use actix_redis_sentinel::{Client, Error, Read, Write, redis::Cmd};
use actix_web::{
    HttpRequest, HttpResponse,
    http::header::ContentType,
    web::{self, Bytes, PayloadConfig, ServiceConfig},
};
use percent_encoding::percent_decode_str;

const MAX_VALUE_BYTES: usize = 16 << 20;

pub(crate) fn configure_routes(routes: &mut ServiceConfig) {
    let resource = web::resource("/kv/{key}").app_data(PayloadConfig::new(MAX_VALUE_BYTES));
    routes.service(resource.put(put_value).get(get_value));
}

async fn put_value(
    redis: Client,
    request: HttpRequest,
    value: Bytes,
) -> Result<HttpResponse, Error> {
    redis.send::<()>(Write::new(Cmd::set(decode_key(&request), &*value))).await?;
    Ok(HttpResponse::NoContent().finish())
}

async fn get_value(redis: Client, request: HttpRequest) -> Result<Option<HttpResponse>, Error> {
    let value: Option<Vec<u8>> = redis.send(Read::new(Cmd::get(decode_key(&request)))).await?;
    Ok(value.map(|value| HttpResponse::Ok().insert_header(ContentType::plaintext()).body(value)))
}

/// Keys are bytes. `web::Path` would merge those that are not UTF-8.
fn decode_key(request: &HttpRequest) -> Vec<u8> {
    percent_decode_str(request.uri().path().rsplit('/').next().unwrap_or_default()).collect()
}
