use std::sync::atomic::{AtomicBool, Ordering};

use super::{Action, Call, Route, distinct_rows, sort_call};
use crate::cpu::Cpu;
use crate::error::Fault;
use crate::kernel::elements::host::{Compute, Elements, PIECE, in_compute_type, in_pieces};
use crate::ops::tensor::sort::{self, Size};
use crate::{Result, ViewMut};

pub(super) fn run(cpu: &Cpu, call: Call) -> Result<()> {
    if call.action == Action::Gather {
        let route = call.route(None)?;
        return in_compute_type!(call.compute_type(), run_in(cpu, call, route, &[]));
    }
    let rows = distinct_rows(call.ids, call.dim)?;
    let room = sort::cpu::room(cpu, Size::of(rows, rows.shape().len() - 1));
    let count = rows.layout.count();
    let mut scratch = cpu.scratch::<u128>(room + count.div_ceil(4))?;
    let (room, order) = scratch.split_at_mut(room);
    let mut order = ViewMut::from_slice::<u32>(&mut bytemuck::cast_slice_mut(order)[..count], rows.shape())?;
    sort::cpu::run(cpu, sort_call(rows, &mut order), room);
    let route = call.route(Some(order.view()))?;
    in_compute_type!(call.compute_type(), run_in(cpu, call, route, order.host()))
}

fn run_in<C: Compute>(
    cpu: &Cpu,
    Call { action, x, ids, mut out, .. }: Call,
    route: Route,
    order: &[u32],
) -> Result<()> {
    let x = Elements::input(x);
    let ids = Elements::input(ids);
    let out = Elements::output(&mut out);
    let Route { walk, steps, count, bound } = route;
    let strayed = AtomicBool::new(false);
    let [near_step, id_step, far_step, order_step] = walk.steps();
    let place = |id: i64| {
        let place = usize::try_from(id).ok().filter(|&id| id < bound);
        place.is_none().then(|| strayed.store(true, Ordering::Relaxed));
        place.map(|place| place * steps[2])
    };
    // Elements that share an index. Each task has room for two stretches of them.
    let stretch = |[near, id, far, sorted]: [usize; 4], values: &mut [C], terms: &mut [C]| {
        if action == Action::Gather {
            x.read(far + place(ids.get(id))?, far_step, values);
            // SAFETY: it is an output, and each piece belongs to one task.
            unsafe { out.write(near, near_step, values) };
            return None;
        }
        let own = sorted % count;
        let near = near - own * steps[0];
        let id = id - own * steps[1];
        let row = &order[sorted - own..][..count];
        let id_of = |&source: &u32| ids.get::<i64>(id + source as usize * steps[1]);
        let id = Some(id_of(&row[own])).filter(|&id| own == 0 || id_of(&row[own - 1]) != id)?;
        let far = far + place(id)?;
        let sources = row[own..].iter().take_while(|source| id_of(source) == id);
        let read = |&source: &u32, values: &mut [C]| x.read(near + source as usize * steps[0], near_step, values);
        if action == Action::Scatter {
            read(sources.last()?, values);
        } else {
            out.read(far, far_step, values);
            for source in sources {
                read(source, terms);
                values.iter_mut().zip(&*terms).for_each(|(sum, &term)| *sum = sum.plus(term));
            }
        }
        // SAFETY: it is an output, and only the first of a row's equal indices reaches this place.
        unsafe { out.write(far, far_step, values) };
        Some(())
    };
    in_pieces(cpu, walk.count(), &|first, len| {
        let [mut values, mut terms] = [[C::default(); PIECE]; 2];
        for (at, part) in walk.runs(first..first + len) {
            let each = if id_step == 0 && order_step == 0 { part.len() } else { 1 };
            for i in (0..part.len()).step_by(each) {
                let at = std::array::from_fn(|operand| at[operand] + i * walk.steps()[operand]);
                stretch(at, &mut values[..each], &mut terms[..each]);
            }
        }
    });
    if strayed.into_inner() {
        cpu.report(Fault::Index);
    }
    Ok(())
}
