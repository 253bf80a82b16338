//! A group's rotation as a program for 32 lanes, which rotate.cuh runs in registers.
//!
//! Each lane has two of the 64 *slots*, and in every round a slot holds one pair. An idle round is added at each end,
//! which has the channels in their own order. Two neighbouring rounds' pairs join the channels in
//! even cycles, so one channel of every pair can stay in its slot while the other moves. The moves are a permutation of
//! the slots, which by the same argument is two shuffles. Nothing passes through shared memory, so whatever the pairs
//! are, no two lanes meet in a bank.
//!
//! A slot whose results must change places would need a reflection. It takes a rotation instead, and the sign that this
//! loses is given to one of its operands, and so in the end to that channel's scale.

use std::array;

use lowbit_formats::paro::GROUP;

use crate::RotationData;

const LANES: usize = 32;
const SLOTS: usize = 2 * LANES;

/// The flags in a lane's word, above a byte for the source lane of each shuffle. `Rotation` in rotate.cuh reads them.
const SENDS_SWAPPED: u32 = 1 << 16;
const RECEIVES_SWAPPED: u32 = 1 << 17;

/// For each channel, the other of its pair and what their values count for in its own new one.
struct Round {
    partners: [usize; GROUP],
    own: [f32; GROUP],
    other: [f32; GROUP],
}

/// The channels in each slot, in the order of its two registers.
type Slots = [[usize; 2]; SLOTS];

/// The group's scales, and then for each round the lanes' four coefficients and the lanes' words.
pub(super) fn table(data: &RotationData, group: usize) -> Vec<u32> {
    let still = || Round { partners: array::from_fn(|channel| channel ^ 1), own: [1.0; GROUP], other: [0.0; GROUP] };
    let rotating = data.rounds(group).map(|rotations| {
        let mut round = still();
        for givens in rotations {
            let [i, j] = givens.channels.map(usize::from);
            for (channel, partner, sin) in [(i, j, givens.sin), (j, i, -givens.sin)] {
                round.partners[channel] = partner;
                round.own[channel] = givens.cos;
                round.other[channel] = sin;
            }
        }
        round
    });
    let rounds = Vec::from_iter([still()].into_iter().chain(rotating).chain([still()]));

    // The places are settled from the end, so it is the first round whose two channels must both move.
    let in_order: Slots = array::from_fn(|slot| [2 * slot, 2 * slot + 1]);
    let mut results = in_order;
    let mut programs = Vec::new();
    let mut first_route = [0; LANES];
    let mut signs = [1.0; GROUP];
    for (index, pair) in rounds.windows(2).enumerate().rev() {
        let (before, round) = (&pair[0], &pair[1]);
        let stays = alternate(&before.partners, &round.partners);
        let staying_first = |[a, b]: [usize; 2]| if stays[a] { [a, b] } else { [b, a] };
        let operands = results.map(staying_first);
        let earlier =
            if index == 0 { in_order.map(staying_first) } else { operands.map(|[a, _]| [a, before.partners[a]]) };
        programs.push(program(round, &operands, &results, route(&earlier, &operands, 1), &mut signs));
        first_route = route(&earlier, &operands, 0);
        results = earlier;
    }
    programs.push(program(&rounds[0], &in_order, &results, first_route, &mut signs));
    let scales = data.channel_scales()[group * GROUP..].iter().zip(signs).map(|(scale, sign)| (scale * sign).to_bits());
    scales.chain(programs.into_iter().rev().flatten()).collect()
}

/// One round's part of the table. Its coefficients give each slot's first result, and rotated by a right angle the second.
/// `signs` are those with which the channels are held after the round, and become those before it.
fn program(
    round: &Round,
    operands: &Slots,
    results: &Slots,
    words: [u32; LANES],
    signs: &mut [f32; GROUP],
) -> Vec<u32> {
    let mut table = Vec::new();
    for (&[a, b], &[first, second]) in operands.iter().zip(results) {
        let own = round.own[first];
        let other = round.other[first];
        let ([of_a, of_b], hand) =
            if first == a { ([own, other], signs[second]) } else { ([other, own], -signs[second]) };
        table.extend([of_a * signs[first], of_b * hand].map(f32::to_bits));
        (signs[b], signs[a]) = (signs[first] * hand, 1.0);
    }
    [&table[..], &words].concat()
}

/// The lanes' words that bring the channels in one of the slots' registers from `from` to `to`.
fn route(from: &Slots, to: &Slots, register: usize) -> [u32; LANES] {
    let place = |slots: &Slots, channel| slots.iter().position(|slot| slot[register] == channel).expect("it is there");
    let sources = to.map(|slot| place(from, slot[register]));
    let targets = from.map(|slot| place(to, slot[register]));
    // Of the two values that a lane receives, and of the two that it sends, one takes the first shuffle.
    let goes_first = alternate(&array::from_fn(|slot| slot ^ 1), &sources.map(|source| targets[source ^ 1]));
    array::from_fn(|lane| {
        let receives_swapped = !goes_first[2 * lane];
        let sends_swapped = !goes_first[targets[2 * lane]];
        let source = |shuffle: usize| (sources[2 * lane + (shuffle ^ usize::from(receives_swapped))] / 2) as u32;
        source(0)
            | source(1) << 8
            | (u32::from(sends_swapped) * SENDS_SWAPPED)
            | (u32::from(receives_swapped) * RECEIVES_SWAPPED)
    })
}

/// Chooses one of every pair under both pairings, each of which gives an item's partner.
fn alternate<const N: usize>(one: &[usize; N], another: &[usize; N]) -> [bool; N] {
    let mut chosen = [None; N];
    for mut item in 0..N {
        while chosen[item].is_none() {
            (chosen[item], chosen[one[item]]) = (Some(true), Some(false));
            item = another[one[item]];
        }
    }
    chosen.map(|chosen| chosen == Some(true))
}
