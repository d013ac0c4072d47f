use std::time::Duration;

use super::{table::TABLE, *};

/// `''` stands for an empty argument.
fn pack_command(line: &str) -> Vec<u8> {
    let arguments: Vec<_> = line.split(' ').map(|argument| argument.trim_matches('\'')).collect();
    redis::Cmd::new().arg(arguments).get_packed_command()
}

fn parse_command(line: &str) -> Command<'static> {
    Commands(pack_command(line).leak()).next().unwrap().unwrap()
}

fn list_keys(line: &str) -> (String, KeyCoverage) {
    let mut keys = Vec::new();
    let coverage = parse_command(line).visit_keys(|key| keys.push(str::from_utf8(key).unwrap()));
    (keys.join(" "), coverage)
}

/// One for each key layout. Exactly the arguments that begin with `k` are keys.
const KEY_LAYOUT_EXAMPLES: &[&str] = &[
    "GET k1",
    "MGET k1 k2 k3",
    "MSET k1 v k2 v",
    "BLPOP k1 k2 0",
    "LMOVE k1 k2 LEFT RIGHT",
    "BITOP AND k1 k2 k3",
    "OBJECT IDLETIME k1",
    "XGROUP CREATE k1 g $",
    "ZUNIONSTORE k1 2 k2 k3 WEIGHTS 1 2",
    "LMPOP 2 k1 k2 LEFT",
    "BLMPOP 0 2 k1 k2 LEFT",
    "MSETEX 2 k1 v k2 v EX 5",
    "XREAD COUNT 1 streams k1 k2 0 0",
    "XREADGROUP GROUP g c BLOCK 0 STREAMS k1 >",
    "GEORADIUS k1 0 0 1 m STORE k2",
    "GEORADIUSBYMEMBER k1 store 1 m STOREDIST k2",
    "SORT k1 LIMIT 0 1 STORE k2",
    "MIGRATE h 1 k1 0 5",
    "MIGRATE h 1 '' 0 5 COPY KEYS k1 k2",
];

#[test]
fn keys_are_found_in_every_layout() {
    let misleading = [
        "XREADGROUP GROUP STREAMS STREAMS STREAMS k1 >",
        "MIGRATE h 1 k1 0 5 AUTH KEYS",
        "MIGRATE h 1 '' 0 5 AUTH2 u KEYS KEYS k1",
        "PUBLISH channel v",
        "SPUBLISH channel v",
        "WATCH watched",
    ];
    for line in KEY_LAYOUT_EXAMPLES.iter().chain(&misleading) {
        let expected: Vec<_> =
            line.split(' ').filter(|argument| argument.starts_with('k')).collect();
        assert_eq!(list_keys(line), (expected.join(" "), KeyCoverage::Complete), "{line}");
    }
}

#[test]
fn commands_that_access_unnamed_keys_have_partial_coverage() {
    let lines = "FLUSHDB,SWAPDB 0 1,KEYS *,SCAN 0,DBSIZE,RANDOMKEY,EXEC,DEBUG RELOAD,\
        FUNCTION LOAD f,EVAL s 1 k,FCALL_RO f 1 k,SORT k BY w*,SORT_RO k GET w*,JSON.GET k,\
        GET,LMPOP many k LEFT,XREAD k 0";
    for line in lines.split(',') {
        assert_eq!(list_keys(line).1, KeyCoverage::Partial, "{line}");
    }
}

