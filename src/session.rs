//! A store for [`actix_session`], interchangeable with that crate's own `RedisSessionStore`.
//!
//! ```no_run
//! use actix_redis_sentinel::session::Store;
//! use actix_session::SessionMiddleware;
//! use actix_web::{App, cookie::Key};
//!
//! # let (client, secret): (actix_redis_sentinel::Client, Key) = unimplemented!();
//! let store = Store::new(client).cache_keygen(|key| format!("session:{key}"));
//! let app = App::new().wrap(SessionMiddleware::new(store, secret));
//! ```

use std::{fmt, sync::Arc};

use actix_session::storage::{
    LoadError, SaveError, SessionKey, SessionStore, UpdateError, generate_session_key,
};
use actix_web::cookie::time::Duration;
use anyhow::{Context, bail, ensure};
use redis::Cmd;
use serde_json::{Map, Value};

use crate::{
    client::Client,
    config::{Options, ReadFrom},
    error::{Error, ErrorKind},
    message::{Read, Write},
};

type State = Map<String, Value>;

/// The `"v"` of a stored session.
const FORMAT_VERSION: u64 = 1;

/// Keeps sessions on the master, so that every process sees a login or a logout at once.
///
/// The handle's `timeout` and `durability` apply: see [`Client::with`].
#[derive(Clone)]
#[must_use]
pub struct Store {
    client: Client,
    cache_keygen: Arc<dyn Fn(&str) -> String + Send + Sync>,
    session_keygen: Arc<dyn Fn() -> SessionKey + Send + Sync>,
}

impl Store {
    /// A store with the defaults of `RedisSessionStore`.
    pub fn new(client: Client) -> Self {
        Self {
            // Replacing, renewing and deleting a session are idempotent. Creating one is not.
            client: client
                .with(Options::new().read_from(ReadFrom::Master).cache(false).idempotent(true)),
            cache_keygen: Arc::new(str::to_owned),
            session_keygen: Arc::new(generate_session_key),
        }
    }

    /// Maps a session key to its Redis key, as for a prefix. By default they are the same.
    pub fn cache_keygen(self, keygen: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        Self { cache_keygen: Arc::new(keygen), ..self }
    }

    /// Makes the keys of new sessions, which must be unguessable. The default is 64 random letters
    /// and digits.
    pub fn session_keygen(self, keygen: impl Fn() -> SessionKey + Send + Sync + 'static) -> Self {
        Self { session_keygen: Arc::new(keygen), ..self }
    }

    fn build_redis_key(&self, key: &SessionKey) -> String {
        (self.cache_keygen)(key.as_ref())
    }

    fn build_set(&self, key: &SessionKey, stored: &str, condition: &str, ttl: &Duration) -> Write {
        let mut command = Cmd::set(self.build_redis_key(key), stored);
        Write::new(command.arg(condition).arg("EX").arg(ttl.whole_seconds()))
    }

    /// A resent `SET NX` cannot distinguish its own first attempt from a key collision, so after a
    /// disconnect this retries with a new key. The first key is never returned, and expires.
    async fn create_session(&self, stored: &str, ttl: &Duration) -> anyhow::Result<SessionKey> {
        let created = match self.try_create_session(stored, ttl).await {
            Err(error) if error.kind() == ErrorKind::ConnectionLost => {
                self.try_create_session(stored, ttl).await
            }
            result => result,
        };
        created?.context("a new session's key is in use: check the store's keygen functions")
    }

    async fn try_create_session(
        &self,
        stored: &str,
        ttl: &Duration,
    ) -> Result<Option<SessionKey>, Error> {
        let key = (self.session_keygen)();
        let write = self.build_set(&key, stored, "NX", ttl).with(Options::new().idempotent(false));
        Ok(self.client.send::<bool>(write).await?.then_some(key))
    }
}

impl SessionStore for Store {
    async fn load(&self, key: &SessionKey) -> Result<Option<State>, LoadError> {
        let stored =
            self.client.send::<Option<Vec<u8>>>(Read::new(Cmd::get(self.build_redis_key(key))));
        let stored = stored.await.map_err(|error| LoadError::Other(error.into()))?;
        stored.as_deref().map(decode_state).transpose().map_err(LoadError::Deserialization)
    }

    async fn save(&self, state: State, ttl: &Duration) -> Result<SessionKey, SaveError> {
        self.create_session(&encode_state(state), ttl).await.map_err(SaveError::Other)
    }

    async fn update(
        &self,
        key: SessionKey,
        state: State,
        ttl: &Duration,
    ) -> Result<SessionKey, UpdateError> {
        let stored = encode_state(state);
        match self.client.send(self.build_set(&key, &stored, "XX", ttl)).await {
            Ok(true) => Ok(key),
            // The session expired or was deleted after it was loaded, so its key must not be
            // reused.
            Ok(false) => self.create_session(&stored, ttl).await.map_err(UpdateError::Other),
            Err(error) => Err(UpdateError::Other(error.into())),
        }
    }

    async fn update_ttl(&self, key: &SessionKey, ttl: &Duration) -> anyhow::Result<()> {
        let expire = Cmd::expire(self.build_redis_key(key), ttl.whole_seconds());
        Ok(self.client.send(Write::new(expire)).await?)
    }

    async fn delete(&self, key: &SessionKey) -> anyhow::Result<()> {
        Ok(self.client.send(Write::new(Cmd::del(self.build_redis_key(key)))).await?)
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("client", &self.client).finish_non_exhaustive()
    }
}

fn encode_state(state: State) -> String {
    format!(r#"{{"v":{FORMAT_VERSION},"state":{}}}"#, Value::Object(state))
}

/// Parses to [`Value`]s only: serde's errors for any other type quote the input.
fn decode_state(stored: &[u8]) -> anyhow::Result<State> {
    let Value::Object(mut fields) = serde_json::from_slice(stored)? else {
        bail!("the stored session is not a JSON object");
    };
    if let Some(version) = fields.get("v").and_then(Value::as_number).map(|v| v.as_u64())
        && let Some(Value::Object(state)) = fields.get_mut("state")
    {
        ensure!(
            version == Some(FORMAT_VERSION),
            "the stored session has an unknown format version"
        );
        return Ok(std::mem::take(state));
    }
    // Up to 0.11, actix-session stored the bare state, with each value as a string of JSON.
    if fields.values().all(Value::is_string) {
        for value in fields.values_mut() {
            *value = serde_json::from_str(value.as_str().unwrap_or_default())?;
        }
    }
    Ok(fields)
}
