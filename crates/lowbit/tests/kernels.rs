//! Compiles the kernels that each GPU would launch, and prints their figures. It fails if one spills a register, or
//! if one for AMD lacks its matrix instruction. Under each of those it prints the instruction mix of its main loop.
//!
//! `cargo xtask kernels` runs it. Its first argument is an architecture, and its second part of a kernel's name. With
//! `--only-compile` before them, it takes a few kernels of each template and asks only that they compile.

mod common;
mod main_loop;

use std::io::Write;
use std::process::{Command, ExitCode};
use std::time::Instant;

use lowbit_gpu::{
    Arch, Compiled, Error, Gpu, In, Instance, Out, Param, Template, compile, compile_with_hiprtc, kernel_args, source,
};
use main_loop::MainLoop;
use rayon::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A sample compiles every template and every format for each of these.
const MAIN_TARGETS: [&str; 2] = ["sm_80", "sm_90a"];
/// The templates that multiply, and which of their parameters is the type that they multiply in.
const MULTIPLYING: [(&str, usize); 8] = [
    ("GemmPortable", 1),
    ("MergedPortable", 4),
    ("PairedPortable", 2),
    ("FlashAttention", 0),
    ("FlashPrefill", 0),
    ("ChunkedPass", 0),
    ("DeltaScan", 0),
    ("TiledGemm", 0),
];

/// What a user is told whose NVRTC is older than `mma` on fp8. `--only-compile`, which is for such releases, skips it.
const FP8_REFUSAL: &str = "fp8 activations need NVRTC 12.4";

#[derive(Clone, Copy)]
struct Target {
    arch: &'static Arch,
    /// Whether ROCm's own compiler takes clang's place.
    hiprtc: bool,
}

struct Job {
    target: Target,
    instance: Instance,
}

