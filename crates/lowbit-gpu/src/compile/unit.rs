//! Joins files into the one text that a compiler reads.

use std::fmt::Write;

use super::Toolchain;
use crate::arch::Family;
use crate::{Arch, Source, Template};

macro_rules! device {
    ($path:literal) => {
        Source { name: $path, text: include_str!(concat!("../../device/", $path)) }
    };
}

const BASE: Source = device!("base.cuh");
const SIM_INTERFACE: Source = device!("sim/interface.h");

/// The source of `instance`, a type made from `template`.
pub(super) fn kernel(toolchain: Toolchain, arch: &Arch, template: &Template, instance: &str) -> String {
    let primitives: &[Source] = match (arch.family, toolchain == Toolchain::Simulator) {
        (Family::Nvidia, false) if arch.uses_sm90_instructions() => {
            &[device!("ptx.cuh"), device!("ptx_sm90.cuh"), device!("nvidia.cuh")]
        }
        (Family::Nvidia, false) => &[device!("ptx.cuh"), device!("nvidia.cuh")],
        (Family::Nvidia, true) => &[SIM_INTERFACE, device!("sim/ptx.cuh"), device!("nvidia.cuh")],
        (Family::Cdna | Family::Rdna, false) => &[device!("amd.cuh")],
        (Family::Cdna | Family::Rdna, true) => &[SIM_INTERFACE, device!("sim/amdgcn.cuh"), device!("amd.cuh")],
    };
    let matrix = match arch.family {
        _ if !arch.matrix_cores => device!("matrix/dots.cuh"),
        Family::Nvidia => device!("matrix/mma.cuh"),
        Family::Cdna => device!("matrix/mfma.cuh"),
        Family::Rdna => device!("matrix/wmma.cuh"),
    };
    let Template { name, sources, args } = template;
    let choice = format!(
        "namespace entry {{ using Kernel = lowbit::{instance}; using Args = lowbit::{}; }}\n#define LOWBIT_ENTRY {name}",
        args.name
    );

    let mut unit = Unit::default();
    unit.file("architecture", &format!("constexpr int WAVE = {}, ISA = {};", arch.wave, arch.isa));
    unit.files(&[BASE]).files(primitives).files(&[device!("common.cuh"), matrix]);
    unit.file(args.name, &args.to_string()).files(sources);
    unit.file("parameters", &choice).files(&[device!("entry.cuh")]).finish()
}

pub(super) fn simulator_library() -> String {
    let files = [
        BASE,
        SIM_INTERFACE,
        device!("sim/block.cpp"),
        device!("sim/memory.cpp"),
        device!("sim/scheduler.cpp"),
        device!("sim/numbers.cpp"),
        device!("sim/matrix.cpp"),
    ];
    Unit::default().files(&files).finish()
}

#[derive(Default)]
struct Unit(String);

impl Unit {
    fn file(&mut self, name: &str, text: &str) -> &mut Self {
        // Rust quotes a path as C++ does. A byte order mark is legal only at the very start.
        let _ = writeln!(self.0, "#line 1 {name:?}\n{}", text.trim_start_matches('\u{feff}'));
        self
    }

    fn files(&mut self, sources: &[Source]) -> &mut Self {
        sources.iter().fold(self, |unit, source| unit.file(source.name, source.text))
    }

    fn finish(&self) -> String {
        format!("namespace lowbit {{\n{}}}\n", self.0)
    }
}
