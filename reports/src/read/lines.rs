//! Lines of bytes, without copying them.

use std::io::BufRead;

use super::ReadError;

/// A server may log a whole prompt on one line.
const LONGEST_LINE_MIB: usize = 64;

/// Calls `visit` with the number and the text of each line that is not empty, and makes its
/// complaint an error at that line. A carriage return ends a line too, as in a progress bar.
pub(super) fn for_each_line(
    mut input: impl BufRead,
    mut visit: impl FnMut(u64, &[u8]) -> Result<(), String>,
) -> Result<(), ReadError> {
    let mut visit = |number, line: &[u8]| match line {
        [] => Ok(()),
        _ => visit(number, line).map_err(|cause| ReadError::Line(number, cause)),
    };
    let (mut number, mut partial) = (1, Vec::new());
    loop {
        let chunk = input.fill_buf()?;
        if chunk.is_empty() {
            return visit(number, &partial);
        }
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', chunk) {
            if partial.is_empty() {
                visit(number, &chunk[start..end])?;
            } else {
                partial.extend_from_slice(&chunk[start..end]);
                visit(number, &partial)?;
                partial.clear();
            }
            number += u64::from(chunk[end] == b'\n');
            start = end + 1;
        }
        if partial.len() + chunk.len() - start > LONGEST_LINE_MIB << 20 {
            let cause = format!("it is over {LONGEST_LINE_MIB} MiB long; is this a text file?");
            return Err(ReadError::Line(number, cause));
        }
        partial.extend_from_slice(&chunk[start..]);
        let length = chunk.len();
        input.consume(length);
    }
}
