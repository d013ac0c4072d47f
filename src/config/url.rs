//! Connection strings.
//!
//! A general URL parser does not fit: the host is a list, and `+` in the query is not a space.

use std::{borrow::Cow, str::FromStr};

use percent_encoding::percent_decode_str;

use super::{
    BYTE_ORDER_MARK, Config, URL_FORM, build_config_error,
    settings::{self, Settings, build_sentinel_url_error},
    strip_quotes,
};
use crate::{address::Address, error::Error};

const REDIS_PORT: u16 = 6379;
/// Ignored at the end of the path and of the fragment.
const TRAILING_CHARACTERS: [char; 3] = [',', '/', ' '];

/// Parses a connection string, in one of these forms:
///
/// ```text
/// redis+sentinel://[[user]:password@]host[:port][,host[:port]...]/MASTER_NAME[/DB][?option=value&...]
/// rediss+sentinel://...                       TLS to sentinels and data nodes
/// redis://[[user]:password@]host[:port][/DB]  one server and no Sentinel; rediss:// too
/// ```
///
/// The user and password belong to the data nodes. Options are named as the builder methods are.
impl FromStr for Config {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self, Error> {
        let mut settings = Settings::default();
        parse_url(url, &mut settings)?;
        settings.into_config()
    }
}

/// Adds the options in `url` to `settings`.
pub(super) fn parse_url(url: &str, settings: &mut Settings) -> Result<(), Error> {
    let syntax_error = || build_config_error(format!("the URL must have the form {URL_FORM}"));
    let (scheme, rest) = strip_env_file_syntax(url)?.split_once("://").ok_or_else(syntax_error)?;
    let scheme = Scheme::parse(scheme).ok_or_else(syntax_error)?;
    let (rest, fragment) = split(rest, '#');
    let (rest, query) = split(rest, '?');
    let (authority, path) = split(rest, '/');
    let (userinfo, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
    if authority.ends_with(':') && path.starts_with('/') {
        return Err(syntax_error()); // Several URLs in a row.
    }
    if has_truncated_userinfo(path, query, fragment) {
        return Err(build_config_error(
            "the URL has an @ after its host: in a password write / as %2F, ? as %3F and # as %23, \
             and elsewhere write @ as %40",
        ));
    }

    if userinfo.split_once('@').is_some_and(|(_, after)| after.contains(',')) {
        return Err(build_config_error(
            "write the user and password once, before the first host; an @ in them is written %40",
        ));
    }
    // The master name appears in every log line, so it must not contain a password.
    if [path, fragment].iter().any(|name| name.contains(['=', '&', '?'])) {
        return Err(build_config_error(
            "options go after a ? and before any #: /MASTER_NAME?option=value",
        ));
    }

    if scheme.tls {
        settings.set("tls", "true")?;
    }
    let (username, password) = userinfo.split_once(':').unwrap_or(("", userinfo));
    settings.set("username", &percent_decode(username)?)?;
    settings.set("password", &percent_decode(password)?)?;
    if scheme.sentinel {
        settings.set("sentinels", &percent_decode(hosts)?)?;
    } else {
        settings.standalone = Some(parse_single_server(hosts)?);
    }
    parse_query(query, settings)?;
    settings
        .set("master_name", &percent_decode(fragment.trim_end_matches(TRAILING_CHARACTERS))?)?;
    parse_path(path, settings)
}

/// Removes a byte order mark, and the quotes that `docker run --env-file` leaves in a value. No URL
/// starts with either.
fn strip_env_file_syntax(url: &str) -> Result<&str, Error> {
    let url = url.trim_start_matches(BYTE_ORDER_MARK).trim();
    let url = strip_quotes(url).map_or(url, str::trim);
    if url.starts_with(['"', '\'', '`', '“', '‘']) {
        return Err(build_config_error("the URL starts with a quote: remove the quotes around it"));
    }
    Ok(url)
}

struct Scheme {
    sentinel: bool,
    tls: bool,
}

impl Scheme {
    fn parse(scheme: &str) -> Option<Self> {
        let scheme = scheme.to_ascii_lowercase();
        let server = scheme.strip_suffix("+sentinel").or_else(|| scheme.strip_suffix("-sentinel"));
        let tls = match server.unwrap_or(&scheme) {
            "redis" | "valkey" => false,
            "rediss" | "valkeys" => true,
            _ => return None,
        };
        Some(Self { sentinel: server.is_some(), tls })
    }
}

/// Whether an `@` past the host shows that an unescaped `/`, `?` or `#` truncated the password.
/// Its parts would otherwise be parsed as a host and a master name, which errors and logs do show.
fn has_truncated_userinfo(path: &str, query: &str, fragment: &str) -> bool {
    let in_unknown_option = |pair: &str| {
        pair.contains('@') && settings::resolve_name(split(pair, '=').0.trim()).is_none()
    };
    let is_misspelt = |pair: &str| is_likely_typo(split(pair, '=').0);
    path.contains('@')
        || fragment.contains('@')
        || query.split('&').any(|pair| in_unknown_option(pair) && !is_misspelt(pair))
}

fn is_likely_typo(name: &str) -> bool {
    let (nearest, edit_distance) = settings::find_nearest_name(name);
    edit_distance <= nearest.len() / 4 && !name.contains('@')
}

fn parse_single_server(hosts: &str) -> Result<Address, Error> {
    let host = hosts.trim().trim_end_matches(',');
    if host.contains([',', ';']) {
        return Err(build_sentinel_url_error());
    }
    Address::parse(host, Some(REDIS_PORT))
        .map_err(|reason| build_config_error(format!("the server's address {reason}")))
}

fn parse_query(query: &str, settings: &mut Settings) -> Result<(), Error> {
    let mut after_password = false;
    for pair in query.split('&').filter(|pair| !pair.trim().is_empty()) {
        let (name, value) = split(pair, '=');
        let name = percent_decode(name.trim())?;
        let Some(canonical_name) = settings::resolve_name(&name) else {
            return Err(build_unknown_option_error(&name, after_password));
        };
        if !pair.contains('=') {
            return Err(build_config_error(format!(
                "`{canonical_name}` has no value: write {canonical_name}=VALUE"
            )));
        }
        after_password = canonical_name.ends_with("password");
        if !after_password && value.to_ascii_lowercase().contains("password=") {
            return Err(build_config_error(format!(
                "`{canonical_name}` contains a password option: separate options with &"
            )));
        }
        settings.set(canonical_name, &percent_decode(value)?)?;
        after_password |= value.contains("password");
    }
    Ok(())
}

/// Names the option, unless it could be part of a password.
fn build_unknown_option_error(name: &str, after_password: bool) -> Error {
    let is_identifier = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    if !is_identifier {
        build_config_error("an option is malformed: write ?option=value&option=value")
    } else if after_password && !is_likely_typo(name) {
        build_config_error(
            "the option after the password is unknown; an & in a password is written %26",
        )
    } else {
        settings::build_unknown_name_error(name)
    }
}

fn parse_path(path: &str, settings: &mut Settings) -> Result<(), Error> {
    let is_number = |segment: &str| segment.bytes().all(|byte| byte.is_ascii_digit());
    let segments: Vec<_> = path.trim_end_matches(TRAILING_CHARACTERS).split('/').collect();
    let (master_name, database) = match segments[..] {
        // A lone number is a database, as in Lettuce's and fred's URLs, and never a name.
        [database] if is_number(database) => ("", database),
        [master_name] => (master_name, ""),
        [master_name, database] if is_number(database) => (master_name, database),
        _ => return Err(build_config_error(format!("the URL's path must be as in {URL_FORM}"))),
    };
    settings.set("master_name", &percent_decode(master_name)?)?;
    settings.set("database", database)
}

/// The text before and after the first `separator`, or `(text, "")` if there is none.
fn split(text: &str, separator: char) -> (&str, &str) {
    text.split_once(separator).unwrap_or((text, ""))
}

fn percent_decode(text: &str) -> Result<Cow<'_, str>, Error> {
    percent_decode_str(text).decode_utf8().map_err(|_| {
        build_config_error("the URL has a %-escape that is not UTF-8; a literal % is written %25")
    })
}
