//! The tests of `dryserve-reports`.

mod made;
mod summary;
