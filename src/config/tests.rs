use std::time::Duration;

use proptest::{prelude::*, test_runner::RngSeed};
use redis::ProtocolVersion;

use super::{credentials::Password, *};

/// Every field of `config`, including passwords.
fn dump_config(config: &Config) -> String {
    let passwords = [&config.login, &config.sentinel_login].map(|login| match &login.password {
        Some(Password::Fixed(password)) => Some(password.clone()),
        _ => None,
    });
    let users = [&config.login.username, &config.sentinel_login.username];
    format!("{config:?} {users:?} {passwords:?} {:?}", config.tls.key)
}

#[track_caller]
fn assert_parses_to(url: &str, expected: &Config) {
    let parsed: Config = url.parse().unwrap_or_else(|error| panic!("{url}: {error}"));
    assert_eq!(dump_config(&parsed), dump_config(expected), "{url}");
}

#[track_caller]
fn assert_config_error(result: Result<impl fmt::Debug, Error>, phrase: &str) {
    let error = result.expect_err(phrase);
    assert!(!error.to_string().contains("hunter2"), "{error}");
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains(phrase), "expected {phrase:?} in: {error}");
}

fn build_base_config() -> Config {
    Config::new("mymaster", ["h1:26379", "h2:26379"])
}

fn build_url(query: &str) -> String {
    format!("redis+sentinel://h1,h2/mymaster?{query}")
}

fn build_full_config() -> Config {
    build_base_config()
        .database(3)
        .username("app")
        .password("pw")
        .sentinel_username("watcher")
        .sentinel_password_file("/run/spw")
        .client_name("web-1")
        .protocol(ProtocolVersion::RESP3)
        .timeout(Duration::from_millis(250))
        .connect_timeout(Duration::from_millis(1500))
        .sentinel_retry(Duration::from_secs(3))
        .pool_size(4)
        .pool_idle_timeout(Duration::from_secs(120))
        .max_pending(64 << 20)
        .read_from(ReadFrom::ReplicasOnly)
        .consistency(Consistency::Eventual)
        .max_lag(Duration::from_secs(4))
        .durability(Durability::Replicas(2))
        .cache_ttl(Duration::from_secs(30))
        .cache_size(8 << 20)
        .address_map("a:1", "b:2")
        .address_map("[::1]:3", "c:4")
        .tls(true)
        .sentinel_tls(false)
        .tls_ca("/ca")
        .tls_cert("/cert")
        .tls_key("/key")
        .tls_server_name("redis.test")
        .sentinel_tls_server_name("sentinel.test")
}

#[test]
fn a_url_supports_every_builder_option() {
    assert_parses_to(
        "rediss+sentinel://app:pw@h1,h2/mymaster/3?sentinel_username=watcher\
         &sentinel_password_file=/run/spw&client_name=web-1&protocol=resp3&timeout=250ms\
         &connect_timeout=1.5s&sentinel_retry=3s&pool_size=4&pool_idle_timeout=2m\
         &max_pending=64MiB&read_from=replicas_only&consistency=eventual&max_lag=4s&durability=2\
         &cache_ttl=30s&cache_size=8MiB\
         &address_map=a:1=b:2,[0:0::1]:3=c:4&sentinel_tls=false&tls_ca=/ca&tls_cert=/cert\
         &tls_key=/key&tls_server_name=redis.test&sentinel_tls_server_name=sentinel.test",
        &build_full_config(),
    );
    assert_parses_to(
        &build_url("password_file=/run/pw"),
        &build_base_config().password_file("/run/pw"),
    );
    assert_parses_to(
        &build_url("durability=all"),
        &build_base_config().durability(Durability::All),
    );
}

