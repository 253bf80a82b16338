//! What stands behind the `lowbit` command's `check`, `bench`, `tune` and `warm`.

pub mod bench;
mod limits;
pub mod rehearsal;
pub(crate) mod survey;
mod tune;
