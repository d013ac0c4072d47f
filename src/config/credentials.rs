//! Usernames, and the sources of passwords.

use std::{
    fmt,
    panic::AssertUnwindSafe,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures_util::{FutureExt, future::BoxFuture};

use super::{BYTE_ORDER_MARK, build_config_error, strip_quotes};
use crate::error::{Error, ErrorKind};

/// A password, and an optional username, from a [`Config::credentials`](crate::Config::credentials)
/// callback.
#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    pub(crate) username: Option<String>,
    pub(crate) password: String,
}

impl Credentials {
    /// An ACL user and its password.
    pub fn new(username: impl Into<String>, password: impl Into<String>) -> Self {
        Self { username: Some(username.into()), password: password.into() }
    }

    /// A password for the configured user, or else for `default`.
    pub fn password(password: impl Into<String>) -> Self {
        Self { username: None, password: password.into() }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

/// The credentials for either the sentinels or the data nodes.
#[derive(Clone, Default)]
pub(crate) struct Login {
    pub(super) username: Option<String>,
    pub(super) password: Option<Password>,
}

#[derive(Clone)]
pub(super) enum Password {
    Fixed(String),
    File(PathBuf),
    Callback(Arc<dyn Fn() -> BoxFuture<'static, Result<Credentials, String>> + Send + Sync>),
}

impl Login {
    pub(super) fn is_set(&self) -> bool {
        self.username.is_some() || self.password.is_some()
    }

    /// The current credentials, or `None` to skip authentication.
    pub(crate) async fn load_credentials(&self) -> Result<Option<Credentials>, Error> {
        let Credentials { username, password } = match &self.password {
            None if self.username.is_none() => return Ok(None),
            // An ACL user with `nopass` takes any password.
            None => Credentials::password(""),
            Some(Password::Fixed(password)) => Credentials::password(password),
            Some(Password::File(path)) => Credentials::password(read_password(path).await?),
            Some(Password::Callback(fetch)) => {
                let fetched = AssertUnwindSafe(async { fetch().await }).catch_unwind().await;
                // An outage of a secret store is transient, so this is not `Auth`.
                fetched.unwrap_or_else(|_| Err("it panicked".into())).map_err(|cause| {
                    let cause = format!("the credentials callback failed: {cause}");
                    Error::new(ErrorKind::ConnectionLost, cause)
                })?
            }
        };
        Ok(Some(Credentials { username: username.or_else(|| self.username.clone()), password }))
    }

    /// Advice for `credentials` that a server rejected, if they came from a file or a callback.
    pub(crate) fn diagnose_rejection(&self, credentials: &Credentials) -> Option<String> {
        match self.password.as_ref()? {
            Password::Fixed(_) => None,
            Password::Callback(_) => Some("check what the credentials callback returns".into()),
            Password::File(path) => Some(match find_format_error(&credentials.password) {
                Some(reason) => format!("the password file {path:?} {reason}"),
                None => format!("check the username, and the password in the file {path:?}"),
            }),
        }
    }
}

/// Each of these is also a valid password, so it is sent unchanged and reported only if rejected.
fn find_format_error(password: &str) -> Option<&'static str> {
    if password.trim_start_matches(BYTE_ORDER_MARK).trim().is_empty() {
        Some("is empty")
    } else if password.starts_with(BYTE_ORDER_MARK) {
        Some("starts with a byte order mark: save it as UTF-8 without one")
    } else if password.contains('\n') {
        Some("has more than one line: it must contain only the password")
    } else if password.trim() != password {
        Some("has a leading or trailing space, which is sent as part of the password")
    } else if strip_quotes(password).is_some() {
        Some("has quotes around its contents, which are sent as part of the password")
    } else {
        None
    }
}

async fn read_password(path: &Path) -> Result<String, Error> {
    let text = tokio::fs::read_to_string(path).await.map_err(|error| {
        build_config_error(format!("cannot read the password file {path:?}: {error}"))
            .with_source(error)
    })?;
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}

impl Password {
    /// An empty password is none, as when a template fills in an unset variable.
    pub(super) fn from_text(password: String) -> Option<Self> {
        (!password.is_empty()).then_some(Self::Fixed(password))
    }

    pub(super) fn from_callback<F, E>(fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: fmt::Display,
    {
        Self::Callback(Arc::new(move || {
            fetch().map(|fetched| fetched.map_err(|error| error.to_string())).boxed()
        }))
    }
}

/// Also hides the username, which is the password in a mistyped `password:@host`.
impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let username = self.username.as_ref().map(|_| format_args!("<hidden>"));
        f.debug_struct("Login")
            .field("username", &username)
            .field("password", &self.password)
            .finish()
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(_) => f.write_str("<hidden>"),
            Self::File(path) => f.debug_tuple("File").field(path).finish(),
            Self::Callback(_) => f.write_str("<callback>"),
        }
    }
}
