//! Files that must be refused, with their place and cause.

use crate::{assert_refused, gzip, mooncake, try_read};

const HEADER: &str = "arrived_at,num_prefill_tokens,num_decode_tokens\n";

#[test]
fn empty_binary_and_truncated_files_are_refused() {
    assert_refused(try_read(" \n", ""), "the file is empty");
    assert_refused(try_read(HEADER, ""), "there are no requests");
    assert_refused(try_read("[]", ""), "there are no requests");
    assert_refused(try_read([0; 100], ""), "binary");
    assert_refused(try_read(format!("{HEADER}0,1,1\n1,2"), ""), "line 3");

    let lines = mooncake(0, 10, &[0]).repeat(3);
    assert_refused(
        try_read(&lines[..lines.len() - 9], ""),
        "line 3: the JSON is truncated",
    );
    assert_refused(try_read(format!("[{lines}"), ""), "never closed");
    let packed = gzip(lines);
    assert_refused(
        try_read(&packed[..packed.len() - 5], ""),
        "gzip data is truncated",
    );
}

#[test]
fn impossible_values_are_refused_at_their_line() {
    for value in [
        "-3",
        "NaN",
        "Infinity",
        "1e40",
        "99999999999999999999999",
        "\"n/a\"",
    ] {
        for line_end in ["\n", "\r\n", "\r"] {
            for row in [
                format!("{value},1,1"),
                format!("1,{value},1"),
                format!("1,1,{value}"),
            ] {
                let text = format!("{HEADER}0,1,1\n{row}").replace('\n', line_end);
                assert_refused(try_read(text, ""), "line 3: column");
            }
        }
        let lines = mooncake(0, 10, &[0]) + &mooncake(value, 10, &[0]);
        assert_refused(try_read(lines, ""), "line 2: key `timestamp`");
    }
    assert_refused(
        try_read("session,isl,osl\na,5,1\nb,6,1\nTotal,11,2", ""),
        "line 4: this is a row of totals",
    );
    assert_refused(
        try_read(format!("{HEADER}0,1.5,1"), ""),
        "not a whole number",
    );
    assert_refused(
        try_read(format!("{HEADER}0,,1"), ""),
        "input length is missing",
    );
    assert_refused(
        try_read(format!("{HEADER},1,1\n4,1,1"), ""),
        "line 2: the arrival time is missing",
    );
    assert_refused(try_read(format!("{HEADER}0,1,1\n1e9,1,1"), ""), "ten years");
}

#[test]
fn endless_input_is_refused() {
    let bomb = [gzip(HEADER), gzip("0,0,0\n".repeat(200_000)).repeat(100)].concat();
    assert_refused(try_read(bomb, ""), "inflates past the limit");
    assert_refused(
        try_read(format!("{HEADER}\"{}", "0,1,1\n".repeat(1 << 20)), ""),
        "never closed",
    );
    let deep = format!("{{\"block_size\": 1, {}", "\"requests\": [{".repeat(10_000));
    assert_refused(try_read(deep, ""), "recursion limit");
}
