//! A single server, RESP3, and a configuration file.

use actix_redis_sentinel::{
    Client, Config, Health, Read, Write,
    redis::{self, Cmd, Value, cmd},
};

use super::{assert_connects, authority::CertificateAuthority, set_value};
use crate::support::nodes::build_slow_detection_lab;

#[actix_rt::test]
async fn plain_url_needs_no_sentinel() {
    let authority = CertificateAuthority::new();
    let standalone = || build_slow_detection_lab(0).sentinels(0).password("secret");
    for lab in [standalone(), standalone().node_tls(authority.issue_server_tls("127.0.0.1"))] {
        let lab = lab.start().unwrap();
        assert!(!lab.url().contains("sentinel:"));
        let client = Client::connect(lab.config().unwrap()).await.unwrap();
        set_value(&client, "value").await.unwrap();
        assert_eq!(client.send::<String>(Read::new(Cmd::get("app:key"))).await.unwrap(), "value");
        assert_eq!(client.topology().master(), lab.nodes().first());
        assert_eq!(client.health(), Health::Ready);
    }
}

#[actix_rt::test]
async fn reply_types_match_the_redis_crate() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let master = lab.master().unwrap();
    let mut fill = redis::pipe();
    fill.hset("hash", "field", 1).sadd("set", "member").zadd("scores", "member", 1.5);
    let commands = [
        Cmd::hgetall("hash"),
        Cmd::smembers("set"),
        Cmd::zscore("scores", "member"),
        Cmd::zrange_withscores("scores", 0, -1),
        Cmd::get("absent"),
        cmd("EVAL").arg("redis.setresp(3) return true").arg(0).clone(),
        cmd("LATENCY").arg("DOCTOR").clone(),
    ];
    for protocol in ["resp2", "resp3"] {
        let client =
            assert_connects(lab.config_with(&format!("protocol={protocol}")).unwrap()).await;
        client.send::<()>(Write::new(&fill)).await.unwrap();
        let url = format!("redis://{master}?protocol={protocol}");
        let mut reference = redis::Client::open(url).unwrap().get_connection().unwrap();
        for command in &commands {
            let actual: Value = client.send(Write::new(command)).await.unwrap();
            assert_eq!(actual, command.query::<Value>(&mut reference).unwrap());
        }
        let hash: Value = client.send(Read::new(&commands[0])).await.unwrap();
        assert_eq!(matches!(hash, Value::Map(_)), protocol == "resp3");
    }
}

#[actix_rt::test]
async fn deserialized_config_connects() {
    let lab = build_slow_detection_lab(1).password("p%40ss").start().unwrap();
    let table = serde_json::json!({
        "master_name": lab.master_name(),
        "sentinels": lab.sentinels(),
        "password": "p%40ss",
    });
    assert_connects(serde_json::from_value::<Config>(table).unwrap()).await;
}
