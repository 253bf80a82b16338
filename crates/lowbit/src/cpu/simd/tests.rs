//! Each instruction set that the processor has, against scalar arithmetic. They need nothing outside this folder, so they
//! are quick to build for an emulator.

use bytemuck::{bytes_of, cast, cast_slice};

use super::{Isa, MAX_LANES, Simd, with_simd};

/// The first rounds have the extreme bytes, which would saturate a narrow sum.
fn for_each_input(mut check: impl FnMut([u32; MAX_LANES], [u32; MAX_LANES])) {
    let extremes = [0, 0x7F7F_7F7F, 0x8080_8080, 0x8181_8181, u32::MAX];
    extremes.iter().for_each(|&a| extremes.iter().for_each(|&b| check([a; MAX_LANES], [b; MAX_LANES])));
    let mut state = 1u64;
    let mut next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 32) as u32
    };
    (0..50).for_each(|_| check(std::array::from_fn(&mut next), std::array::from_fn(&mut next)));
}

#[track_caller]
fn same<S: Simd>(simd: S, got: S::Floats, want: impl Fn(usize) -> u32) {
    let mut lanes = [0.0; MAX_LANES];
    simd.store(got, &mut lanes);
    assert_eq!(cast_slice::<_, u32>(&lanes[..S::LANES]), Vec::from_iter((0..S::LANES).map(want)));
}

fn words<S: Simd>(simd: S, a: [u32; MAX_LANES], b: [u32; MAX_LANES]) {
    let same = |got, want: &dyn Fn(usize) -> u32| same(simd, simd.as_floats(got), want);
    let x = simd.load_words(bytes_of(&a));
    let y = simd.load_words(bytes_of(&b));
    let by = b[0] as usize % 32;
    same(x + y, &|i| a[i].wrapping_add(b[i]));
    same(x * y, &|i| a[i].wrapping_mul(b[i]));
    same(x & y | x ^ simd.word(b[1]), &|i| a[i] & b[i] | a[i] ^ b[1]);
    same(x << by, &|i| a[i] << by);
    same(x >> by, &|i| (a[i] as i32 >> by) as u32);
    same(simd.max(x, y), &|i| (a[i] as i32).max(b[i] as i32) as u32);
    same(simd.load_u16(bytes_of(&a)), &|i| cast_slice::<_, u16>(&a)[i].into());
    same(simd.load_u8(bytes_of(&a)), &|i| bytes_of(&a)[i].into());

    let (small, large): ([u8; 16], [u32; 256]) = (cast([b[0], b[1], b[2], b[3]]), std::array::from_fn(|i| !(i as u32)));
    let entries = |i: usize| cast(a[i].to_ne_bytes().map(|place| small[usize::from(place & 15)]));
    same(simd.look_up(small, x & simd.word(0x0F0F_0F0F)), &entries);
    same(simd.gather(&b, x), &|i| b[a[i] as usize % MAX_LANES]);
    same(simd.gather_by_byte(&large, bytes_of(&a), by % 4), &|i| large[usize::from(a[i].to_le_bytes()[by % 4])]);

    for (bits, len) in (2..=8).flat_map(|bits| [(bits, 4), (bits, 8)]) {
        let zero = 1 << (bits - 1);
        let mask = ((1 << bits) - 1) * 0x0101_0101;
        let code = |word: usize, i: usize| a[(i + 3 * word) % MAX_LANES] & mask;
        let vector = |word| simd.load_words(bytes_of(&std::array::from_fn::<_, MAX_LANES, _>(|i| code(word, i))));
        let x = Vec::from_iter(b[..len].iter().map(|&word| cast::<_, [i8; 4]>(word).map(|x| x.max(-127))));
        let each = || x.as_flattened().iter().map(|&x| i32::from(x));
        let got = simd.dot(bits, &Vec::from_iter((0..len).map(vector)), &x, -zero * each().sum::<i32>());
        same(got, &|i| {
            let codes = (0..len).flat_map(|word| code(word, i).to_ne_bytes());
            codes.zip(each()).map(|(code, x)| (i32::from(code) - zero) * x).sum::<i32>() as u32
        });
    }
}

/// Whole numbers keep every sum exact, whatever its order.
fn floats<S: Simd>(simd: S, a: [u32; MAX_LANES], b: [u32; MAX_LANES]) {
    let same = |got, want: &dyn Fn(usize) -> f32| same(simd, got, |i| want(i).to_bits());
    let [p, q] = [a, b].map(|words| words.map(|word| f32::from(word as i8)));
    let (x, y) = (simd.load(&p), simd.load(&q));
    same(x * y + simd.float(q[0]), &|i| p[i] * q[i] + q[0]);
    same(simd.mul_add(x, y, x), &|i| p[i] * q[i] + p[i]);
    same(simd.convert(simd.load_words(bytes_of(&a))), &|i| a[i] as i32 as f32);
    let halves = a.map(|word| word as u16 & !0x400);
    same(simd.load_bf16(bytes_of(&halves)), &|i| f32::from_bits(u32::from(halves[i]) << 16));
    same(simd.load_f16(bytes_of(&halves)), &|i| {
        let (exponent, fraction) = (halves[i] >> 10 & 31, halves[i] & 1023);
        let units = if exponent == 0 { fraction.into() } else { u64::from(1024 + fraction) << (exponent - 1) };
        (units as f32 / (1 << 24) as f32).copysign(f32::from(halves[i] as i16))
    });
    let totals = simd.totals(std::array::from_fn(|j| x * simd.float(q[j])));
    assert_eq!(totals, std::array::from_fn(|j| p[..S::LANES].iter().sum::<f32>() * q[j]));
}

#[test]
fn every_operation_is_exact() {
    for isa in Isa::available() {
        println!("{}", isa.name());
        for_each_input(|a, b| {
            with_simd!(isa, simd => {
                words(simd, a, b);
                floats(simd, a, b);
            })
        });
    }
}