#[test]
fn effects_and_repeatability() {
    for (lines, effect, is_repeatable) in [
        ("GET,PFCOUNT,SORT_RO,EVAL_RO,FCALL_RO,XREAD,OBJECT ENCODING", Effect::Read, true),
        ("SET,GETEX,SORT,GEORADIUS,SWAPDB,FUNCTION DELETE,XREADGROUP", Effect::Write, false),
        (
            "PING,INFO,SCRIPT LOAD,WAIT,MULTI,TOUCH,OBJECT FREQ,PUBSUB NUMSUB",
            Effect::NodeLocal,
            true,
        ),
        ("PUBLISH,CONFIG SET,SCRIPT FLUSH,CLIENT KILL,SHUTDOWN", Effect::NodeLocal, false),
        ("EVAL,EVALSHA,FCALL,EXEC,DEBUG,JSON.GET,OBJECT NEW,''", Effect::Unknown, false),
    ] {
        for command in lines.split(',').map(parse_command) {
            let found = (command.effect(), command.spec().is_repeatable);
            assert_eq!(found, (effect, is_repeatable), "{}", command.name());
        }
    }
    assert!(parse_command("GET").spec().is_fast && !parse_command("KEYS").spec().is_fast);
    assert!(parse_command("EVALSHA_RO").is_script() && !parse_command("SCRIPT LOAD").is_script());
}

#[test]
fn every_name_is_found_in_any_case_and_no_other_is_quoted() {
    for spec in TABLE {
        assert_eq!(parse_command(spec.name).name(), spec.name);
        assert_eq!(parse_command(&spec.name.to_lowercase()).name(), spec.name);
    }
    assert_eq!(parse_command("secret").name(), "an unknown command");
    assert_eq!(parse_command("CONFIG secret").name(), "an unknown command");
}

#[test]
fn special_commands_are_recognised() {
    let limit = |millis| (millis > 0).then(|| Duration::from_millis(millis));
    let blocks = |ms, argument, unit| Some(Handling::Blocking { limit: limit(ms), argument, unit });
    for (line, expected) in [
        ("GET k", None),
        ("BLPOP a b 1.5", blocks(1500, 3, TimeUnit::Seconds)),
        ("BLPOP a 0.0", blocks(0, 2, TimeUnit::Seconds)),
        ("BLPOP a 0.0000000001", blocks(1, 2, TimeUnit::Seconds)),
        ("BLPOP a -1", Some(Handling::InvalidTimeout)),
        ("BLPOP a nan", Some(Handling::InvalidTimeout)),
        ("BLPOP", Some(Handling::InvalidTimeout)),
        ("BZMPOP 2 1 k MIN", blocks(2000, 1, TimeUnit::Seconds)),
        ("XREAD COUNT 1 block 20 STREAMS k $", blocks(20, 4, TimeUnit::Milliseconds)),
        ("XREAD STREAMS BLOCK 0", None),
        ("XREADGROUP GROUP BLOCK 5 STREAMS k >", None),
        ("WAIT 1 0", Some(Handling::ReplicationWait { limit: None })),
        ("WAITAOF 1 0 30", Some(Handling::ReplicationWait { limit: limit(30) })),
        ("SCAN 17 COUNT 5", Some(Handling::Scan { argument: 1, cursor: 17 })),
        ("HSCAN k 9", Some(Handling::Scan { argument: 2, cursor: 9 })),
        ("script load body", Some(Handling::ScriptLoad(b"body"))),
        ("EVALSHA_RO abc 0", Some(Handling::ScriptByDigest { sha: b"abc" })),
        ("HELLO", None),
        ("HELLO 3", Some(Handling::Session(SessionCommand::Configure))),
        ("CLIENT reply OFF", Some(Handling::Session(SessionCommand::ChangeReplyMode))),
        ("SSUBSCRIBE c", Some(Handling::Session(SessionCommand::Subscribe))),
    ] {
        assert_eq!(parse_command(line).parse_handling(), expected, "{line}");
    }
}

#[test]
fn a_pipeline_splits_into_its_commands_and_any_truncation_is_malformed() {
    let (first, second) = (pack_command("SET k \r\n*1\r\n"), pack_command("PING"));
    let both = [&first[..], &second].concat();
    let split: Vec<_> = Commands(&both).map(|command| command.unwrap().packed()).collect();
    assert_eq!(split, [&first, &second]);

    let truncations = (1..first.len()).map(|len| &first[..len]);
    for bytes in
        truncations.chain([&b"*0\r\n"[..], b"*0\r\n$1\r\na\r\n", b"PING\r\n", b"*1\r\n:1\r\n"])
    {
        assert_eq!(Commands(bytes).map(Result::err).collect::<Vec<_>>(), [Some(MalformedCommand)]);
    }
}

