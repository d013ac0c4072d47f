//! `Config` from a configuration file: a URL, or a table of the URL's options.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor},
};

use super::{
    Config,
    settings::{self, LIST_OPTIONS, Settings},
    url,
};
use crate::error::Error;

/// Takes a URL, or a table whose keys are the URL's options. The table names the servers with
/// `master_name` and `sentinels`, or with `url`.
impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ConfigVisitor)
    }
}

struct ConfigVisitor;

impl<'de> Visitor<'de> for ConfigVisitor {
    type Value = Config;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a redis+sentinel:// URL, or a table of options")
    }

    fn visit_str<E: de::Error>(self, url: &str) -> Result<Config, E> {
        url.parse().map_err(E::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<Config, A::Error> {
        let mut settings = Settings::default();
        while let Some((name, entry)) = table.next_entry::<String, Entry>()? {
            add_entry(&mut settings, &name, entry).map_err(de::Error::custom)?;
        }
        settings.into_config().map_err(de::Error::custom)
    }
}

fn add_entry(settings: &mut Settings, name: &str, entry: Entry) -> Result<(), Error> {
    let resolve_name =
        || settings::resolve_name(name).ok_or_else(|| settings::build_unknown_name_error(name));
    match entry {
        Entry::Text(text) if name == "url" => url::parse_url(&text, settings),
        Entry::Text(text) => settings.set(resolve_name()?, &text),
        // `007` or `1e3` would not round-trip.
        Entry::Scalar(_) if name.ends_with("password") => Err(super::build_config_error(format!(
            "`{}` must be a string: put it in quotes",
            resolve_name()?
        ))),
        Entry::Scalar(text) => settings.set(resolve_name()?, &text),
        Entry::List(items) if LIST_OPTIONS.contains(&resolve_name()?) => {
            settings.set(resolve_name()?, &items.join(","))
        }
        Entry::List(_) => Err(super::build_config_error(format!("`{name}` takes a single value"))),
    }
}

/// A table's value, as the text that a URL would hold.
enum Entry {
    Text(String),
    /// A number or boolean.
    Scalar(String),
    /// An array's items, or a table's `key=value` pairs.
    List(Vec<String>),
}

impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EntryVisitor)
    }
}

struct EntryVisitor;

impl<'de> Visitor<'de> for EntryVisitor {
    type Value = Entry;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an option's value")
    }

    fn visit_str<E>(self, value: &str) -> Result<Entry, E> {
        Ok(Entry::Text(value.to_owned()))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Entry, E> {
        Ok(Entry::Scalar(value.to_string()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Entry, E> {
        Ok(Entry::Scalar(value.to_string()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Entry, E> {
        Ok(Entry::Scalar(value.to_string()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Entry, E> {
        Ok(Entry::Scalar(value.to_string()))
    }

    fn visit_unit<E>(self) -> Result<Entry, E> {
        Ok(Entry::Text(String::new()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Entry, A::Error> {
        let items = std::iter::from_fn(|| array.next_element().transpose());
        items.collect::<Result<_, _>>().map(Entry::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<Entry, A::Error> {
        let pairs = std::iter::from_fn(|| table.next_entry::<String, String>().transpose());
        let items = pairs.map(|pair| pair.map(|(key, value)| format!("{key}={value}")));
        items.collect::<Result<_, _>>().map(Entry::List)
    }
}
