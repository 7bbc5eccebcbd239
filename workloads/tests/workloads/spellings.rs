//! One trace, saved in many ways.

use crate::{assert_refused, gzip, read, shapes, try_read};

const EXPECTED: [(f64, u32, u32); 2] = [(0.0, 1234, 5), (1500.0, 80, 6)];
const TABLE: &str = "arrived_at,num_prefill_tokens,num_decode_tokens\n1000,1234,5\n1001.5,80,6\n";
const LINES: &str = "{\"timestamp\": 0, \"input_length\": 1234, \"output_length\": 5}\n\
                     {\"timestamp\": 1500, \"input_length\": 80, \"output_length\": 6}\n";

#[test]
fn encodings_and_line_ends_change_nothing() {
    for clean in [TABLE, LINES] {
        let utf16 = format!("\u{feff}{clean}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        let texts = [
            format!("\u{feff}{clean}"),
            clean.replace('\n', "\r\n"),
            clean.replace('\n', "\r"),
            clean.replace('\n', "\n\n  \n"),
            clean.to_uppercase(),
            clean.replace(',', " , "),
            format!("```\n{clean}```\n"),
        ];
        let files = texts
            .map(String::into_bytes)
            .into_iter()
            .chain([utf16, gzip(clean)]);
        for content in files {
            assert_eq!(
                shapes(&read(&content, "")),
                EXPECTED,
                "{}",
                content.escape_ascii()
            );
        }
    }
}

#[test]
fn spreadsheet_habits_change_nothing() {
    let semicolons = TABLE.replace(',', ";");
    for text in [
        TABLE.replace(',', "\t"),
        format!("sep=;\nMonday's load, as exported\n;;\n{semicolons};;\n"),
        TABLE.replace('\n', ",\n"),
        TABLE.replace("1234", "\"1,234\""),
        TABLE.replace("1234", "1.234E+03").replace("80", "80.0"),
        semicolons
            .replace("1001.5", "1.001,5")
            .replace("1000", "1.000")
            .replace("1234", "1.234"),
        semicolons.replace("1001.5", "1\u{a0}001,5"),
    ] {
        assert_eq!(shapes(&read(&text, "")), EXPECTED, "{text}");
    }
    let list = format!(
        "[\n{}\n]",
        LINES.trim().replace('\n', ",\n").replace("80", "\"80\"")
    );
    assert_eq!(shapes(&read(list, "")), EXPECTED);
}

#[test]
fn a_mark_that_could_be_either_is_refused() {
    let text = "arrived_at;num_prefill_tokens;num_decode_tokens\n0;1;1\n1,234;1;1\n";
    assert_refused(
        try_read(text, ""),
        "line 3: column `arrived_at`: `1,234` is ambiguous",
    );
    assert_refused(
        try_read(TABLE.replace("1234", "1,234"), ""),
        "line 2: the header has 3 columns",
    );
}

#[test]
fn dates_may_be_spelled_in_any_way_that_fixes_the_gaps() {
    let table =
        |a: &str, b: &str| format!("TIMESTAMP;ContextTokens;GeneratedTokens\n{a};1234;5\n{b};80;6");
    for (first, second) in [
        ("2024-01-31T23:59:59Z", "2024-02-01T01:00:00.5+0100"),
        ("1/31/2024 11:59:59 PM", "2/1/2024 12:00:00.5 AM"),
        ("31.01.2024 23:59:59", "01.02.2024 00:00:00,5"),
        ("01/02/24 9:00", "01/02/24 9:00:01.5"),
        ("31-Jan-24 23:59:59 UTC", "1-Feb-24 00:00:00.5 UTC"),
    ] {
        assert_eq!(shapes(&read(table(first, second), "")), EXPECTED, "{first}");
    }
    assert_refused(
        try_read(table("01/02/2024 23:59", "01/03/2024 00:01"), ""),
        "YYYY-MM-DD",
    );
    assert_refused(try_read(table("15:46.7", "15:50.9"), ""), "line 2");
}
