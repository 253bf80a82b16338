//! Fields of a block, read and written.

use half::f16;

/// A way to store fields of `BITS` bits. Each run of `RUN` bytes holds its first `RUN` fields in the bytes' lowest
/// bits, the next `RUN` in the bits above them, and so on. Every packed array of the linear formats is one of these.
pub(super) struct Plane<const BITS: usize, const RUN: usize>;

impl<const BITS: usize, const RUN: usize> Plane<BITS, RUN> {
    const MASK: u8 = (1 << BITS) - 1;

    /// Adds the stored fields to `fields`, as their bits from `shift` up.
    #[inline(always)]
    pub fn read(bytes: &[u8], shift: u32, fields: &mut [i8]) {
        // With each run copied, the compiler sees that no field overlaps it, and takes the run as one vector.
        for (&bytes, fields) in bytes.as_chunks::<RUN>().0.iter().zip(fields.chunks_exact_mut(RUN * 8 / BITS)) {
            for (place, fields) in fields.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
                for (field, byte) in fields.iter_mut().zip(&bytes) {
                    *field |= ((byte >> (place * BITS) & Self::MASK) << shift) as i8;
                }
            }
        }
    }

    /// Stores the bits of `fields` from `shift` up in zeroed `bytes`.
    #[inline(always)]
    pub fn write(fields: &[i8], shift: u32, bytes: &mut [u8]) {
        for (bytes, fields) in bytes.as_chunks_mut::<RUN>().0.iter_mut().zip(fields.chunks_exact(RUN * 8 / BITS)) {
            for (place, fields) in fields.as_chunks::<RUN>().0.iter().enumerate() {
                for (&field, byte) in fields.iter().zip(bytes.iter_mut()) {
                    *byte |= (field as u8 >> shift & Self::MASK) << (place * BITS);
                }
            }
        }
    }
}

/// Removes the bias that makes signed fields unsigned.
#[inline(always)]
pub(super) fn unbias(fields: &mut [i8], bias: i8) {
    fields.iter_mut().for_each(|field| *field = field.wrapping_sub(bias));
}

/// The first `N` fields, made unsigned.
#[inline(always)]
pub(super) fn biased<const N: usize>(fields: &[i8], bias: i8) -> [i8; N] {
    std::array::from_fn(|i| fields[i].wrapping_add(bias))
}

/// Replaces four-bit fields by their entries in `table`.
#[inline(always)]
pub(super) fn look_up(fields: &mut [i8], table: &[i8; 16]) {
    fields.iter_mut().for_each(|field| *field = table[*field as usize & 15]);
}

/// The first place in `table` of each of the first `N` codes.
#[inline(always)]
pub(super) fn places<const N: usize>(codes: &[i8], table: &[i8; 16]) -> [i8; N] {
    let mut places = [0; N];
    for (place, &entry) in table.iter().enumerate().rev() {
        for (out, &code) in places.iter_mut().zip(codes) {
            *out = if code == entry { place as i8 } else { *out };
        }
    }
    places
}

#[inline(always)]
pub(super) fn get_u16(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

#[inline(always)]
pub(super) fn put_u16(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_le_bytes());
}

#[inline(always)]
pub(super) fn get_f16(bytes: &[u8], at: usize) -> f32 {
    f16::from_bits(get_u16(bytes, at)).to_f32_const()
}

#[inline(always)]
pub(super) fn put_f16(bytes: &mut [u8], at: usize, value: f32) {
    put_u16(bytes, at, f16::from_f32(value).to_bits());
}

#[inline(always)]
pub(super) fn get_u32(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

#[inline(always)]
pub(super) fn put_u32(bytes: &mut [u8], at: usize, value: u32) {
    bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
}

#[inline(always)]
pub(crate) fn get_f32(bytes: &[u8], at: usize) -> f32 {
    f32::from_bits(get_u32(bytes, at))
}

#[inline(always)]
pub(crate) fn put_f32(bytes: &mut [u8], at: usize, value: f32) {
    put_u32(bytes, at, value.to_bits());
}
