//! Progress and warnings on standard error.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use lowbit_model::{Progress, Unit};

/// The work goes on even if nobody reads standard error.
pub fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "warning: {message}");
}

/// A bar on a terminal, cleared when its job ends. A log gets one line for each large job instead.
#[derive(Default)]
pub struct Bar(RefCell<Option<ProgressBar>>);

const WORTH_A_LINE: u64 = 16 << 20;

impl Progress for Bar {
    fn begin(&self, job: &str, total: u64, unit: Unit) {
        if io::stderr().is_terminal() {
            let style = ProgressStyle::with_template(match unit {
                Unit::Bytes => "{msg} [{wide_bar}] {bytes}/{total_bytes}, {eta} left",
                _ => "{msg} [{wide_bar}] {pos}/{len}, {eta} left",
            });
            let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
            let bar = ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear);
            self.0.replace(Some(bar.with_message(job.to_owned())));
        } else if unit == Unit::Bytes && total >= WORTH_A_LINE {
            let _ = writeln!(io::stderr(), "{job} ({})", HumanBytes(total));
        }
    }

    fn advance(&self, units: u64) {
        if let Some(bar) = &*self.0.borrow() {
            bar.inc(units);
        }
    }

    fn end(&self) {
        self.0.take();
    }
}
