//! Joins files into the one text that a compiler reads.
//!
//! Includes are followed here and not by the compilers. So all of them see the same text, none reads the disk, and a
//! hash of that text is a complete key for the cache.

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
    let Template { name, source, headers, args } = template;
    let choice = format!(
        "namespace entry {{ using Kernel = lowbit::{instance}; using Args = lowbit::{}; }}\n#define LOWBIT_ENTRY {name}",
        args.name
    );

    let mut unit = Unit::default();
    unit.file("architecture", &format!("constexpr int WAVE = {}, ISA = {};", arch.wave, arch.isa));
    if arch.tma {
        unit.file("architecture", &format!("constexpr int SHARED_PER_SM = {};", arch.shared_per_sm));
    }
    unit.files(&[BASE]).files(primitives).files(&[device!("common.cuh"), matrix]);
    unit.file(args.name, &args.to_string()).file_with_includes(source, headers);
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
struct Unit {
    text: String,
    included: Vec<&'static str>,
}

impl Unit {
    fn file(&mut self, name: &str, text: &str) -> &mut Self {
        self.mark_line(name, 1);
        self.push_line(without_byte_order_mark(text));
        self
    }

    fn files(&mut self, sources: &[Source]) -> &mut Self {
        for source in sources {
            self.file(source.name, source.text);
        }
        self
    }

    /// Adds a file unless it is there already, with the text of each of the `headers` that it includes.
    fn file_with_includes(&mut self, source: &Source, headers: &[Source]) {
        if self.included.contains(&source.name) {
            return;
        }
        self.included.push(source.name);
        self.mark_line(source.name, 1);
        for (line, number) in without_byte_order_mark(source.text).lines().zip(1..) {
            if let Some(path) = included_path(line) {
                let name = resolve(source.name, path);
                match headers.iter().find(|header| header.name == name) {
                    Some(header) => self.file_with_includes(header, headers),
                    None => self.push_line(&format!("#error there is no file {name:?} to include")),
                }
                self.mark_line(source.name, number + 1);
            } else if line.trim() == "#pragma once" {
                // It is there for editors. A compiler would warn of it in the one file that it sees.
                self.push_line("");
            } else {
                self.push_line(line);
            }
        }
    }

    /// Makes the compiler's messages count the next line as this one.
    fn mark_line(&mut self, file: &str, number: usize) {
        // Rust quotes a path as C++ does.
        self.push_line(&format!("#line {number} {file:?}"));
    }

    fn push_line(&mut self, line: &str) {
        self.text.push_str(line);
        self.text.push('\n');
    }

    fn finish(&self) -> String {
        format!("namespace lowbit {{\n{}}}\n", self.text)
    }
}

/// The mark is legal only at the very start of the whole text.
fn without_byte_order_mark(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}

/// The path in a line `#include "path"`.
fn included_path(line: &str) -> Option<&str> {
    let directive = line.trim_start().strip_prefix('#')?.trim_start();
    let quoted = directive.strip_prefix("include")?.trim_start().strip_prefix('"')?;
    Some(quoted.split_once('"')?.0)
}

/// The name of the file that `path` leads to from the folder of the file `from`.
fn resolve(from: &str, path: &str) -> String {
    let mut parts: Vec<_> = from.split('/').collect();
    parts.pop();
    for part in path.split('/') {
        if part == ".." && parts.last().is_some_and(|&folder| folder != "..") {
            parts.pop();
        } else if part != "." {
            parts.push(part);
        }
    }
    parts.join("/")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn joined(files: &[Source]) -> String {
        let mut unit = Unit::default();
        unit.file_with_includes(&files[0], files);
        unit.text
    }

    #[test]
    fn each_include_is_followed_once_from_its_own_folder() {
        let text = joined(&[
            Source {
                name: "op/gpu/main.cu",
                text: "#include \"../a.cuh\"\r\n#include \"../../b.cuh\"  // why\r\nmain",
            },
            Source { name: "op/a.cuh", text: "#pragma once\n#include \"../b.cuh\"\na" },
            Source { name: "b.cuh", text: "\u{feff}#include \"op/a.cuh\"\nb" },
            Source { name: "op/gpu/b.cuh", text: "unused" },
        ]);
        let code = Vec::from_iter(text.lines().filter(|line| !line.is_empty() && !line.starts_with("#line")));
        assert_eq!(code, ["b", "a", "main"]);
        assert!(text.contains("#line 3 \"op/a.cuh\"\na\n") && text.ends_with("#line 3 \"op/gpu/main.cu\"\nmain\n"));
    }

    #[test]
    fn a_path_that_leads_nowhere_is_an_error_on_its_line() {
        let text = joined(&[Source { name: "main.cu", text: "\n#include \"../main.cu\"" }]);
        assert!(text.starts_with("#line 1 \"main.cu\"\n\n#error there is no file \"../main.cu\""), "{text}");
    }
}
