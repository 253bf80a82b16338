//! The `lowbit` command. Results go to standard output; progress, logs and errors to standard error.

mod args;
mod commands;
mod progress;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{ArgAction, Parser};
use tracing::Level;

/// Low-precision kernels for language models, and a runner that shows them at work.
#[derive(Parser)]
#[command(name = "lowbit", version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
    /// Log what is compiled and chosen; twice for more
    #[arg(short, long, global = true, action = ArgAction::Count)]
    verbose: u8,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let level = [Level::WARN, Level::DEBUG].get(usize::from(cli.verbose)).copied().unwrap_or(Level::TRACE);
    tracing_subscriber::fmt().with_writer(io::stderr).with_max_level(level).without_time().with_target(false).init();

    match cli.command.run() {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all that it wants, as with `lowbit run | head`.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            // With standard error gone too, the status is all that is left to tell.
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
