//! TLS on real servers, with certificates generated for each test.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use actix_redis_sentinel::{
    Address, Client, ErrorKind, Read, Write,
    redis::{Cmd, cmd},
    rustls::{
        ClientConfig, RootCertStore,
        crypto::{CryptoProvider, GetRandomFailed, SecureRandom},
        pki_types::{CertificateDer, pem::PemObject},
        version::TLS12,
    },
};

use super::{
    assert_connects, assert_reconnects, assert_serves, authority::CertificateAuthority,
    build_bare_config, list_servers,
};
use crate::support::{
    TEST_TIMEOUT,
    nodes::build_slow_detection_lab,
    query_server, run_command,
    subprocess::{run_in_subprocess, run_with_launcher},
    wait_until,
};

#[actix_rt::test]
async fn tls_and_mutual_tls_work_on_nodes_sentinels_or_both() {
    let authority = CertificateAuthority::new();
    let one_way = authority.issue_server_tls("127.0.0.1");
    for tls in [one_way.clone(), one_way.mutual()] {
        for lab in [
            build_slow_detection_lab(1).node_tls(tls.clone()),
            build_slow_detection_lab(1).sentinel_tls(tls.clone()),
            build_slow_detection_lab(1).node_tls(tls.clone()).sentinel_tls(tls.clone()),
        ] {
            let lab = lab.start().unwrap();
            assert_connects(lab.config().unwrap()).await;
        }
    }
}

#[actix_rt::test]
async fn large_values_and_a_failover_work_over_tls() {
    let authority = CertificateAuthority::new();
    let tls = authority.issue_server_tls("127.0.0.1").mutual();
    let lab = build_slow_detection_lab(1)
        .sentinels(3)
        .node_tls(tls.clone())
        .sentinel_tls(tls)
        .start()
        .unwrap();
    let client = assert_connects(lab.config().unwrap().timeout(TEST_TIMEOUT)).await;
    let new_master = lab.fail_over().unwrap();

    let value: Vec<u8> = (0..3_000_000_u32).map(|index| (index % 251) as u8).collect();
    client.send::<()>(Write::new(Cmd::set("large", &value))).await.unwrap();
    assert!(client.send::<Vec<u8>>(Read::new(Cmd::get("large"))).await.unwrap() == value);
    assert_eq!(
        query_server::<usize>(&lab, &new_master, &Cmd::strlen("large")).unwrap(),
        value.len()
    );
}

#[test]
fn in_flight_tls_write_outlives_its_runtime() {
    let authority = CertificateAuthority::new();
    let lab = build_slow_detection_lab(1)
        .node_tls(authority.issue_server_tls("127.0.0.1"))
        .start()
        .unwrap();
    let master = lab.master().unwrap();
    let client = Client::start(lab.config().unwrap().timeout(TEST_TIMEOUT)).unwrap();
    let mut reply = None;
    actix_rt::System::new().block_on(async {
        client.send::<()>(Write::new(Cmd::set("n", 0))).await.unwrap();
        run_command::<()>(&lab, &master, "CLIENT PAUSE 60000 WRITE");
        reply = Some(client.send::<u64>(Write::new(Cmd::incr("n", 1))));
        let is_sent =
            async || run_command::<String>(&lab, &master, "CLIENT LIST").contains("cmd=incr");
        wait_until("the write to be sent", is_sent).await;
    });
    run_command::<()>(&lab, &master, "CLIENT UNPAUSE");
    assert_eq!(futures_lite::future::block_on(reply.unwrap()), Ok(1));
}

#[actix_rt::test]
async fn server_names_are_verified_instead_of_announced_ip_addresses() {
    let authority = CertificateAuthority::new();
    let (nodes, sentinels) =
        (authority.issue_server_tls("redis.test"), authority.issue_server_tls("sentinel.test"));
    let lab = build_slow_detection_lab(1).node_tls(nodes).sentinel_tls(sentinels).start().unwrap();
    let names = "tls_server_name=redis.test&sentinel_tls_server_name=sentinel.test";
    assert_connects(lab.config_with(names).unwrap()).await;

    let error = Client::connect(lab.config_with("tls_server_name=redis.test").unwrap()).await;
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Tls);
}

#[actix_rt::test]
async fn announced_name_is_verified_after_address_mapping() {
    let authority = CertificateAuthority::new();
    let tls = authority.issue_server_tls("localhost");
    let lab =
        build_slow_detection_lab(1).announce_hostnames().node_tls(tls.clone()).sentinel_tls(tls);
    let lab = lab.start().unwrap();
    let to_ip = |announced: &Address| Some(Address::new("127.0.0.1", announced.port()));
    assert_connects(lab.config().unwrap().address_mapper(to_ip)).await;
}

