//! The `lowbit` command. Results go to standard output; progress, logs and errors to standard error.
//!
//! It is a library only so that the Python package can hold it too.

mod args;
mod commands;
mod output;
mod progress;

use std::ffi::OsString;
use std::io::{self, Write};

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

/// Runs the command once, and gives the exit status. The first argument is the program's name.
#[doc(hidden)]
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let cli = Cli::parse_from(arguments);
    let level = [Level::WARN, Level::DEBUG].get(usize::from(cli.verbose)).copied().unwrap_or(Level::TRACE);
    let log = tracing_subscriber::fmt().with_writer(io::stderr).with_max_level(level).without_time().with_target(false);
    // Reporting that standard error is closed, on standard error, would panic.
    log.log_internal_errors(false).init();

    match cli.command.run().and_then(|()| Ok(io::stdout().flush()?)) {
        Ok(()) => 0,
        // The reader has all that it wants, as with `lowbit run | head`.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) => 0,
        Err(error) => {
            // With standard error gone too, the status is all that is left to tell.
            let _ = writeln!(io::stderr(), "error: {error:#}");
            1
        }
    }
}