#[test]
fn url_variants_and_other_clients_formats_equal_the_canonical_url() {
    for url in [
        "redis+sentinel://h1:26379,h2:26379/mymaster",
        "  redis+sentinel://h1, h2/mymaster\n",
        "redis+sentinel://h1,h2,/mymaster/",
        "\"redis+sentinel://h1,h2/mymaster\"",
        " 'redis+sentinel://h1,h2/mymaster'\r\n",
        "\u{feff}redis+sentinel://h1,h2/mymaster",
        "\u{feff}\"redis+sentinel://h1,h2/mymaster\"\n",
        "redis+sentinel://h1,h2/mymaster,",
        "redis+sentinel://h1,H2,h1/mymaster/0/?",
        "REDIS+SENTINEL://h1,h2/mymaster",
        "redis-sentinel://h1,h2/mymaster",
        "valkey+sentinel://h1,h2/mymaster",
        "valkey-sentinel://:@h1,h2/mymaster?sentinel_password=&",
        "redis-sentinel://h1,h2/0#mymaster",
        "redis-sentinel://h1,h2#mymaster",
        "redis-sentinel://h1,h2/0#mymaster/",
        "redis-sentinel://h1,h2/0?sentinelMasterId=mymaster",
        "redis-sentinel://h1,h2/mymaster#mymaster",
        "redis-sentinel://h1/0?node=h2:26379&sentinelServiceName=mymaster",
        "redis+sentinel://h1,h2/mymaster?durability=In-Sync",
        "redis+sentinel://h1,h2/mymaster?timeout=5s&connect_timeout=2s&sentinel_retry=1s\
         &pool_size=16&pool_idle_timeout=60s&max_pending=256MiB&consistency=read_your_writes\
         &max_lag=1s&durability=in_sync&protocol=resp2",
    ] {
        assert_parses_to(url, &build_base_config());
    }
    for option in ["durability=0", "durability=master"] {
        assert_parses_to(&build_url(option), &build_base_config().durability(Durability::Master));
    }
    assert_parses_to("rediss-sentinel://h1,h2/mymaster", &build_base_config().tls(true));
    assert_parses_to(
        "redis-sentinel://pw@h1,h2/2#mymaster",
        &build_base_config().password("pw").database(2),
    );
    assert_parses_to(
        "redis-sentinel://h1/0?node=h2:26379&sentinelServiceName=mymaster&sentinelPassword=spw",
        &build_base_config().sentinel_password("spw"),
    );
    assert_parses_to("redis+sentinel://h1/7/0", &Config::new("7", ["h1"]));
}

#[test]
fn hosts_may_be_ipv6_or_have_underscores_or_a_scheme() {
    let sentinels = vec![Address::new("::1", 5000), Address::new("my_host", 26379)];
    let expected = Deployment::Sentinel { master_name: "m".into(), sentinels };
    let parsed: Config = "redis+sentinel://[::1]:5000,my_host/m".parse().unwrap();
    assert_eq!(parsed.deployment, expected);
    assert_eq!(Config::new("m", ["redis://[::1]:5000/", " my_host"]).deployment, expected);
}

#[test]
fn passwords_are_preserved() {
    for (encoded, password) in [("p%40s%2Fs", "p@s/s"), ("p@s+s=", "p@s+s="), ("100%", "100%")] {
        let expected = build_base_config().password(password);
        assert_parses_to(&format!("redis+sentinel://:{encoded}@h1,h2/mymaster"), &expected);
        assert_parses_to(&format!("redis+sentinel://{encoded}@h1,h2/mymaster"), &expected);
        assert_parses_to(
            &format!("redis+sentinel://u:{encoded}@h1,h2/mymaster"),
            &expected.username("u"),
        );
        let url = build_url(&format!("sentinel_password={encoded}"));
        assert_parses_to(&url, &build_base_config().sentinel_password(password));
    }
}

#[test]
fn a_redis_url_names_one_server() {
    let server = |port| Config::with_defaults(Deployment::Standalone(Address::new("h", port)));
    assert_parses_to("redis://h", &server(6379));
    assert_parses_to("rediss://:pw@h:7000/2", &server(7000).tls(true).password("pw").database(2));
}

#[test]
fn an_invalid_url_error_names_the_fix() {
    for (url, phrase) in [
        ("redis+sentinel://h1,h2", "/MASTER_NAME"),
        ("redis+sentinel://h1,h2/0", "/MASTER_NAME"),
        ("redis+sentinel://h1/a#b", "two different master names"),
        ("redis+sentinel://h1/a?sentinelMasterId=b", "/MASTER_NAME"),
        ("redis+sentinel://h1/0/mymaster", "/MASTER_NAME[/DB]"),
        ("redis+sentinel:///mymaster", "no sentinel"),
        ("redis+sentinel://h1,h2:99999/m", "sentinel 2 has a port"),
        ("redis+sentinel://::1:26379/m", "brackets"),
        ("redis+sentinel://:pa/hunter2@h1/m", "%2F"),
        ("redis+sentinel://:hunter2@h1,:hunter2@h2/m", "once"),
        ("redis+sentinel://h1/m&timeout=1s", "after a ?"),
        ("redis+sentinel://user:hunter2/m", "has a port"),
        ("redis+sentinel://h1/m?timeout=18446744073709551615s1000ms", "a duration"),
        ("redis+sentinel://h1/my%20master", "space"),
        ("redis://h1:26379?master_name=m", "redis+sentinel://"),
        ("redis://h1:26379?master_set=m", "redis+sentinel://"),
        ("redis://h1:26379,h2:26379", "redis+sentinel://"),
        ("redis://h1:26379/mymaster", "redis+sentinel://"),
        ("redis://h1?sentinel_password=pw", "redis+sentinel://"),
        ("sentinel://h1;sentinel://h2", "redis+sentinel://"),
        ("redis+sentinel://h1;redis+sentinel://h2", "redis+sentinel://"),
        ("h1:26379,h2:26379", "redis+sentinel://"),
        ("rediss://h1?tls=false", "`tls` is given twice"),
        ("\"redis+sentinel://:hunter2@h1/m", "starts with a quote"),
        ("“redis+sentinel://h1/m”", "starts with a quote"),
        ("", "redis+sentinel://"),
    ] {
        assert_config_error(url.parse::<Config>(), phrase);
    }
}

