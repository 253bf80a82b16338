//! Compiling for GPUs that are not here.

use lowbit_gpu::{Arch, Error, Source, Template, compile};

use crate::primitives::{APPLY, PIPELINE, TILE};
use crate::streams::ECHO;
use crate::support::{REVERSE, SPILL, Tests, Words, tests};

/// Only the first differs from one target of a compiler to the next.
pub const TESTS: Tests<Arch> =
    tests![the_primitives_compile_cleanly, figures_are_reported, messages_name_the_file_and_line];

fn figures_are_reported(arch: &Arch) {
    let cluster = if arch.clusters { 2 } else { 1 };
    let small = compile(arch, &REVERSE, &[4096.into(), cluster.into()]).unwrap();
    assert!(small.binary().starts_with(b"\x7fELF"));
    assert_eq!((small.threads(), small.shared_bytes(), small.cluster()), (128, 4096, cluster));
    assert_eq!((small.spill_bytes(), small.stack_bytes()), (0, 0));
    assert!((1..32).contains(&small.registers()), "{}", small.log());

    let large = compile(arch, &SPILL, &[]).unwrap();
    assert_eq!((large.threads(), large.shared_bytes()), (1024, 0));
    assert!(large.registers() >= 32 && large.spill_bytes() > 0 && large.stack_bytes() > 0, "{}", large.log());
}

fn the_primitives_compile_cleanly(arch: &Arch) {
    for compiled in [
        compile(arch, &ECHO, &[]),
        compile(arch, &PIPELINE, &[]),
        compile(arch, &APPLY, &[]),
        compile(arch, &TILE, &[]),
    ] {
        let compiled = compiled.unwrap_or_else(|error| panic!("{error}"));
        // NVRTC 12.9 warns of any target before Turing.
        let warns = |line: &str| line.contains("warning") && !line.contains("Architectures prior to");
        assert!(!compiled.log().lines().any(warns), "{}", compiled.log());
    }
}

fn messages_name_the_file_and_line(arch: &Arch) {
    const FIRST: Source =
        Source { name: "first.cuh", text: "\u{feff}// As Windows saves it.\r\n#warning heed this\r\n" };
    const HEADERS: &[Source] = &[FIRST, lowbit_gpu::source!("runtime.cu")];
    const fn report(name: &'static str, text: &'static str) -> Template {
        Template { name: "Report", source: Source { name, text }, headers: HEADERS, args: Words::DECL }
    }
    static WARNS: Template = report("warns.cu", "#include \"first.cuh\"\n#include \"runtime.cu\"");
    static FAILS: Template = report("broken.cu", "#include \"first.cuh\"\n\nint x = unknown;");

    assert!(compile(arch, &WARNS, &[]).unwrap().log().contains("heed this"));
    let Err(Error::Compile { log, .. }) = compile(arch, &FAILS, &[]) else { panic!("a broken kernel compiled") };
    assert!(log.contains("broken.cu(3)") || log.contains("broken.cu:3:"), "{log}");
}
