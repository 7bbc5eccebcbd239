//! The `dryserve` command.

fn main() -> std::process::ExitCode {
    dryserve::cli::main(dryserve::Registry::default())
}
