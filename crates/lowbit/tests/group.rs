//! Sums over two GPUs.

use std::thread;
use std::time::Duration;

use lowbit::{Activations, DType, Device, Error, Format, Group, Linear, Result, Tensor, TensorData, Weight};

const PATIENCE: Duration = Duration::from_secs(60);

#[test]
#[ignore = "needs two GPUs and NCCL or RCCL"]
fn two_halves_of_a_product_add_up_to_the_whole() -> Result<()> {
    let [first, .., last, _cpu] = &Device::all()?[..] else { panic!("there are not two GPUs") };
    let (gpus, [n, k]) = ([first.clone(), last.clone()], [16, 128]);
    let id = Group::new_id(&gpus[0])?;
    let groups = thread::scope(|scope| {
        let joins = [0, 1].map(|rank| {
            scope.spawn({
                let gpu = &gpus[rank];
                move || Group::join(gpu, id, rank, 2, PATIENCE)
            })
        });
        joins.map(|join| join.join().unwrap())
    });
    let values = Vec::from_iter((0..n * k).map(|at| (at % 7) as f32));
    let data = TensorData::new("weight", Format::F32, &[n, k], bytemuck::cast_slice(&values))?;
    let rank = |(gpu, group): (&Device, Result<Group>)| -> Result<_> {
        let stream = gpu.stream()?;
        let mut group = group?;
        let half = Weight::load_part(&stream, data, 0..n, group.rank() * k / 2..(group.rank() + 1) * k / 2)?;
        let x = Tensor::from_slice(&stream, &[1f32; 128], [2, k / 2])?;
        let mut y = Tensor::zeros(&stream, DType::F32, [3, n])?;
        Linear::new(&half).activations(Activations::Native).run(&stream, &x, y.view_mut().narrow(0, 1..3)?)?;
        assert!(matches!(group.all_reduce(&stream, y.view_mut().select(1, 0)?), Err(Error::Shape { .. })));
        group.all_reduce(&stream, y.view_mut().select(0, 1)?)?;
        Ok((y, group, stream))
    };
    let want = Vec::from_iter(values.chunks(k).map(|row| row.iter().sum::<f32>()));
    let ranks = thread::scope(|scope| {
        let threads = Vec::from_iter(gpus.iter().zip(groups).map(|pair| scope.spawn(move || rank(pair))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>>>()
    });
    for (y, _, stream) in &ranks? {
        let y = y.view().to_vec::<f32>(stream)?;
        assert!(y[..n] == [0.0; 16] && y[n..2 * n] == want && y[2 * n..] != want, "{y:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU and NCCL or RCCL"]
fn a_rank_that_never_joins_is_an_error() -> Result<()> {
    let gpu = Device::auto()?;
    let refusal = Group::join(&gpu, Group::new_id(&gpu)?, 0, 2, Duration::from_millis(100)).unwrap_err();
    assert!(refusal.to_string().contains("not all 2 ranks joined"), "{refusal}");
    Ok(())
}

#[test]
fn only_gpus_form_groups() {
    assert!(matches!(Group::new_id(&Device::cpu()), Err(Error::Unsupported { .. })));
    assert!(matches!(Group::join(&Device::cpu(), [0; 128], 2, 2, PATIENCE), Err(Error::Argument { .. })));
}
