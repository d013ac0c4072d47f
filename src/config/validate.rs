//! Rejects invalid values before any connection attempt.

use std::{ops::RangeInclusive, time::Duration};

use super::{Config, Deployment, Durability, URL_FORM, build_config_error};
use crate::error::Error;

/// Above any real use, and far below what would overflow an `Instant`.
const MAX_DURATION: Duration = Duration::from_secs(30 * 24 * 60 * 60);
const MAX_POOL_SIZE: u32 = 65_535;
const MAX_PENDING_BYTES: u64 = 1 << 40;
const CACHE_SIZE_RANGE: RangeInclusive<u64> = 64 << 10..=64 << 30;

impl Config {
    /// Reports the first error that can be detected without a server.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        self.check_values()?;
        self.tls.validate()
    }

    /// The checks that read no file, and that no later builder call is expected to satisfy.
    pub(super) fn check_values(&self) -> Result<(), Error> {
        if let Some(builder_error) = &self.builder_error {
            return Err(builder_error.clone());
        }
        self.check_deployment()?;
        for (option, duration) in [
            ("timeout", self.timeout),
            ("connect_timeout", self.connect_timeout),
            ("sentinel_retry", self.sentinel_retry),
            ("pool_idle_timeout", self.pool_idle_timeout),
            ("max_lag", self.max_lag),
            ("cache_ttl", self.cache_ttl.unwrap_or(MAX_DURATION)),
        ] {
            if !(Duration::from_millis(1)..=MAX_DURATION).contains(&duration) {
                return Err(build_config_error(format!("`{option}` must be from 1ms to 30 days")));
            }
        }
        if !(1..=MAX_POOL_SIZE).contains(&self.pool_size) {
            return Err(build_config_error(format!(
                "`pool_size` must be from 1 to {MAX_POOL_SIZE}"
            )));
        }
        if !(1..=MAX_PENDING_BYTES).contains(&(self.max_pending as u64)) {
            return Err(build_config_error("`max_pending` must be from 1 byte to 1TiB"));
        }
        if !CACHE_SIZE_RANGE.contains(&(self.cache_size as u64)) {
            return Err(build_config_error("`cache_size` must be from 64KiB to 64GiB"));
        }
        if self.client_name.as_deref().is_some_and(|name| !is_valid_client_name(name)) {
            return Err(build_config_error(
                "`client_name` must be printable ASCII, without spaces",
            ));
        }
        Ok(())
    }

    fn check_deployment(&self) -> Result<(), Error> {
        match &self.deployment {
            Deployment::Sentinel { master_name, .. } if master_name.is_empty() => {
                Err(build_config_error(format!(
                    "there is no master name; in a URL it goes here: {URL_FORM}"
                )))
            }
            Deployment::Sentinel { master_name, .. }
                if master_name.contains(|c: char| c.is_whitespace() || c.is_control()) =>
            {
                Err(build_config_error("the master name has a space or control character in it"))
            }
            Deployment::Sentinel { sentinels, .. } if sentinels.is_empty() => {
                Err(build_config_error(format!(
                    "there is no sentinel; in a URL they go here: {URL_FORM}"
                )))
            }
            Deployment::Sentinel { .. } => Ok(()),
            Deployment::Standalone(_) => match self.find_sentinel_only_option() {
                Some(option) => Err(build_config_error(format!(
                    "a redis:// URL names one server, but {option} needs Sentinel: use {URL_FORM}"
                ))),
                None => Ok(()),
            },
        }
    }

    /// On a standalone server these options would be ignored, or would fail every write.
    fn find_sentinel_only_option(&self) -> Option<&'static str> {
        if self.sentinel_login.is_set() {
            Some("a sentinel user or password")
        } else if self.tls.sentinel_enabled == Some(true) {
            Some("`sentinel_tls`")
        } else if self.durability == Durability::All {
            Some("`durability=all`")
        } else {
            None
        }
    }
}

/// The server's own rule for `CLIENT SETNAME`.
fn is_valid_client_name(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_graphic())
}