#[actix_rt::test]
async fn certificates_rotate() {
    let (old, new) = (CertificateAuthority::new(), CertificateAuthority::new());
    let tls = old.issue_server_tls("127.0.0.1").mutual();
    let lab = build_slow_detection_lab(1).node_tls(tls).start().unwrap();
    let (client_identity, directory) = (old.issue("app"), tempfile::tempdir().unwrap());
    let ca = directory.path().join("ca.pem");
    fs::copy(old.ca_path(), &ca).unwrap();
    let config = lab
        .config()
        .unwrap()
        .tls_ca(&ca)
        .tls_cert(&client_identity.cert)
        .tls_key(&client_identity.key);
    let client = assert_connects(config.client_name("app")).await;

    let (renewed, server_identity) = (new.issue("app"), new.issue("127.0.0.1"));
    for (from, to) in [
        (new.ca_path(), ca),
        (renewed.cert, client_identity.cert),
        (renewed.key, client_identity.key),
    ] {
        fs::copy(from, to).unwrap();
    }
    // The servers reload all TLS files when any one is set, so overwrite the pair in place.
    for node in lab.nodes() {
        for (option, from) in
            [("tls-cert-file", &server_identity.cert), ("tls-key-file", &server_identity.key)]
        {
            let (_, to): (String, String) =
                query_server(&lab, &node, cmd("CONFIG").arg("GET").arg(option)).unwrap();
            fs::copy(from, to).unwrap();
        }
        let trust =
            cmd("CONFIG").arg("SET").arg("tls-ca-cert-file").arg(new.ca_path().to_str()).clone();
        query_server::<()>(&lab, &node, &trust).unwrap();
    }
    assert_reconnects(&lab, &client).await;
}

#[actix_rt::test]
async fn frozen_server_is_a_timeout_not_a_tls_error() {
    let authority = CertificateAuthority::new();
    let lab =
        build_slow_detection_lab(0).sentinels(0).node_tls(authority.issue_server_tls("127.0.0.1"));
    let lab = lab.start().unwrap();
    let config = lab.config().unwrap();
    lab.freeze(&list_servers(&lab)[0]).unwrap();
    let short_timeout =
        config.connect_timeout(Duration::from_millis(500)).timeout(Duration::from_secs(2));
    let error = Client::connect(short_timeout).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
}

#[allow(deprecated, reason = "it is the provider that builds quickly")]
fn build_ring_provider() -> CryptoProvider {
    actix_redis_sentinel::rustls::crypto::ring::default_provider()
}

#[actix_rt::test]
async fn custom_rustls_config_is_used() {
    let authority = CertificateAuthority::new();
    let tls = authority.issue_server_tls("127.0.0.1");
    let lab = build_slow_detection_lab(1).node_tls(tls.clone()).sentinel_tls(tls).start().unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(authority.ca_path()).unwrap()).unwrap();
    let custom = ClientConfig::builder_with_provider(Arc::new(build_ring_provider()))
        .with_protocol_versions(&[&TLS12])
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    assert_connects(build_bare_config(&lab).rustls_config(custom)).await;
}

#[test]
fn application_crypto_provider_is_used_and_none_is_installed() {
    #[derive(Debug)]
    struct RecordingRandom(AtomicBool);

    impl SecureRandom for RecordingRandom {
        fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
            self.0.store(true, Ordering::Relaxed);
            build_ring_provider().secure_random.fill(bytes)
        }
    }

    static RANDOM: RecordingRandom = RecordingRandom(AtomicBool::new(false));
    run_in_subprocess(async || {
        let authority = CertificateAuthority::new();
        let lab = build_slow_detection_lab(1)
            .node_tls(authority.issue_server_tls("127.0.0.1"))
            .start()
            .unwrap();
        assert_connects(lab.config().unwrap()).await;

        CryptoProvider { secure_random: &RANDOM, ..build_ring_provider() }
            .install_default()
            .unwrap();
        assert_connects(lab.config().unwrap()).await;
        assert!(RANDOM.0.load(Ordering::Relaxed));
    });
}

#[test]
fn system_roots_are_the_default() {
    let roots = tempfile::NamedTempFile::new().unwrap();
    let setting = format!("SSL_CERT_FILE={}", roots.path().display());
    run_with_launcher(&["env", &setting], async || {
        let authority = CertificateAuthority::new();
        fs::copy(authority.ca_path(), std::env::var("SSL_CERT_FILE").unwrap()).unwrap();
        let tls = authority.issue_server_tls("127.0.0.1");
        let lab =
            build_slow_detection_lab(1).node_tls(tls.clone()).sentinel_tls(tls).start().unwrap();
        assert_serves(&Client::start(build_bare_config(&lab).tls(true)).unwrap()).await;
    });
}
