//! Errors name the password file at fault, and expose their I/O or TLS source.

use std::{error::Error as _, fs, io};

use actix_redis_sentinel::{Client, Config, Error, ErrorKind, rustls, testing::Proxy};

use super::{assert_connects, authority::CertificateAuthority, build_bare_config};
use crate::support::{nodes::build_slow_detection_lab, query_server};

async fn get_connect_error(config: Config) -> Error {
    Client::connect(config).await.unwrap_err()
}

#[track_caller]
fn get_io_error_kind(error: &Error) -> io::ErrorKind {
    error.source().and_then(|source| source.downcast_ref::<io::Error>()).unwrap().kind()
}

#[actix_rt::test]
async fn rejected_password_file_is_named_with_the_likely_cause() {
    let lab = build_slow_detection_lab(1)
        .password("hunter2")
        .sentinel_password("hunter2")
        .start()
        .unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    for (contents, expected) in [
        ("", "is empty"),
        ("\n", "is empty"),
        ("\u{feff}hunter2\r\n", "byte order mark"),
        ("\"hunter2\"\n", "quotes"),
        ("'hunter2'", "quotes"),
        ("hunter2 \n", "trailing space"),
        ("# comment\nhunter2\n", "more than one line"),
        ("hunter22\n", "the password in the file"),
    ] {
        fs::write(&file, contents).unwrap();
        let config = lab.config().unwrap();
        for config in
            [config.clone().password_file(file.path()), config.sentinel_password_file(file.path())]
        {
            let error = get_connect_error(config).await;
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Auth, "{text}");
            assert!(text.contains(expected) && !text.contains("hunter2"), "{contents:?}: {text}");
            assert!(text.contains(file.path().to_str().unwrap()), "{text}");
        }
    }
}

#[actix_rt::test]
async fn password_file_may_contain_quotes_and_spaces() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let mut add_user = actix_redis_sentinel::redis::cmd("ACL");
    add_user.arg(&["SETUSER", "app", "on", ">'a b' ", "~*", "&*", "+@all"]);
    lab.nodes().iter().for_each(|node| query_server(&lab, node, &add_user).unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "'a b' \n").unwrap();
    assert_connects(build_bare_config(&lab).username("app").password_file(file.path())).await;
}

#[actix_rt::test]
async fn source_is_the_io_error_of_a_file_or_socket() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let directory = tempfile::tempdir().unwrap();
    let missing_file = directory.path().join("missing");
    for config in [
        build_bare_config(&lab).password_file(&missing_file),
        build_bare_config(&lab).tls(true).tls_ca(&missing_file),
    ] {
        assert_eq!(get_io_error_kind(&get_connect_error(config).await), io::ErrorKind::NotFound);
    }

    let proxy = Proxy::start(&lab.master().unwrap()).unwrap();
    proxy.refuse();
    for url in ["redis://ADDRESS?timeout=1s", "redis+sentinel://ADDRESS/mymaster?timeout=1s"] {
        let config = url.replace("ADDRESS", &proxy.address().to_string()).parse().unwrap();
        let error = get_connect_error(config).await;
        assert_eq!(get_io_error_kind(&error), io::ErrorKind::ConnectionRefused, "{url}");
    }
}

#[actix_rt::test]
async fn source_is_the_tls_error_of_a_handshake() {
    let (authority, untrusted) = (CertificateAuthority::new(), CertificateAuthority::new());
    let lab = build_slow_detection_lab(1)
        .sentinel_tls(authority.issue_server_tls("127.0.0.1"))
        .start()
        .unwrap();
    let error = get_connect_error(lab.config().unwrap().tls_ca(untrusted.ca_path())).await;
    let source = error.source().and_then(|source| source.downcast_ref::<rustls::Error>());
    assert!(matches!(source, Some(rustls::Error::InvalidCertificate(_))), "{source:?}");
}
