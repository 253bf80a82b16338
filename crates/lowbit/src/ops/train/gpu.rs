use lowbit_gpu::{In, Out, Param, Stream, Template, kernel_args};

use super::{Entry, Rule, Settings, Sweep};
use crate::kernel::elements::device::Operand;
use crate::kernel::{VECTOR_BYTES, template};
use crate::{DType, Result, View};

/// The entries of one launch: a power of two, for which the arguments stay under 4 KiB.
const LIST: usize = 64;

kernel_args! {
    struct ListEntry { data: [In; 5], len: u64, first_block: u32, aligned: u32 }

    struct SweepArgs {
        settings: Settings,
        limit: f32,
        factor: Operand,
        skip: In,
        word: Out,
        entries: [ListEntry; LIST],
    }

    struct CountArgs { skip: In, steps: Out }
}

static SWEEP: Template = template("Sweep", "ops/train/sweep.cu", SweepArgs::DECL);
static COUNT: Template = template("CountStep", "ops/train/count_step.cu", CountArgs::DECL);

/// The operands that the kernel takes.
fn operands<'a>(entry: &'a Entry) -> [Option<View<'a>>; 5] {
    let mut views = entry.views();
    views[1] = views[1].or(views[0]);
    views
}

fn types(entry: &Entry) -> [Option<DType>; 5] {
    operands(entry).map(|view| view.map(|view| view.dtype()))
}

pub(super) fn sweep(stream: &Stream, sweep: Sweep, mut entries: Vec<Entry>) -> Result<()> {
    entries.sort_by_cached_key(|entry| types(entry).map(|dtype| dtype.map(DType::code)));
    let mut lists = entries.chunk_by(|a, b| types(a) == types(b)).flat_map(|alike| alike.chunks(LIST));
    lists.try_for_each(|list| launch(stream, &sweep, list))?;
    if let (Rule::Adam, Some(steps)) = (sweep.rule, &sweep.word) {
        let args = CountArgs { skip: Operand::optional(stream, sweep.skip).data, steps: steps.output(stream) };
        // SAFETY: the kernel touches one word of each.
        unsafe { stream.launch(&stream.gpu().kernel(&COUNT, &[])?, 1, &args) }?;
    }
    Ok(())
}

fn launch(stream: &Stream, sweep: &Sweep, list: &[Entry]) -> Result<()> {
    let types = types(&list[0]);
    let largest = types.iter().flatten().map(|dtype| dtype.size()).max().unwrap_or(1);
    let width = VECTOR_BYTES / largest;
    // Enough bytes in flight for each thread.
    let (rule, vectors): (_, usize) = match sweep.rule {
        Rule::Copy => ("Rule::Copy", 4),
        Rule::Unscale => ("Rule::Unscale", 4),
        Rule::Sgd => ("Rule::Sgd", 2),
        Rule::Adam => ("Rule::Adam", 1),
    };
    let named = types.map(|dtype| dtype.map_or("Absent".into(), Param::from));
    let kernel = stream.gpu().kernel(&SWEEP, &[&[rule.into(), width.into(), vectors.into()], &named[..]].concat())?;

    let past_the_end = ListEntry { data: [In::NULL; 5], len: 0, first_block: u32::MAX, aligned: 0 };
    let mut entries = [past_the_end; LIST];
    let mut blocks = 0;
    for (slot, entry) in entries.iter_mut().zip(list) {
        let operands = operands(entry).map(|view| Operand::optional(stream, view).in_vectors(width, 1, [].into_iter()));
        let data = operands.map(|operand| operand.data);
        let aligned = operands.iter().all(|operand| operand.aligned != 0);
        *slot = ListEntry { data, len: entry.len() as u64, first_block: blocks as u32, aligned: aligned.into() };
        blocks += entry.len().div_ceil(kernel.threads() as usize * vectors * width) as u64;
    }
    let args = SweepArgs {
        settings: sweep.settings,
        limit: list[0].limit(),
        factor: Operand::optional(stream, sweep.factor),
        skip: Operand::optional(stream, sweep.skip).data,
        word: sweep.word.as_ref().map_or(Out::NULL, |word| word.output(stream)),
        entries,
    };
    // SAFETY: the kernel touches one word of each scalar, and `len` elements of an entry's tensors, which have no gaps.
    Ok(unsafe { stream.launch(&kernel, blocks, &args) }?)
}
