//! On a GPU one launch stages the activations of all the parts of a product.

use lowbit_formats::paro::GROUP;
use lowbit_gpu::{In, Out, Param, Scratch, Stream, Template, kernel_args};

use super::Prologue;
use super::prepare::Rows;
use super::producer::Production;
use super::producer::gpu::ProducerArgs;
use crate::error::require;
use crate::kernel::template;
use crate::ops::comm::link::{LinkArgs, MAX_WAITING_BLOCKS};
use crate::ops::linear::operand::Operand;
use crate::ops::linear::{Each, MAX_PARTS};
use crate::ops::quantize::grid::Grid;
use crate::{Activations, Input, Result, View};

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
        stages: [u32; MAX_PARTS],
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

    struct LinkedArgs { stage: PrologueArgs, link: LinkArgs }
}

const _: () = assert!(MAX_PARTS <= MAX_WAITING_BLOCKS);

static PROLOGUE: Template = template("Prologue", "ops/linear/prologue/prologue.cu", PrologueArgs::DECL);
static LINKED: Template = template("LinkedPrologue", "ops/linear/prologue/linked.cu", LinkedArgs::DECL);

/// The lanes that take a group.
const TEAM: usize = 32;
/// The teams that fit on a unit: beside a product, and alone.
const TEAMS_BESIDE: usize = 8;
const TEAMS_ALONE: usize = 16;

/// As [`Rows::prepared`], for each of up to [`MAX_PARTS`] stages of one kind of activations. Those with one rotation
/// share their rows. If `x` is the output of a production, that is run too, and one of the stages is needed.
pub(crate) fn staged<'a>(
    stream: &Stream,
    (x, production): (Input, Option<&Production>),
    stages: &[Prologue<'a>],
    operand: Operand,
    reserved: usize,
) -> Result<(Each<Rows>, Option<Scratch>)> {
    // An `Encoded` holds MXFP4's values, and encoding those again changes none.
    if stages.iter().all(|stage| !stage.is_needed) && operand != Operand::Mxfp4 {
        let (rows, scratch) = Rows::prepared(stream, x, operand, reserved)?;
        return Ok((stages.iter().map(|_| rows).collect(), scratch));
    }
    let mut distinct = Vec::<Prologue>::new();
    let mut copy_of = |&stage: &Prologue<'a>| {
        let address = |stage: &Prologue| stage.rotation.map(std::ptr::from_ref);
        distinct.iter().position(|other| address(other) == address(&stage)).unwrap_or_else(|| {
            distinct.push(stage);
            distinct.len() - 1
        })
    };
    let copies = Vec::from_iter(stages.iter().map(&mut copy_of));
    let (count, bytes) = (x.view.shape()[0], row_bytes(operand, x.view.shape()[1]));
    let stride = bytes + operand.tail_bytes();
    let start = |copy: usize| reserved.next_multiple_of(256) + copy * count * stride;
    let scratch = stream.scratch(start(distinct.len()))?;
    // SAFETY: the scratch was sized for it.
    unsafe { launch(stream, (x.view, production), &distinct, Some(operand), stream.output(&scratch, start(0))) }?;
    let rows = |copy| Rows { start: stream.output(&scratch, start(copy)).into(), count, stride, bytes };
    Ok((copies.into_iter().map(rows).collect(), Some(scratch)))
}

/// K is whole spans of 32, since it takes a block format or a rotation to need a stage.
fn row_bytes(operand: Operand, k: usize) -> usize {
    operand.float().map_or(operand.row_bytes(k), |dtype| k * dtype.size())
}

/// `Scales` in store.cuh.
fn scales(activations: Activations) -> &'static str {
    match activations {
        Activations::Auto | Activations::Native => "Scales::NONE",
        Activations::Mxfp4 => "Scales::MXFP4",
        Activations::Int8 => "Scales::BLOCK",
        Activations::Int8Group | Activations::Fp8 => "Scales::GROUP",
        Activations::Int8Token | Activations::Fp8Token => "Scales::TOKEN",
    }
}

/// Runs a producer alone.
pub(crate) fn produce(stream: &Stream, production: &Production) -> Result<()> {
    let x = (production.out.view(), Some(production));
    // SAFETY: with no operand there is no copy.
    unsafe { launch(stream, x, &[Prologue::rounding(Activations::Native)], None, Out::NULL) }
}

