//! The harness of the conformance suite and the benchmarks: trials, guard zones and timing. It knows no op.
//!
//! Outputs start as NaN between guard zones, and inputs lie among NaNs, so an element that is missed, overrun or read
//! from outside shows in the result.

mod accuracy;
mod array;
mod case;
mod far;
mod fenced;
mod gates;
mod measurement;
mod random;
mod timing;
mod trial;

pub(crate) use accuracy::{SAMPLED_ROWS, poison, sampled_rows_error, spread};
pub(crate) use array::{Array, INTEGERS, Lie, NUMBERS, REALS, held, indices};
pub use case::{Case, Outcome, with_wave_order};
pub(crate) use case::{Needs, sweep};
pub(crate) use far::{Far, far};
pub(crate) use fenced::{Fenced, Placement};
pub(crate) use gates::{OTHER_GATES, gate_in_f64};
pub use measurement::{Measurement, Options};
pub(crate) use measurement::{Report, Timed, by_device, or};
pub(crate) use random::{Random, round_all, round_to};
pub(crate) use timing::{COLD_BYTES, cold_copies, on_all_cores, time};
pub(crate) use trial::{Trial, bound, relative_error};