#[test]
fn one_argument_can_be_replaced() {
    for (argument, expected) in [(0, "0123456789 k 7"), (2, "HSCAN k 0123456789"), (3, "HSCAN k 7")]
    {
        let mut out = Vec::new();
        parse_command("HSCAN k 7").write_with_argument(argument, b"0123456789", &mut out);
        assert_eq!(out, pack_command(expected));
    }
}

#[test]
fn missing_arguments_cause_no_panic() {
    for spec in TABLE {
        for padding in [" 9", " STREAMS", " STORE", " GROUP", " BLOCK"] {
            for count in 0..8 {
                let command = parse_command(&(spec.name.to_owned() + &padding.repeat(count)));
                command.parse_handling();
                command
                    .visit_keys(|key| assert_eq!(key, padding.trim().as_bytes(), "{}", spec.name));
            }
        }
    }
}

#[cfg(feature = "testing")]
#[test]
fn the_table_agrees_with_the_server() {
    use redis::{Value, from_redis_value_ref as convert};

    let lab = crate::testing::Lab::builder().replicas(0).sentinels(1).start().unwrap();
    let mut server = lab.connection(&lab.master().unwrap()).unwrap();
    let mut rows: Vec<Vec<Value>> = redis::cmd("COMMAND").query(&mut server).unwrap();
    let mut lines: Vec<_> = KEY_LAYOUT_EXAMPLES.iter().map(|line| line.to_string()).collect();
    while let Some(row) = rows.pop() {
        let name = convert::<String>(&row[0]).unwrap().replace('|', " ").to_uppercase();
        let (arity, flags): (i64, Vec<String>) =
            (convert(&row[1]).unwrap(), convert(&row[2]).unwrap());
        let has = |flag: &str| flags.iter().any(|other| other == flag);
        // Before 7.0 a subcommand has no flags of its own, and some commands are not real.
        let is_container = TABLE.iter().any(|spec| spec.name.starts_with(&format!("{name} ")));
        rows.extend(row.get(9).map_or(vec![], |rows| convert(rows).unwrap()));
        if is_container || has("module") || matches!(&*name, "POST" | "HOST:" | "STRALGO") {
            continue;
        }

        // A 1 serves as a key count and as a timeout.
        let count = arity.unsigned_abs() as usize - name.split(' ').count();
        let parsed = parse_command(&(name.clone() + &" 1".repeat(count)));
        assert_eq!(parsed.name(), name);
        assert_eq!(parsed.effect() == Effect::Write, has("write"), "{name}");
        assert!(parsed.effect() != Effect::Read || has("readonly"), "{name}");
        assert!(!has("blocking") || parsed.parse_handling().is_some() || name.starts_with("XREAD"));
        if !has("movablekeys") && !matches!(parsed.effect(), Effect::NodeLocal | Effect::Unknown) {
            let extra = if arity < 0 { 2 } else { 0 };
            lines.push((0..count + extra).fold(name, |line, key| format!("{line} k{key}")));
        }
    }

    let mut compared_count = 0;
    for line in &lines {
        let arguments: Vec<_> =
            line.split(' ').map(|argument| argument.trim_matches('\'')).collect();
        let expected = redis::cmd("COMMAND").arg("GETKEYS").arg(arguments).query(&mut server);
        // The server refuses a command that has no keys, or is newer than it is.
        if let (Ok::<Vec<String>, _>(mut expected), (parsed, KeyCoverage::Complete)) =
            (expected, list_keys(line))
        {
            expected.sort();
            assert_eq!(parsed, expected.join(" "), "{line}");
            compared_count += 1;
        }
    }
    assert!(compared_count > 130, "only {compared_count} commands compared");
}
