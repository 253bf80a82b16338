//! On a GPU one launch is the prologue of all the parts of a matmul.

use lowbit_formats::paro::GROUP;
use lowbit_gpu::{In, Out, Param, Scratch, Stream, Template, kernel_args};

use super::plan::Shape;
use super::prepare::{Rows, SCRATCH_ALIGNMENT};
use super::producer::Production;
use super::producer::gpu::ProducerArgs;
use super::{Prologue, by_token};
use crate::error::require;
use crate::kernel::template;
use crate::ops::comm::link::{LinkArgs, MAX_WAITING_BLOCKS};
use crate::ops::linear::operand::Operand;
use crate::ops::linear::{Each, MAX_PARTS};
use crate::ops::quantize::grid::Grid;
use crate::{Activations, DType, Input, Result, View};

kernel_args! {
    struct PrologueArgs {
        producer: ProducerArgs,
        x: In,
        out: Out,
        tables: [In; MAX_PARTS],
        /// In elements.
        strides: [u64; 2],
        /// In bytes.
        out_stride: u64,
        grid: Grid,
        /// Those of each part's rotation.
 rounds: [u32; MAX_PARTS],
        m: u32,
        k: u32,
        /// Those of a row, and any more that fill its last chunk.
        groups: u32,
        part_blocks: u32,
        /// The blocks that share a row, where blocks take rows.
        slices: u32,
        /// The batches of tokens that a team takes, where teams take groups.
        repeats: u32,
    }

    struct LinkedArgs { prologue: PrologueArgs, link: LinkArgs }
}

const _: () = assert!(MAX_PARTS <= MAX_WAITING_BLOCKS);

static PROLOGUE: Template = template("Prologue", "ops/linear/prologue/prologue.cu", PrologueArgs::DECL);
static LINKED: Template = template("LinkedPrologue", "ops/linear/prologue/linked.cu", LinkedArgs::DECL);

/// The kernel counts its teams' tasks in 32 bits.
const MAX_TASKS: usize = 1 << 30;

/// As [`Rows::prepared`], for each of up to [`MAX_PARTS`] prologues of one kind of activations. Those with one rotation
/// share their rows. If `x` is the output of a production, that is run too.
pub(crate) fn run_prologues(
    stream: &Stream,
    x: Input,
    production: Option<&Production>,
    prologues: &[Prologue],
    operand: Operand,
    reserved: usize,
) -> Result<(Each<Rows>, Option<Scratch>)> {
    // An `Encoded` holds MXFP4's values, and encoding those again changes none.
    let rounds_anyway = matches!(operand, Operand::Mxfp4 | Operand::HadamardInt8);
    if production.is_none() && prologues.iter().all(|prologue| !prologue.is_needed) && !rounds_anyway {
        let (rows, scratch) = Rows::prepared(stream, x, operand, reserved)?;
        return Ok((prologues.iter().map(|_| rows).collect(), scratch));
    }

    let rotation_of = |prologue: &Prologue| prologue.rotation.map(std::ptr::from_ref);
    let mut distinct = Each::<Prologue>::new();
    let mut copy_of_each = Each::new();
    for prologue in prologues {
        let earlier = distinct.iter().position(|other| rotation_of(other) == rotation_of(prologue));
        copy_of_each.push(earlier.unwrap_or(distinct.len()));
        if earlier.is_none() {
            distinct.push(*prologue);
        }
    }

    let count = x.view.shape()[0];
    let bytes = row_bytes(operand, x.view.shape()[1]);
    let stride = bytes + operand.tail_bytes();
    let start = |copy: usize| reserved.next_multiple_of(SCRATCH_ALIGNMENT) + copy * count * stride;
    let scratch = stream.scratch(start(distinct.len()))?;
    // SAFETY: the scratch was sized for it.
    unsafe { launch(stream, x.view, production, &distinct, Some(operand), stream.output(&scratch, start(0))) }?;
    let rows = |copy| Rows { start: stream.output(&scratch, start(copy)).into(), count, stride, bytes };
    Ok((copy_of_each.into_iter().map(rows).collect(), Some(scratch)))
}

/// K is whole spans of 32, since it takes a block format or a rotation to need a prologue.
fn row_bytes(operand: Operand, k: usize) -> usize {
    operand.float().map_or(operand.row_bytes(k), |dtype| k * dtype.size())
}

/// `Scales` in store.cuh.
fn scales(activations: Activations) -> &'static str {
    match activations {
        Activations::Auto | Activations::Native | Activations::Int8Hadamard => "Scales::NONE",
        Activations::Mxfp4 => "Scales::MXFP4",
        Activations::Int8 => "Scales::BLOCK",
        Activations::Int8Group | Activations::Fp8 => "Scales::GROUP",
        Activations::Int8Token | Activations::Fp8Token => "Scales::TOKEN",
    }
}

