//! No password, key or value in any log line, error or `Debug` output.

use std::time::Duration;

use actix_redis_sentinel::{
    Client, Config, Credentials, Error, Options, Read, Write,
    redis::{self, Cmd, cmd},
};
use futures_util::{FutureExt, StreamExt};
use log::Level;

use super::{assert_connects, run_command, wait_for_setup};
use crate::support::{
    nodes::build_slow_detection_lab,
    subprocess::{run_in_subprocess, take_log},
};

const KEY: &str = "app:canary-key";
const VALUE: &str = "canary-value";

fn format_display_and_debug(error: &Error) -> String {
    format!("{error} {error:?}")
}

/// Commands that contain a secret, and fail in the server or in this library.
fn build_failing_commands() -> Vec<Cmd> {
    let script = |source: &str| cmd("EVAL").arg(source).arg(1).arg(KEY).arg(VALUE).clone();
    vec![
        Cmd::incr(KEY, 1),
        Cmd::lpush(KEY, VALUE),
        Cmd::get("canary-forbidden-key"),
        cmd("NOSUCHCOMMAND").arg(KEY).arg(VALUE).clone(),
        cmd(&format!("SET {KEY} {VALUE}")),
        cmd("OBJECT").arg(VALUE).arg(KEY).clone(),
        cmd("XREADGROUP").arg(&["GROUP", VALUE, "c", "STREAMS", "app:canary-stream", ">"]).clone(),
        cmd("AUTH").arg("canary-password").clone(),
        cmd("SUBSCRIBE").arg(KEY).clone(),
        script("return redis.error_reply(ARGV[1])"),
        script("return redis.error_reply(string.upper(string.gsub(ARGV[1], '-', '')) .. ' x')"),
        script("error(KEYS[1])"),
    ]
}

#[test]
fn no_secret_is_logged_even_at_trace_level() {
    run_in_subprocess(async || {
        let lab =
            build_slow_detection_lab(1).password("canary-data").sentinel_password("canary-watch");
        let lab = lab.start().unwrap();
        for node in lab.nodes() {
            run_command::<()>(&lab, &node, "ACL SETUSER default resetkeys ~app:*");
        }
        let config = lab.config().unwrap();
        let client = assert_connects(config.clone()).await;
        let mut events = Box::pin(client.events());
        let write = || Write::new(Cmd::set(KEY, VALUE));
        let mut outputs = vec![
            format!("{config:?} {client:?} {:?}", Credentials::new("app", "canary-token")),
            format!("{:?} {:?}", write(), Read::new(redis::pipe().get(KEY))),
        ];

        client.send::<()>(write()).await.unwrap();
        let unconvertible = client.send::<i64>(Read::new(Cmd::get(KEY))).await;
        outputs.push(format_display_and_debug(&unconvertible.unwrap_err()));
        let write_in_read = client.send::<()>(Read::new(Cmd::set(KEY, VALUE))).await;
        outputs.push(format_display_and_debug(&write_in_read.unwrap_err()));
        for command in build_failing_commands() {
            let transaction = redis::pipe().atomic().add_command(command.clone()).clone();
            for message in [Write::new(&command), Write::new(transaction)] {
                outputs
                    .push(format_display_and_debug(&client.send::<()>(message).await.unwrap_err()));
            }
            client.do_send(Write::new(&command));
            let through_traits = command.exec_async(&mut client.clone()).await.unwrap_err();
            outputs.push(format_display_and_debug(&through_traits.into()));
        }

        for wrong in [config.clone().password("canary-x"), config.sentinel_password("canary-y")] {
            outputs.push(format_display_and_debug(&Client::connect(wrong).await.unwrap_err()));
        }
        outputs.push(format_display_and_debug(
            &"redis+sentinel://:canary/z@s1/m".parse::<Config>().unwrap_err(),
        ));

        let master = lab.fail_over().unwrap();
        wait_for_setup("the new master", async || client.topology().master() == Some(&master))
            .await;
        lab.freeze(&master).unwrap();
        let short_timeout = Options::new().timeout(Duration::from_millis(200));
        outputs.push(format_display_and_debug(
            &client.send::<()>(write().with(short_timeout)).await.unwrap_err(),
        ));
        client.do_send(write().with(short_timeout));
        lab.kill(&master).unwrap();
        outputs.push(format_display_and_debug(
            &client.send::<()>(write().with(short_timeout)).await.unwrap_err(),
        ));
        outputs.push(format!("{:?} {:?}", client.topology(), client.health()));
        while let Some(Some(event)) = events.next().now_or_never() {
            outputs.push(format!("{event:?}"));
        }
        client.shutdown().await;

        let log = take_log(Level::Trace);
        assert!(log.iter().any(|line| line.contains(&master.to_string())), "{log:#?}");
        outputs.extend(log);
        // Checks the text form, and the `Debug` form of bytes.
        outputs.retain(|text| {
            text.to_lowercase().contains("canary") || text.contains("99, 97, 110, 97")
        });
        assert!(outputs.is_empty(), "{outputs:#?}");
    });
}
