//! Metrics, plots and reports for dryserve.
//!
//! A run becomes a [`Summary`], and with a [`Timeline`] a [`RunView`], from which come the
//! terminal's [table](text_table) and the [report](report_page). Other reports are built from the
//! same [`Page`], [`Table`] and [`plot`]s, and [`OutDir`] writes them safely.
//!
//! [`read`] takes in what real engines and clients write, and [`write`](mod@write) makes a run look like them.

mod metrics;
mod out_dir;
mod page;
pub mod plot;
pub mod read;
mod run;
pub mod text;
mod timeline;
pub mod write;

pub use metrics::{
    ClassSummary, Latency, LatencyKey, Sample, Slo, SloError, Statistic, Stats, Summary,
};
pub use out_dir::{Draft, OutDir, OutError, OutFile};
pub use page::{PAGE_FILE, Page, Table};
pub use run::{
    RunView, figures, report_file_names, report_files, report_page, request_rows, summary_csv,
    summary_table, text_table, warnings, write_requests_csv,
};
pub use timeline::{Gauges, Timeline, Track};