/// Runs the production of the matrix `x` if it has one, and if there is an operand writes a copy of `x` for each stage,
/// one after another.
///
/// # Safety
/// With an operand, `out` is this stream's address of that many rows of `row_bytes` with their tails, aligned to 16,
/// and 32 divides K. Any rotation has K channels.
pub(crate) unsafe fn launch(
    stream: &Stream,
    (x, production): (View, Option<&Production>),
    stages: &[Prologue],
    operand: Option<Operand>,
    out: Out,
) -> Result<()> {
    let ([m, k], grid) = ([x.shape()[0], x.shape()[1]], Grid::of(stages[0].activations));
    if k == 0 {
        return Ok(());
    }
    let producer = production.map(|production| ProducerArgs::new(stream, production));
    let is_aligned = Rows::of(&x, x.input(stream)).is_some();
    let types = producer.map_or(is_aligned.then(Vec::new), |producer| producer.types(k));
    let groups = k.next_multiple_of(operand.map_or(1, Operand::chunk_depth)).div_ceil(GROUP);
    let (units, by_token) = (stream.gpu().sm_count() as usize, grid.is_some_and(|grid| grid.span == 0));
    let takes_rows = by_token || production.is_some_and(Production::measures_rows);
    // Several tokens share the reading of a table, once there are enough of them to fill the chip. Types that are
    // known only at run time leave no registers for that.
    let few = match takes_rows {
        true if by_token => 256,
        true => 64,
        false => TEAMS_BESIDE * units / (stages.len() * groups),
    };
    let link = production.and_then(Production::link);
    let shares = operand.is_some() && types.is_some() && m > few && link.is_none();
    let (source, tokens) = (production.map_or(x.dtype().into(), Production::kind), if shares { 4usize } else { 1 });
    let mut params = vec![source, operand.map_or("void".into(), Operand::element), tokens.into()];
    let tables =
        Each::from_iter(stages.iter().map(|stage| stage.rotation.map_or((In::NULL, 0), |it| it.tables(stream))));
    let most_stages = tables.iter().map(|&(_, stages)| stages as usize).max().unwrap_or(0);
    params.extend([Param::from(scales(stages[0].activations)), most_stages.into()]);
    params.extend(types.unwrap_or_else(|| vec!["Any".into(); if production.is_some() { 3 } else { 1 }]));
    let kernel = stream.gpu().kernel(if link.is_some() { &LINKED } else { &PROLOGUE }, &params)?;
    let (batches, teams) = (m.div_ceil(tokens), kernel.threads() as usize / TEAM);
    require!(
        batches * groups <= 1 << 30,
        Shape,
        "linear",
        "x is {:?}, which is too large to round or rotate",
        x.shape()
    );
    // Every block that shares a row measures all of it, so no more do than it takes to fill the chip. Those that
    // wait for another rank leave it room, in case it has the same card.
    let room = if link.is_some() { units / 2 } else { 2 * units };
    let wanted = if by_token { 1 } else { room / (stages.len() * batches) };
    let slices = wanted.clamp(1, groups.div_ceil(teams));
    let repeats =
        if most_stages > 0 { batches.div_ceil((TEAMS_ALONE * units / (stages.len() * groups)).max(1)) } else { 1 };
    let part_blocks = if takes_rows { batches * slices } else { (batches.div_ceil(repeats) * groups).div_ceil(teams) };

    let mut args = PrologueArgs {
        producer: producer.unwrap_or(ProducerArgs::ABSENT),
        x: x.input(stream),
        out,
        tables: [In::NULL; MAX_PARTS],
        strides: [x.strides()[0] as u64, x.strides()[1] as u64],
        out_stride: operand.map_or(0, |operand| row_bytes(operand, k) + operand.tail_bytes()) as u64,
        grid: grid.unwrap_or(Grid::NONE),
        stages: [0; MAX_PARTS],
        m: m as u32,
        k: k as u32,
        groups: groups as u32,
        part_blocks: part_blocks as u32,
        slices: slices as u32,
        repeats: repeats as u32,
    };
    for (index, table) in tables.into_iter().enumerate() {
        (args.tables[index], args.stages[index]) = table;
    }
    let (blocks, link) = ((stages.len() * part_blocks) as u64, link.map(|link| link.args(stream)).transpose()?);
    // SAFETY: the kernel touches `x` and the production's operands within their shape, reads the tables of its groups,
    // and writes the caller's rows. A link was checked to have room for `x`, and its two mailboxes are alike.
    Ok(unsafe {
        match link {
            None => stream.launch(&kernel, blocks, &args),
            Some(link) => stream.launch(&kernel, blocks, &LinkedArgs { stage: args, link }),
        }
    }?)
}
