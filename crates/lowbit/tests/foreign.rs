//! Ops on memory that lowbit does not own.

use lowbit::{DType, Device, Foreign, Format, Linear, Result, Weight, f16};

fn wrap(device: &Device, values: &mut [f16], shape: &[usize], strides: &[usize]) -> Result<Foreign> {
    // SAFETY: each test keeps `values`, which the strides stay within, and leaves it alone while the result is used.
    unsafe { Foreign::new(device, values.as_mut_ptr().expose_provenance(), DType::F16, shape, strides) }
}

/// A simulated GPU's memory is the host's.
#[test]
fn a_product_reads_and_writes_in_place() -> Result<()> {
    for device in [Device::cpu(), Device::simulator("sm_80")?] {
        let stream = device.stream()?;
        let weight = Weight::quantize(&stream, &[[1.0; 32], [2.0; 32]].concat(), [2, 32], Format::F16)?;
        let (mut x, mut y) = (vec![f16::ONE; 33], vec![f16::NEG_ONE; 7]);
        let repeated = wrap(&device, &mut x[1..], &[3, 32], &[0, 1])?;
        let mut transposed = wrap(&device, &mut y, &[3, 2], &[1, 4])?;
        Linear::new(&weight).run(&stream, &repeated, transposed.view_mut()?)?;
        stream.synchronize()?;
        drop(transposed);
        assert_eq!(y, [32.0, 32.0, 32.0, -1.0, 64.0, 64.0, 64.0].map(f16::from_f32));
    }
    Ok(())
}

#[test]
fn impossible_arrays_are_refused() {
    let cpu = Device::cpu();
    let values = &mut [f16::ONE; 8];
    for strides in [[0, 1], [1, 1], [2, 1]] {
        let refusal = wrap(&cpu, values, &[2, 3], &strides).unwrap().view_mut().unwrap_err();
        assert!(refusal.to_string().contains("overlaps itself"), "{refusal}");
    }
    assert!(wrap(&cpu, values, &[2, 3], &[1]).is_err() && wrap(&cpu, values, &[2], &[usize::MAX]).is_err());
    // SAFETY: only the empty array is accepted.
    let at = |address, len| unsafe { Foreign::new(&cpu, address, DType::F32, &[len], &[1]) };
    assert!(at(0, 1).is_err() && at(6, 1).is_err());
    assert!(at(0, 0).unwrap().view().to_vec::<f32>(&cpu.stream().unwrap()).unwrap().is_empty());
}