/// Runs a producer alone.
pub(crate) fn produce(stream: &Stream, production: &Production) -> Result<()> {
    let prologue = Prologue::rounding(Activations::Native);
    // SAFETY: with no operand there is no copy.
    unsafe { launch(stream, production.out.view(), Some(production), &[prologue], None, Out::NULL) }
}

/// Runs the production of the matrix `x` if it has one, and if there is an operand writes a copy of `x` for each
/// prologue, one after another.
///
/// # Safety
/// With an operand, `out` is this stream's address of that many rows of `row_bytes` with their tails, aligned to 16,
/// and 32 divides K. Any rotation has K channels.
pub(crate) unsafe fn launch(
    stream: &Stream,
    x: View,
    production: Option<&Production>,
    prologues: &[Prologue],
    operand: Option<Operand>,
    out: Out,
) -> Result<()> {
    let [m, k] = [x.shape()[0], x.shape()[1]];
    if k == 0 {
        return Ok(());
    }
    let activations = prologues[0].activations;
    let numbers = if operand == Some(Operand::HadamardInt8) { Some(Grid::HADAMARD) } else { Grid::of(activations) };
    let scales_by_token = numbers.is_some_and(|numbers| numbers.span == 0);
    let out_stride = operand.map_or(0, |operand| row_bytes(operand, k) + operand.tail_bytes());
    let only_rounds = production.is_none() && prologues.iter().all(|prologue| prologue.rotation.is_none());
    if let Some(to @ (_, Operand::Float(DType::Bf16) | Operand::TokenFp8 | Operand::HadamardInt8)) =
        numbers.zip(operand)
        && only_rounds
        && scales_by_token
        && k <= by_token::MAX_COLUMNS
    {
        // SAFETY: the caller's promise. Codes are chosen only for a K of whole chunks.
        return unsafe { by_token::round(stream, x, to, out, out_stride) };
    }

    let link = production.and_then(Production::link);
    let producer = production.map(|production| ProducerArgs::new(stream, production));
    // The last template arguments, if the operands are regular enough for a kernel to be compiled for them.
    let types = match producer {
        Some(producer) => producer.types(k),
        None => Rows::of(&x, x.input(stream)).map(|_| Vec::new()),
    };
    let mut tables = [In::NULL; MAX_PARTS];
    let mut rounds = [0; MAX_PARTS];
    for (index, prologue) in prologues.iter().enumerate() {
        if let Some(rotation) = prologue.rotation {
            (tables[index], rounds[index]) = rotation.tables(stream);
        }
    }
    let most_rounds = rounds.into_iter().max().unwrap_or(0);

    let shape = Shape {
        m,
        groups: k.next_multiple_of(operand.map_or(1, Operand::chunk_depth)).div_ceil(GROUP),
        parts: prologues.len(),
        sms: stream.gpu().sm_count() as usize,
        scales_by_token,
        normalises_rows: production.is_some_and(Production::measures_rows),
        rotates: most_rounds > 0,
        is_linked: link.is_some(),
        can_batch: operand.is_some() && types.is_some(),
    };
    let fits = shape.batches() * shape.groups <= MAX_TASKS;
    require!(fits, Shape, "linear", "x is {:?}, which is too large to round or rotate", x.shape());

    let source = production.map_or(x.dtype().into(), Production::kind);
    let target = operand.map_or("void".into(), Operand::element);
    let mut params = vec![source, target, shape.batch_tokens().into(), scales(activations).into(), most_rounds.into()];
    match types {
        Some(types) => params.extend(types),
        None if production.is_some() => params.extend([Param::from("Any"); 3]),
        None => params.push("Any".into()),
    }
    let kernel = stream.gpu().kernel(if link.is_some() { &LINKED } else { &PROLOGUE }, &params)?;
    let grid = shape.grid(kernel.threads() as usize);
    let blocks = (shape.parts * grid.blocks_per_part) as u64;

    let args = PrologueArgs {
        producer: producer.unwrap_or(ProducerArgs::ABSENT),
        x: x.input(stream),
        out,
        tables,
        strides: [x.strides()[0] as u64, x.strides()[1] as u64],
        out_stride: out_stride as u64,
        grid: numbers.unwrap_or(Grid::NONE),
        rounds,
        m: m as u32,
        k: k as u32,
        groups: shape.groups as u32,
        part_blocks: grid.blocks_per_part as u32,
        slices: grid.slices as u32,
        repeats: grid.repeats as u32,
    };
    // SAFETY: the kernel touches `x` and the production's operands within their shape, reads the tables of its groups,
    // and writes the caller's rows. A link was checked to have room for `x`, and its two mailboxes are alike.
    unsafe {
        match link {
            None => stream.launch(&kernel, blocks, &args)?,
            Some(link) => stream.launch(&kernel, blocks, &LinkedArgs { prologue: args, link: link.args(stream)? })?,
        }
    }
    Ok(())
}
