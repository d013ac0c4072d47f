//! Options as name-value strings: the intermediate form of both a URL and a table.
//!
//! No error here quotes a value. A misplaced separator can put a password in any of them.

use std::{collections::BTreeMap, time::Duration};

use bytesize::ByteSize;
use redis::ProtocolVersion;

use super::{Config, Consistency, Deployment, Durability, ReadFrom, URL_FORM, build_config_error};
use crate::{address::Address, error::Error};

/// The error describes the expected format.
type Setter = fn(Config, &str) -> Result<Config, &'static str>;

const SETTERS: &[(&str, Setter)] = &[
    ("database", |config, value| Ok(config.database(parse_number(value)?))),
    ("username", |config, value| Ok(config.username(value))),
    ("password", |config, value| Ok(config.password(value))),
    ("password_file", |config, value| Ok(config.password_file(value))),
    ("sentinel_username", |config, value| Ok(config.sentinel_username(value))),
    ("sentinel_password", |config, value| Ok(config.sentinel_password(value))),
    ("sentinel_password_file", |config, value| Ok(config.sentinel_password_file(value))),
    ("client_name", |config, value| Ok(config.client_name(value))),
    ("protocol", |config, value| Ok(config.protocol(parse_protocol(value)?))),
    ("timeout", |config, value| Ok(config.timeout(parse_duration(value)?))),
    ("connect_timeout", |config, value| Ok(config.connect_timeout(parse_duration(value)?))),
    ("sentinel_retry", |config, value| Ok(config.sentinel_retry(parse_duration(value)?))),
    ("pool_size", |config, value| Ok(config.pool_size(parse_number(value)?))),
    ("pool_idle_timeout", |config, value| Ok(config.pool_idle_timeout(parse_duration(value)?))),
    ("max_pending", |config, value| Ok(config.max_pending(parse_size(value)?))),
    ("read_from", |config, value| Ok(config.read_from(parse_read_from(value)?))),
    ("consistency", |config, value| Ok(config.consistency(parse_consistency(value)?))),
    ("max_lag", |config, value| Ok(config.max_lag(parse_duration(value)?))),
    ("durability", |config, value| Ok(config.durability(parse_durability(value)?))),
    ("cache_ttl", |config, value| Ok(config.cache_ttl(parse_duration(value)?))),
    ("cache_size", |config, value| Ok(config.cache_size(parse_size(value)?))),
    ("address_map", set_address_map),
    ("tls", |config, value| Ok(config.tls(parse_bool(value)?))),
    ("sentinel_tls", |config, value| Ok(config.sentinel_tls(parse_bool(value)?))),
    ("tls_ca", |config, value| Ok(config.tls_ca(value))),
    ("tls_cert", |config, value| Ok(config.tls_cert(value))),
    ("tls_key", |config, value| Ok(config.tls_key(value))),
    ("tls_server_name", |config, value| Ok(config.tls_server_name(value))),
    ("sentinel_tls_server_name", |config, value| Ok(config.sentinel_tls_server_name(value))),
];

/// The options that [`Config::new`] takes, and so have no setter.
const DEPLOYMENT_OPTIONS: [&str; 2] = ["master_name", "sentinels"];

/// The options whose values accumulate when repeated.
pub(super) const LIST_OPTIONS: [&str; 2] = ["sentinels", "address_map"];

/// The option names of Lettuce, fred, go-redis and rueidis.
const ALIASES: &[(&str, &str)] = &[
    ("sentinelMasterId", "master_name"),
    ("sentinelServiceName", "master_name"),
    ("master_set", "master_name"),
    ("node", "sentinels"),
    ("sentinelUsername", "sentinel_username"),
    ("sentinelPassword", "sentinel_password"),
    ("clientName", "client_name"),
    ("db", "database"),
];

fn list_names() -> impl Iterator<Item = &'static str> {
    SETTERS.iter().map(|(name, _)| *name).chain(DEPLOYMENT_OPTIONS)
}

/// The canonical name of the option or alias `name`.
pub(super) fn resolve_name(name: &str) -> Option<&'static str> {
    let alias =
        || ALIASES.iter().find(|(alias, _)| *alias == name).map(|(_, canonical)| *canonical);
    list_names().find(|canonical| *canonical == name).or_else(alias)
}

/// The option name nearest to `name`, and its edit distance.
pub(super) fn find_nearest_name(name: &str) -> (&'static str, usize) {
    let name: String = name.chars().take(64).flat_map(char::to_lowercase).collect();
    let distances =
        list_names().map(|canonical| (canonical, strsim::osa_distance(canonical, &name)));
    distances.min_by_key(|(_, edit_distance)| *edit_distance).unwrap_or_default()
}

pub(super) fn build_unknown_name_error(name: &str) -> Error {
    let (nearest, _) = find_nearest_name(name);
    build_config_error(format!("unknown option {name:?}; the nearest known one is `{nearest}`"))
}

/// Options gathered from a URL, a table, or a table that holds a URL.
#[derive(Default)]
pub(super) struct Settings {
    /// The one server of a `redis://` URL.
    pub(super) standalone: Option<Address>,
    values: BTreeMap<&'static str, String>,
}