fn main() -> Result<ExitCode> {
    // conda-forge's ROCm needs its own libstdc++, so it is loaded before NVRTC can bring in the system's.
    drop(Gpu::hip_ordinals());
    let mut args = std::env::args().skip(1).peekable();
    let only_compile = args.next_if_eq("--only-compile").is_some();
    let archs = match args.next() {
        Some(name) => std::slice::from_ref(Arch::named(&name)?),
        None => Arch::ALL,
    };
    let filter = args.next().unwrap_or_default();
    let jobs = archs.par_iter().map(|arch| jobs(arch, &filter)).collect::<Result<Vec<_>>>()?;
    let tags = |job: &Job| if only_compile { job.code_paths() } else { job.tags() };
    let jobs = common::sample(jobs.into_iter().flatten().collect(), Job::name, tags);
    if jobs.is_empty() {
        return Err(format!("no kernel's name holds `{filter}`").into());
    }
    for (template, _) in MULTIPLYING.iter().filter(|_| filter.is_empty() && archs.len() > 1) {
        if !jobs.iter().any(|job| job.instance.template.name == *template && job.instruction().is_some()) {
            return Err(format!("no {template} would be held against its matrix instruction").into());
        }
    }

    println!("registers  shared  spilled  seconds  kernel");
    let failure = |job: &Job| job.check(only_compile).err().map(|error| format!("{}: {error}", job.name()));
    let failures: Vec<_> = jobs.iter().par_bridge().filter_map(failure).collect();
    let is_expected = |failure: &&String| only_compile && failure.contains(FP8_REFUSAL);
    let (refusals, failures): (Vec<_>, Vec<_>) = failures.iter().partition(is_expected);
    refusals.iter().for_each(|refusal| println!("skipped {refusal}"));
    failures.iter().for_each(|failure| println!("FAILED {failure}"));
    let (skipped, failed) = (refusals.len(), failures.len());
    println!("kernels: {} passed, {failed} failed, {skipped} skipped", jobs.len() - skipped - failed);
    Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn jobs(arch: &'static Arch, filter: &str) -> Result<Vec<Job>> {
    kernel_args! {
        struct Words { x: In, y: Out, len: u32 }
    }
    static SPILL: Template = Template {
        name: "Spill",
        source: source!("../../lowbit-gpu/tests/gpu/runtime.cu"),
        headers: &[],
        args: Words::DECL,
    };

    let mut instances = lowbit::check::kernels(arch.name)?;
    instances.retain(|kernel| kernel.to_string().contains(filter));
    let mut jobs = Vec::new();
    let mut targets = vec![Target { arch, hiprtc: false }];
    if is_amd(arch) {
        targets.push(Target { arch, hiprtc: true });
    }
    for target in targets {
        match target.compile(&Instance { template: &SPILL, params: Vec::new() }) {
            Err(why @ Error::NoDriver(_)) if std::env::var_os("LOWBIT_ROCM").is_none() => {
                println!("skipped {}: {why}", target.name())
            }
            Err(why) if target.hiprtc && why.to_string().contains("too old") => {
                println!("skipped {}: {why}", target.name())
            }
            Err(error) => return Err(error.into()),
            Ok(planted) if planted.spill_bytes() == 0 || stays_in_registers(&planted).is_ok() => {
                return Err(format!("a planted spill went unnoticed for {}", target.name()).into());
            }
            Ok(_) => jobs.extend(instances.iter().map(|instance| Job { target, instance: instance.clone() })),
        }
    }
    Ok(jobs)
}

fn is_amd(arch: &Arch) -> bool {
    arch.name.starts_with("gfx")
}

impl Target {
    fn name(self) -> String {
        format!("{}{}", self.arch.name, if self.hiprtc { " by hiprtc" } else { "" })
    }

    fn compile(self, instance: &Instance) -> lowbit_gpu::Result<Compiled> {
        let compiler = if self.hiprtc { compile_with_hiprtc } else { compile };
        compiler(self.arch, instance.template, &instance.params)
    }
}

impl Job {
    fn name(&self) -> String {
        format!("{} {}", self.target.name(), self.instance)
    }

    fn multiplies_in(&self) -> Option<String> {
        let (_, index) = MULTIPLYING.iter().find(|(name, _)| *name == self.instance.template.name)?;
        if self.instance.params.iter().any(|param| param.to_string() == "ScalarAccumulators") {
            return None;
        }
        Some(self.instance.params[*index].to_string().replace("Exact<", "").replace("Coarse<", "").replace('>', ""))
    }

    /// A sample has every template for each main target and each of AMD's compilers, every named parameter (such as a
    /// format) for each main target and for AMD, and for every target a matmul, attention and AMD's instructions.
    fn tags(&self) -> Vec<String> {
        let (Target { arch, hiprtc }, template) = (self.target, self.instance.template.name);
        let mut tags = Vec::new();
        if let Some(group) = MAIN_TARGETS.into_iter().find(|&name| name == arch.name).or(is_amd(arch).then_some("AMD"))
        {
            let names =
                self.instance.params.iter().filter(|param| matches!(param, Param::Name(_) | Param::Applied(..)));
            tags.extend(names.enumerate().map(|(index, name)| format!("{name} at {index} for {group}")));
            tags.push(format!("{template} for {group}, hiprtc: {hiprtc}"));
        }
        if arch.nvfp4 && self.multiplies_in().is_some_and(|name| name == "e2m1") {
            tags.push(format!("the block-scaled mma on {}", self.instance.params[0]));
        }
        if template == "GemvTma" {
            tags.push(format!("{template} for {}", arch.name));
        }
        if self.instruction().is_some() {
            tags.push(format!("{template} with AMD's instructions"));
        }
        if template == "GemmPortable" || template == "FlashAttention" && !hiprtc {
            tags.push(format!("{template} for {}", self.target.name()));
        }
        tags.extend(self.instruction().filter(|_| !hiprtc).map(|name| format!("{name} for {}", arch.name)));
        tags
    }

    /// The template and, for Hopper's own, each switch or count of one among its parameters, which choose instructions.
    fn code_paths(&self) -> Vec<String> {
        let template = self.instance.template.name;
        let mut tags = vec![template.into()];
        if template.ends_with("Tma") || template.ends_with("Wgmma") {
            for (index, param) in self.instance.params.iter().map(Param::to_string).enumerate() {
                let is_switch = ["0", "1", "true", "false", "i8", "e4m3"].contains(&&*param) || param.contains("::");
                tags.push(format!("{template} with {} at {index}", if is_switch { &param } else { "another" }));
            }
        }
        tags
    }

    /// What an AMD kernel must multiply with, as the disassembler spells it.
    fn instruction(&self) -> Option<&'static str> {
        if !is_amd(self.target.arch) {
            return None;
        }
        match self.multiplies_in()?.as_str() {
            "e2m1" => return Some("v_mfma_scale_f32_16x16x128_f8f6f4"),
            name if name.ends_with(", e2m1") => return Some("v_cvt_scalef32_pk_fp4_f32"),
            _ => {}
        }
        if self.multiplies_in()? == "e4m3" {
            let is_cdna = self.target.arch.wave == 64;
            return Some(if is_cdna { "v_mfma_f32_16x16x32_fp8_fp8" } else { "v_wmma_f32_16x16x16_fp8_fp8" });
        }
        let instructions = match self.target.arch.name {
            "gfx908" => ["v_mfma_f32_16x16x16f16", "v_mfma_f32_16x16x8bf16", "v_mfma_i32_16x16x16i8"],
            "gfx90a" => ["v_mfma_f32_16x16x16f16", "v_mfma_f32_16x16x16bf16_1k", "v_mfma_i32_16x16x16i8"],
            "gfx942" | "gfx950" => ["v_mfma_f32_16x16x16_f16", "v_mfma_f32_16x16x16_bf16", "v_mfma_i32_16x16x32_i8"],
            "gfx1030" => ["v_dot2c_f32_f16", "v_fmac_f32", "v_dot4c_i32_i8"],
            _ => ["v_wmma_f32_16x16x16_f16", "v_wmma_f32_16x16x16_bf16", "v_wmma_i32_16x16x16_iu8"],
        };
        let index = ["f16", "bf16", "i8"].iter().position(|&name| self.multiplies_in() == Some(name.into()))?;
        Some(instructions[index])
    }

    fn check(&self, only_compile: bool) -> Result<()> {
        let start = Instant::now();
        let compiled = self.target.compile(&self.instance)?;
        let seconds = start.elapsed().as_secs_f32();
        let registers = compiled.registers();
        let shared = compiled.shared_bytes();
        let spilled = compiled.spill_bytes();
        let instruction = self.instruction().filter(|_| !only_compile);
        let disassembly = if instruction.is_some() { disassemble(&compiled)? } else { String::new() };
        let mix = MainLoop::find(&disassembly).map(|main_loop| format!("\n{:39}{main_loop}", "")).unwrap_or_default();
        println!("{registers:9} {shared:7} {spilled:8} {seconds:8.1}  {}{mix}", self.name());
        if only_compile {
            return Ok(());
        }
        stays_in_registers(&compiled)?;
        match instruction {
            Some(instruction) if !disassembly.contains(instruction) => Err(format!("it has no {instruction}").into()),
            _ => Ok(()),
        }
    }
}

fn stays_in_registers(compiled: &Compiled) -> Result<()> {
    match (compiled.registers(), compiled.spill_bytes(), compiled.stack_bytes()) {
        // A report that could not be read would show no spill either.
        (0, ..) => Err("the compiler reported no registers".into()),
        (_, 0, 0) => Ok(()),
        (_, 0, stack) => Err(format!("it keeps {stack} bytes on a stack in memory").into()),
        (_, spilled, _) => Err(format!("it spills {spilled} bytes").into()),
    }
}

fn disassemble(compiled: &Compiled) -> Result<String> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(compiled.binary())?;
    let output = Command::new("llvm-objdump-22").args(["-d", "--symbolize-operands"]).arg(file.path()).output();
    Ok(String::from_utf8(output.map_err(|error| format!("cannot run llvm-objdump-22: {error}"))?.stdout)?)
}
