//! What stands behind the `lowbit` command's `check`, `bench`, `tune` and `warm`.

pub mod bench;
pub mod check;
mod limits;
pub mod rehearsal;
mod survey;
mod tune;
