//! The instructions of an AMD kernel's main loop, which are all that shows its speed without the GPU.

use std::collections::HashMap;
use std::fmt;

/// The loop with the most matrix instructions.
pub struct MainLoop<'a> {
    instructions: Vec<&'a str>,
}

impl<'a> MainLoop<'a> {
    /// From the output of `llvm-objdump -d --symbolize-operands`. `None` if no loop has a matrix instruction.
    pub fn find(disassembly: &'a str) -> Option<Self> {
        let mut instructions = Vec::new();
        let mut labels = HashMap::new();
        let mut loops = Vec::new();
        for line in disassembly.lines() {
            let text = line.split_once("//").map_or(line, |(text, _)| text).trim();
            if let Some((_, label)) = text.strip_suffix(">:").and_then(|text| text.split_once('<')) {
                labels.insert(label, instructions.len());
                continue;
            }
            instructions.push(text);
            // Only a label that has been passed is known, so this finds the branches that go back.
            if let Some(&start) = text.split_once(' ').and_then(|(_, target)| labels.get(target)) {
                loops.push(Self { instructions: instructions[start..].into() });
            }
        }
        loops.retain(|each| each.count(is_matrix) > 0);
        // Of equals, `max_by_key` takes the last, and an inner loop ends first.
        loops.into_iter().rev().max_by_key(|each| each.count(is_matrix))
    }

    fn count(&self, is_counted: impl Fn(&str) -> bool) -> usize {
        self.instructions.iter().filter(|instruction| is_counted(instruction)).count()
    }
}

fn is_matrix(instruction: &str) -> bool {
    instruction.starts_with("v_mfma") || instruction.starts_with("v_wmma")
}

/// How many loads from global memory may still be in flight after this instruction, if it waits for any.
fn loads_left(instruction: &str) -> Option<u32> {
    if let Some((_, rest)) = instruction.split_once("vmcnt(") {
        return rest.split_once(')')?.0.parse().ok();
    }
    let (name, count) = instruction.split_once(" 0x")?;
    let count = u32::from_str_radix(count, 16).ok()?;
    match name {
        "s_wait_loadcnt" => Some(count),
        "s_wait_loadcnt_dscnt" => Some(count >> 8),
        _ => None,
    }
}

impl fmt::Display for MainLoop<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let matrix = self.count(is_matrix);
        let named = |prefixes: &[&str]| self.count(|text| prefixes.iter().any(|prefix| text.starts_with(prefix)));
        let [vector, moves, lds] =
            [named(&["v_"]) - matrix, named(&["v_mov", "v_dual_mov", "v_accvgpr"]), named(&["ds_"])]
                .map(|count| count as f32 / matrix as f32);
        write!(f, "{matrix} matrix instructions, each with {vector:.1} vector ({moves:.1} moves) and {lds:.1} LDS; ")?;

        let barriers = named(&["s_barrier"]) - named(&["s_barrier_wait"]);
        let loads = named(&["global_load", "flat_load", "buffer_load"]);
        let waits = self.count(|text| loads_left(text).is_some());
        let waits_for_all = self.count(|text| loads_left(text) == Some(0));
        write!(f, "{barriers} barriers; {loads} global loads, {waits} waits for them, {waits_for_all} for all")
    }
}