#[test]
fn an_invalid_option_error_names_the_fix() {
    for (query, phrase) in [
        ("timeout=5", "with a unit"),
        ("timeout=0s", "`timeout` must be from 1ms"),
        ("max_lag=5M", "30 days"),
        ("timeout", "has no value"),
        ("timeout=1s&timeout=2s", "twice"),
        ("timout=5s", "\"timout\"; the nearest known one is `timeout`"),
        ("sentinel_password=a@b&poolsize=1", "`pool_size`"),
        ("sentinel_pasword=a@b", "`sentinel_password`"),
        ("sentinel_password=a&b", "%26"),
        ("pool_size=0", "`pool_size`"),
        ("pool_size=-1", "an integer"),
        ("max_pending=lots", "256MiB"),
        ("max_pending=0", "`max_pending`"),
        ("cache_ttl=0s", "`cache_ttl`"),
        ("cache_size=1KiB", "`cache_size`"),
        ("read_from=slave", "`replicas`"),
        ("durability=most", "`all`"),
        ("client_name=my%20app", "without spaces"),
        ("address_map=a:1", "announced_host:port="),
        ("address_map=a=b:1", "has no port"),
        ("password=a&password_file=/b", "not both"),
    ] {
        assert_config_error(build_url(query).parse::<Config>(), phrase);
    }
}

#[test]
fn the_builder_reports_bad_values_when_validated() {
    build_base_config().validate().unwrap();
    for (config, phrase) in [
        (Config::new("m", ["h1", "h2:x"]), "sentinel 2"),
        (Config::new("m", ["redis://:hunter2@h1"]), "`sentinel_password`"),
        (Config::new("m", ["rediss://h1"]), "`tls`"),
        (Config::new("m", [""; 0]), "no sentinel"),
        (Config::new("", ["h1"]), "no master name"),
        (build_base_config().timeout(Duration::MAX), "`timeout`"),
        (build_base_config().address_map("a:1", "b"), "`address_map`"),
        (build_base_config().tls_ca("/ca.pem"), "TLS is off"),
        #[cfg(not(feature = "tls"))]
        (build_base_config().sentinel_tls(true), "`tls` feature"),
    ] {
        assert_config_error(config.validate(), phrase);
    }
}

#[cfg(feature = "tls")]
#[test]
fn invalid_pem_files_are_rejected_when_validated() {
    let directory = tempfile::tempdir().unwrap();
    let write = |name: &str, pem: String| {
        let path = directory.path().join(name);
        std::fs::write(&path, pem).unwrap();
        path
    };
    let [client, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed([]).unwrap());
    let cert = write("cert", client.cert.pem());
    let key = write("key", client.signing_key.serialize_pem());
    let other_key = write("other", other.signing_key.serialize_pem());
    let base = || build_base_config().tls(true).tls_ca(&cert);

    base().tls_cert(&cert).tls_key(&key).validate().unwrap();
    for (config, phrase) in [
        (base().tls_ca(directory.path().join("absent")), "cannot read the `tls_ca` file"),
        (base().tls_ca(&key), "no valid certificate"),
        (base().tls_cert(&cert), "set both"),
        (base().tls_cert(&cert).tls_key(&cert), "no valid unencrypted private key"),
        (base().tls_cert(&cert).tls_key(other_key), "does not match"),
        (base().tls_cert(&cert).tls_key(client.signing_key.serialize_pem()), "not its contents"),
        (base().tls_server_name("redis:6379"), "without a port"),
    ] {
        assert_config_error(config.validate(), phrase);
    }
}

#[cfg(feature = "serde")]
mod deserialization {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_table_supports_every_builder_option() {
        let table = json!({
            "master_name": "mymaster", "sentinels": ["h1", "h2:26379"], "database": 3,
            "username": "app", "password": "pw", "password_file": null,
            "sentinel_username": "watcher", "sentinel_password_file": "/run/spw",
            "client_name": "web-1", "protocol": "resp3", "timeout": "250ms",
            "connect_timeout": "1500ms", "sentinel_retry": "3s", "pool_size": 4,
            "pool_idle_timeout": "2m", "max_pending": 64 << 20,
            "cache_ttl": "30s", "cache_size": "8MiB", "read_from": "replicas_only",
            "consistency": "eventual", "max_lag": "4s", "durability": 2,
            "address_map": { "a:1": "b:2", "[::1]:3": "c:4" },
            "tls": true, "sentinel_tls": false, "tls_ca": "/ca", "tls_cert": "/cert",
            "tls_key": "/key", "tls_server_name": "redis.test",
            "sentinel_tls_server_name": "sentinel.test",
        });
        assert_eq!(dump_config(&from_value(table).unwrap()), dump_config(&build_full_config()));
    }

