use crate::cpu::rows::load;
use crate::ops::rank::rank;
use crate::{Result, View, ViewMut};

pub(super) fn run(x: View, mut out: ViewMut) -> Result<()> {
    let (mut row, stride) = (vec![0.0; x.shape()[1]], out.strides()[0]);
    for i in 0..x.shape()[0] {
        load(&x, &[i, 0], &mut row);
        let best = row.iter().fold(i32::MIN, |best, &value| best.max(rank(value)));
        out.host::<u32>()[i * stride] = row.iter().take_while(|&&value| rank(value) != best).count() as u32;
    }
    Ok(())
}
