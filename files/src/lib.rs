//! Opening the text files that users give, in the same way for every crate.
//!
//! A file may be a pipe, may be gzipped whatever its name, and may start with a byte-order mark, as
//! UTF-16 from Windows does. Errors do not name the file: the caller adds that.

pub mod journal;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Take};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use serde::de::DeserializeOwned;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// What any gzip file may inflate to.
const FREE_INFLATION_BYTES: u64 = 16 << 20;
/// How many times its own size a gzip file may inflate to beyond that.
const MAX_INFLATION: u64 = 150;

/// The file's text as a stream of UTF-8. Invalid bytes are passed on as they are.
pub fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::new(File::open(path)?.take(u64::MAX));
    let bytes: Box<dyn Read> = if file.fill_buf()?.starts_with(&GZIP_MAGIC) {
        Box::new(LimitedGzip {
            decoder: MultiGzDecoder::new(file),
            inflated_bytes: 0,
        })
    } else {
        Box::new(file)
    };
    let text = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes);
    Ok(Box::new(text))
}

/// The file's whole text. It is an error for that to be over `limit_mib`.
pub fn read_text(path: &Path, limit_mib: u64) -> io::Result<String> {
    let limit_bytes = limit_mib << 20;
    let mut bytes = Vec::new();
    open(path)?.take(limit_bytes + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit_bytes {
        return Err(io::Error::other(format!(
            "is over the limit of {limit_mib} MiB"
        )));
    }
    String::from_utf8(bytes).map_err(|_| io::Error::other("it is not valid UTF-8"))
}

/// The one JSON document in a file of at most `limit_mib`.
pub fn read_json<T: DeserializeOwned>(path: &Path, limit_mib: u64) -> io::Result<T> {
    Ok(serde_json::from_str(&read_text(path, limit_mib)?)?)
}

/// A gzip stream that fails once it has inflated further than real data does.
struct LimitedGzip {
    /// The `Take` limits nothing: it counts the compressed bytes.
    decoder: MultiGzDecoder<BufReader<Take<File>>>,
    inflated_bytes: u64,
}

impl Read for LimitedGzip {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer).map_err(|error| {
            io::Error::other(format!("the gzip data is truncated or damaged ({error})"))
        })?;
        self.inflated_bytes += count as u64;
        let compressed_bytes = u64::MAX - self.decoder.get_ref().get_ref().limit();
        if self.inflated_bytes > FREE_INFLATION_BYTES.max(compressed_bytes * MAX_INFLATION) {
            return Err(io::Error::other(format!(
                "the gzip data inflates past the limit of {MAX_INFLATION} times its size: if it \
                 is genuine, unpack it first"
            )));
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn read_back(bytes: &[u8], limit_mib: u64) -> io::Result<String> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(file.path(), bytes)?;
        read_text(file.path(), limit_mib)
    }

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn every_encoding_gives_the_same_text() {
        let utf16 = b"\xff\xfea\0b\0";
        for bytes in [
            b"ab",
            &b"\xef\xbb\xbfab"[..],
            utf16,
            &gzip(b"ab"),
            &gzip(utf16),
        ] {
            assert_eq!(read_back(bytes, 1).unwrap(), "ab");
        }
    }

    #[test]
    fn oversized_and_damaged_files_are_errors() {
        let error = |bytes: &[u8], limit_mib| read_back(bytes, limit_mib).unwrap_err().to_string();
        let packed = gzip(&vec![b'a'; 20 << 20]);
        assert!(error(&packed, 1).contains("over the limit of 1 MiB"));
        assert!(error(&packed, 64).contains("inflates past the limit"));
        assert!(error(&packed[..20], 1).contains("truncated or damaged"));
        assert!(error(b"abc\xff", 1).contains("not valid UTF-8"));
    }
}