impl Settings {
    /// An empty value sets nothing, as when a template fills in an unset variable.
    pub(super) fn set(&mut self, name: &'static str, value: &str) -> Result<(), Error> {
        let value = if name.ends_with("password") { value } else { value.trim() };
        if value.is_empty() {
            return Ok(());
        }
        match self.values.get_mut(name) {
            None => drop(self.values.insert(name, value.to_owned())),
            Some(list) if LIST_OPTIONS.contains(&name) => list.extend([",", value]),
            Some(earlier) if earlier == value => {}
            Some(_) if name == "master_name" => {
                return Err(build_config_error(format!(
                    "there are two different master names; give one, here: {URL_FORM} \
                     (a # in a password is written %23)"
                )));
            }
            Some(_) => {
                return Err(build_config_error(format!(
                    "`{name}` is given twice, with different values"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.values.contains_key(name)
    }

    pub(super) fn into_config(mut self) -> Result<Config, Error> {
        for password in ["password", "sentinel_password"] {
            if self.has(password) && self.has(&format!("{password}_file")) {
                return Err(build_config_error(format!(
                    "set `{password}` or `{password}_file`, not both"
                )));
            }
        }
        let mut config =
            match (self.standalone, DEPLOYMENT_OPTIONS.map(|name| self.values.remove(name))) {
                (None, [name, sentinels]) => Config::new(name.unwrap_or_default(), sentinels),
                (Some(server), [None, None]) => {
                    Config::with_defaults(Deployment::Standalone(server))
                }
                (Some(_), _) => return Err(build_sentinel_url_error()),
            };
        for (name, set) in SETTERS {
            if let Some(value) = self.values.get(name) {
                config = set(config, value).map_err(|expected| {
                    build_config_error(format!("`{name}` must be {expected}"))
                })?;
            }
        }
        config.check_values()?;
        Ok(config)
    }
}

/// Clients that put a master name in a `redis://` URL disagree on whose password it holds.
pub(super) fn build_sentinel_url_error() -> Error {
    build_config_error(format!(
        "a redis:// URL names one server and a database number; for Sentinel, use {URL_FORM}, \
         with the data nodes' password before the @ and the sentinels' in ?sentinel_password="
    ))
}

fn parse_number(value: &str) -> Result<u32, &'static str> {
    value.parse().map_err(|_| "an integer from 0 to 4294967295")
}

fn parse_duration(value: &str) -> Result<Duration, &'static str> {
    // humantime panics on a sum of exactly 2^64 seconds, which takes twelve digits even in years.
    let is_within_range = value.bytes().filter(u8::is_ascii_digit).count() < 12;
    let parsed = is_within_range.then(|| humantime::parse_duration(value).ok()).flatten();
    parsed.ok_or("a duration with a unit, such as 250ms or 5s")
}

fn parse_size(value: &str) -> Result<usize, &'static str> {
    let bytes = value.parse::<ByteSize>().ok().and_then(|size| size.as_u64().try_into().ok());
    bytes.ok_or("a size, such as 512KiB or 256MiB")
}

/// Keywords are case-insensitive, and accept `-` for `_`.
fn normalize_keyword(value: &str) -> String {
    value.to_ascii_lowercase().replace('-', "_")
}

fn parse_bool(value: &str) -> Result<bool, &'static str> {
    match normalize_keyword(value).as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("`true` or `false`"),
    }
}

fn parse_protocol(value: &str) -> Result<ProtocolVersion, &'static str> {
    match normalize_keyword(value).as_str() {
        "resp2" | "2" => Ok(ProtocolVersion::RESP2),
        "resp3" | "3" => Ok(ProtocolVersion::RESP3),
        _ => Err("`resp2` or `resp3`"),
    }
}

fn parse_read_from(value: &str) -> Result<ReadFrom, &'static str> {
    match normalize_keyword(value).as_str() {
        "replicas" => Ok(ReadFrom::Replicas),
        "random" => Ok(ReadFrom::Random),
        "nearest" => Ok(ReadFrom::Nearest),
        "replicas_only" => Ok(ReadFrom::ReplicasOnly),
        "master" => Ok(ReadFrom::Master),
        _ => Err("`replicas`, `random`, `nearest`, `replicas_only` or `master`"),
    }
}

fn parse_consistency(value: &str) -> Result<Consistency, &'static str> {
    match normalize_keyword(value).as_str() {
        "read_your_writes" => Ok(Consistency::ReadYourWrites),
        "eventual" => Ok(Consistency::Eventual),
        _ => Err("`read_your_writes` or `eventual`"),
    }
}

fn parse_durability(value: &str) -> Result<Durability, &'static str> {
    match normalize_keyword(value).as_str() {
        "in_sync" => Ok(Durability::InSync),
        "master" => Ok(Durability::Master),
        "all" => Ok(Durability::All),
        count => (count.parse().map(Durability::Replicas))
            .map_err(|_| "`in_sync`, `master`, `all` or a number of replicas"),
    }
}

fn set_address_map(config: Config, value: &str) -> Result<Config, &'static str> {
    let mut entries = value.split(',').filter(|entry| !entry.trim().is_empty());
    entries.try_fold(config, |config, entry| {
        let (announced, reachable) = entry
            .split_once('=')
            .ok_or("announced_host:port=reachable_host:port, with commas between entries")?;
        Ok(config.address_map(announced, reachable))
    })
}
