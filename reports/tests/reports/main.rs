//! The tests of `dryserve-reports`.

mod made;
mod out_dir;
mod report;
mod summary;