    #[test]
    fn a_url_deserializes_from_a_string_or_a_table() {
        let expected = dump_config(&build_base_config().password("p%40/"));
        for value in [
            json!("redis+sentinel://p%2540%2F@h1,h2/mymaster"),
            json!({ "url": "redis+sentinel://h1,h2/mymaster", "password": "p%40/" }),
        ] {
            assert_eq!(dump_config(&from_value(value).unwrap()), expected);
        }
    }

    #[test]
    fn an_invalid_table_error_names_the_fix() {
        for (option, value, phrase) in [
            ("timeout", json!(5), "with a unit"),
            ("timout", json!("5s"), "`timeout`"),
            ("password", json!(1234), "in quotes"),
            ("password", json!(["1234"]), "single value"),
        ] {
            let table = json!({ "master_name": "m", "sentinels": "h1,h2", option: value });
            let error = from_value::<Config>(table).unwrap_err().to_string();
            assert!(error.contains(phrase) && !error.contains("1234"), "{error}");
        }
    }
}

fn arbitrary_address() -> impl Strategy<Value = Address> {
    let host = prop_oneof![
        "[a-zA-Z][a-z0-9_.-]{0,20}",
        any::<std::net::IpAddr>().prop_map(|ip| ip.to_string()),
    ];
    (host, 1..=u16::MAX).prop_map(|(host, port)| Address::new(&host, port))
}

fn percent_encode(text: &str) -> impl fmt::Display {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn an_address_round_trips(address in arbitrary_address()) {
        prop_assert_eq!(address.to_string().parse::<Address>()?, address);
    }

    #[test]
    fn percent_encoded_components_round_trip(
        sentinels in prop::collection::vec(arbitrary_address(), 1..5),
        name in "[!-~]{1,12}",
        user in "[!-~]{0,8}",
        password in ".{0,16}",
        sentinel_password in ".{0,16}",
        database in any::<u32>(),
    ) {
        let hosts: Vec<_> = sentinels.iter().map(Address::to_string).collect();
        let url = format!(
            "redis+sentinel://{}:{}@{}/{}/{database}?sentinel_password={}",
            percent_encode(&user), percent_encode(&password), hosts.join(","),
            percent_encode(&name), percent_encode(&sentinel_password),
        );
        let built = Config::new(name, sentinels)
            .username(user)
            .password(password)
            .sentinel_password(sentinel_password)
            .database(database);
        assert_parses_to(&url, &built);
    }

    #[test]
    fn no_part_of_an_unescaped_password_is_leaked(
        password in "ZQX([/?#@:&=,;% ]{1,2}(ZQX|7)){0,3}",
        template in prop::sample::select(vec![
            "redis+sentinel://PW@h1,h2/m",
            "redis+sentinel://:PW@h1",
            "redis+sentinel://:PW@h1/m?timout=5s",
            "redis+sentinel://user:PW@h1:x/m",
            "redis+sentinel://h1/m?sentinel_password=PW",
            "redis+sentinel://h1/m?sentinel_password:PW",
            "redis+sentinel://h1/m?timeout=5s;sentinel_password=PW",
            "redis+sentinel://h1/m&sentinel_password=PW",
            "redis+sentinel://h1/0#m?sentinel_password=PW",
            "redis+sentinel://h1/m?client_name=app?sentinel_password=PW",
            "rediss+sentinel://h1/m?tls_ca=/ca.pem;sentinelPassword=PW",
            "redis://PW:@h1",
            "redis://user:PW@h1",
            "redis:/:PW@h1",
            "user:PW@h1",
        ]),
    ) {
        // With a colon, what comes before it is a user.
        prop_assume!(!(template.contains("//PW") && password.contains(':')));
        let debug_output = format!("{:?}", template.replace("PW", &password).parse::<Config>());
        prop_assert!(!debug_output.to_uppercase().contains("ZQX"), "{debug_output}");
    }

    #[test]
    fn any_text_parses_or_is_a_config_error(
        url in "(redis(s|\\+sentinel)?://)?([/?#@:&=,%\\[\\] ]|h|0|timeout|address_map|\\PC){0,24}",
    ) {
        match url.parse::<Config>() {
            Ok(config) => config.check_values()?,
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Config),
        }
    }
}
