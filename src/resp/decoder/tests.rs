use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::{
    aggregate::MAX_DEPTH,
    blob::{LOOKAHEAD_BYTES, MAX_PREALLOCATION_BYTES},
    replay::decode,
    *,
};

fn encode_blob(marker: char, bytes: &[u8]) -> Vec<u8> {
    [format!("{marker}{}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}

fn encode_aggregate(marker: char, declared: usize, items: &[Vec<u8>]) -> Vec<u8> {
    [format!("{marker}{declared}\r\n").into_bytes(), items.concat()].concat()
}

fn arbitrary_reply() -> impl Strategy<Value = Vec<u8>> {
    let line = prop_oneof![
        r"\+(OK|[ -~é]{0,12}|a\rb|a\nb)",
        r"-(ERR|READONLY|NOSCRIPT|[A-Z]{1,8})( [ -~]{0,12})?",
        any::<i64>().prop_map(|number| format!(":{number}")),
        r",(-?inf|-?[0-9]{1,5}(\.[0-9]{1,4})?(e-?[0-9]{1,2})?)",
        r"\(-?[1-9][0-9]{0,40}",
        r"_|#t|#f|\$-1|\*-1|>0",
    ];
    let delimiter_heavy_byte = prop_oneof![any::<u8>(), Just(b'\r'), Just(b'\n'), Just(b'$')];
    let leaf = prop_oneof![
        3 => line.prop_map(|line| format!("{line}\r\n").into_bytes()),
        3 => vec(delimiter_heavy_byte, 0..14).prop_map(|bytes| encode_blob('$', &bytes)),
        1 => r"(txt|mkd|abc):[ -~\r\n]{0,12}".prop_map(|text| encode_blob('=', text.as_bytes())),
        1 => r"[A-Z]{1,8} [ -~\r\n]{0,12}".prop_map(|text| encode_blob('!', text.as_bytes())),
    ];
    leaf.prop_recursive(4, 24, 5, |inner| {
        let items = || vec(inner.clone(), 0..5);
        let pairs = || vec([inner.clone(), inner.clone()].prop_map(|pair| pair.concat()), 0..3);
        let kind = "[ps]?(message|subscribe|unsubscribe)|invalidate|other";
        prop_oneof![
            items().prop_map(|items| encode_aggregate('*', items.len(), &items)),
            items().prop_map(|items| encode_aggregate('~', items.len(), &items)),
            pairs().prop_map(|pairs| encode_aggregate('%', pairs.len(), &pairs)),
            (pairs(), inner.clone()).prop_map(|(pairs, data)| [
                encode_aggregate('|', pairs.len(), &pairs),
                data
            ]
            .concat()),
            (kind, items()).prop_map(|(kind, mut items)| {
                items.insert(0, encode_blob('$', kind.as_bytes()));
                encode_aggregate('>', items.len(), &items)
            }),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn agrees_with_the_redis_crate_wherever_the_input_is_split(
        replies in vec(arbitrary_reply(), 1..4),
    ) {
        let parse = |reply: &Vec<u8>| redis::parse_redis_value(reply).unwrap();
        let expected = Ok(replies.iter().map(parse).collect::<Vec<_>>());
        let bytes = replies.concat();
        prop_assert_eq!(&decode(bytes.chunks(1)), &expected);
        for index in 0..bytes.len() {
            prop_assert_eq!(&decode([&bytes[..index], &bytes[index..]]), &expected);
        }
    }

    #[test]
    fn corrupt_input_has_the_same_result_however_it_is_split(
        mut bytes in arbitrary_reply(),
        index: prop::sample::Index,
        byte: u8,
    ) {
        *index.get_mut(&mut bytes) = byte;
        prop_assert_eq!(decode([&bytes[..]]), decode(bytes.chunks(1)));
    }

    #[test]
    fn large_and_small_values_mix(
        lens in vec(prop_oneof![0..70usize, 32_700..32_840usize, 60_000..140_000usize], 1..6),
        chunk in prop_oneof![500..5_000usize, 32_700..32_840usize, Just(usize::MAX)],
    ) {
        let values = lens.iter().map(|&len| b"0123456\r\n$".repeat(len / 10 + 1)[..len].to_vec());
        let bytes: Vec<_> = values.clone().flat_map(|value| encode_blob('$', &value)).collect();
        prop_assert!(decode(bytes.chunks(chunk)) == Ok(values.map(Value::BulkString).collect()));
    }
}

#[test]
fn malformed_and_oversized_replies_are_rejected() {
    let too_deep = "*1\r\n".repeat(MAX_DEPTH + 1);
    let unterminated_line = format!("+{}", "x".repeat(MAX_LINE_BYTES));
    let unterminated_number = format!("${}", "1".repeat(MAX_NUMBER_LINE_BYTES));
    for bytes in [
        "HTTP",
        "\x15",
        ":\r\n",
        ":1x\r\n",
        ",one\r\n",
        "#x\r\n",
        "$?\r\n",
        "$1\r\nab\r\n",
        "=2\r\nab\r\n",
        "$-7\r\n",
        "*-2\r\n",
        "~-1\r\n",
        "!-1\r\n",
        "%-1\r\n",
        ">1\r\n:1\r\n",
        "$2000000001\r\n",
        "$99999999999999999999\r\n",
        "*500000001\r\n",
        "%9223372036854775807\r\n",
        &too_deep,
        &unterminated_line,
        &unterminated_number,
    ] {
        assert!(decode([bytes.as_bytes()]).is_err(), "{bytes:.30?}");
    }
    let deepest = "*1\r\n".repeat(MAX_DEPTH) + ":1\r\n";
    assert_eq!(decode([deepest.as_bytes()]).unwrap().len(), 1);
}

/// Decodes `bytes` in reads of at most 4 KiB, with a limit of `max_bytes` per reply.
fn count_limited_replies(mut bytes: &[u8], max_bytes: usize) -> Result<usize, ErrorKind> {
    let (mut decoder, mut reply_count) = (Decoder::default(), 0);
    while !bytes.is_empty() {
        bytes = &bytes[decoder.read(&bytes[..bytes.len().min(4096)])..];
        while decoder.next_limited(max_bytes).map_err(|error| error.kind())?.is_some() {
            reply_count += 1;
        }
    }
    Ok(reply_count)
}

#[test]
fn the_size_limit_applies_to_each_reply_of_any_shape() {
    let encode_array = |item: &[u8], len| encode_aggregate('*', len, &[item.repeat(len)]);
    let large_blob = encode_blob('$', &[7; 40_000]);
    let encode_replies = |scale: usize| {
        [
            encode_blob('$', &vec![7; scale * 90_000]),
            format!("+{}\r\n", "x".repeat(scale * 90_000)).into_bytes(),
            encode_array(&large_blob, scale * 2),
            encode_array(b"$4\r\nfour\r\n", scale * 9_000),
            encode_array(&encode_array(b"_\r\n", 300), scale * 100),
        ]
    };
    assert_eq!(count_limited_replies(&encode_replies(1).concat(), 100_000), Ok(5));
    for reply in encode_replies(2).into_iter().chain([b"*40000\r\n".into(), b"$100001\r\n".into()])
    {
        assert_eq!(count_limited_replies(&reply, 100_000), Err(ErrorKind::Protocol));
    }
}

#[test]
fn a_server_error_may_contain_binary_data() {
    let replies = decode([&b"-ERR unknown command '\xff'\r\n"[..]]).unwrap();
    assert!(matches!(&replies[..], [Value::ServerError(error)] if error.code() == "ERR"));
}

#[test]
fn declared_lengths_alone_allocate_little() {
    let bytes = "*500000000\r\n".repeat(MAX_DEPTH) + "$2000000000\r\nx";
    let mut decoder = Decoder::default();
    assert_eq!(decoder.feed([bytes.as_bytes()], |_| {}), Ok(vec![]));
    assert!(decoder.get_read_buffer().capacity() <= MAX_PREALLOCATION_BYTES + LOOKAHEAD_BYTES);
    assert!(decoder.open.iter().map(|open| open.items.capacity()).sum::<usize>() < 4096);
}

#[test]
fn a_large_value_is_read_in_place_with_few_reallocations() {
    let len = 100_000_000;
    let bytes = encode_blob('$', &vec![7; len]);
    let (mut capacity, mut moved) = (0, 0);
    let replies = Decoder::default().feed(bytes.chunks(100_000), |decoder| {
        assert!(decoder.input.unread().is_empty());
        if let Some(Blob { bytes, .. }) = &decoder.blob
            && bytes.capacity() != capacity
        {
            moved += std::mem::replace(&mut capacity, bytes.capacity());
        }
    });
    assert!(matches!(&replies.unwrap()[..], [Value::BulkString(value)] if value.len() == len));
    assert!((1..len / 6).contains(&moved), "{moved} bytes moved");
}

#[test]
fn pipelined_large_values_take_one_read_each() {
    let bytes = encode_blob('$', &[7; 64 << 10]).repeat(16);
    let mut reads = 0;
    assert_eq!(Decoder::default().feed([&bytes[..]], |_| reads += 1).unwrap().len(), 16);
    assert_eq!(reads, 17, "one for the first header, and one for each value");
}

#[test]
fn a_long_array_is_parsed_once() {
    let (len, items) = (1_000_000, b"$5\r\nhello\r\n:12345\r\n");
    let bytes = encode_aggregate('*', len, &[items.repeat(len / 2)]);
    let replies = Decoder::default()
        .feed(bytes.chunks(1_499), |decoder| assert!(decoder.input.unread().len() < 8));
    assert!(matches!(&replies.unwrap()[..], [Value::Array(items)] if items.len() == len));
}

#[test]
fn a_long_line_is_scanned_once() {
    let bytes = format!("+{}\r\n", "x".repeat(1 << 20));
    let replies = Decoder::default().feed(bytes.as_bytes().chunks(1_499), |decoder| {
        assert_eq!(decoder.scanned_len, decoder.input.unread().len());
    });
    assert_eq!(replies.unwrap().len(), 1);
}

#[test]
fn the_buffer_grows_in_a_burst_and_shrinks_after_it() {
    let (mut decoder, reply) = (Decoder::default(), &b":12345\r\n"[..]);
    decoder.feed([&reply.repeat(100_000)[..]], |_| {}).unwrap();
    assert_eq!(decoder.get_read_buffer().capacity(), 64 << 10);
    decoder.feed([reply; 200], |_| {}).unwrap();
    assert_eq!(decoder.get_read_buffer().capacity(), 4 << 10);
}
