//! How long jobs report on themselves.

/// What a job counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unit {
    /// Bytes fetched, read or written.
    Bytes,
    /// Chunks of a text.
    Chunks,
}

/// Receives the progress of a download, a load, a conversion or a measurement. `()` ignores it.
pub trait Progress {
    /// A job of `total` units begins.
    fn begin(&self, job: &str, total: u64, unit: Unit);
    /// The current job is `units` further on.
    fn advance(&self, units: u64);
    /// The current job is complete.
    fn end(&self);
}

impl Progress for () {
    fn begin(&self, _: &str, _: u64, _: Unit) {}
    fn advance(&self, _: u64) {}
    fn end(&self) {}
}
