//! The sizes past which input is refused. All are far above what real traces need.

use dryserve_sim::Nanos;

/// The most requests in a workload.
pub const MAX_REQUESTS: usize = 100_000_000;
/// The longest span of arrivals, and the longest think time: ten years.
pub const MAX_SPAN: Nanos = Nanos(3_653 * 86_400 * 1_000_000_000);
/// The longest row of a table.
pub const MAX_ROW_BYTES: usize = 4 << 20;
/// The longest JSON line or document.
pub const MAX_JSON_BYTES: usize = 256 << 20;
/// The most hash ids in one request.
pub const MAX_HASH_IDS: usize = 1 << 23;
/// The most classes in a mix.
pub const MAX_CLASSES: usize = 1_000;
