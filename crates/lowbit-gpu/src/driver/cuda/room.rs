//! Making an SM hold no more blocks than one of the architecture that its GPU stands in for.

use crate::Arch;
use crate::compile::Shape;

pub(super) struct Room {
    pub arch: &'static Arch,
    /// The shared memory that an SM really has, and what the driver keeps of it for each block.
    pub real_shared_bytes: u32,
    pub reserved_bytes: u32,
}

impl Room {
    /// The shape with so much shared memory that one block more would not fit. The rest goes unused, so the L1 cache
    /// does not grow either.
    pub fn padded(&self, shape: Shape) -> Shape {
        let reserved = (self.arch.shared_per_sm - self.arch.shared_per_block).min(self.reserved_bytes as usize) as u32;
        let by_shared = self.arch.shared_per_sm as u32 / (shape.shared_bytes + reserved).max(1);
        let blocks = by_shared.min(self.arch.threads_per_sm as u32 / shape.threads).max(1);
        let crowding_bytes = (self.real_shared_bytes / (blocks + 1) + 1).saturating_sub(self.reserved_bytes);
        Shape { shared_bytes: shape.shared_bytes.max(crowding_bytes), ..shape }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_h100_holds_as_many_blocks_as_an_rtx_3090() {
        let room = Room { arch: Arch::named("sm_86").unwrap(), real_shared_bytes: 228 << 10, reserved_bytes: 1024 };
        for (threads, kib, blocks) in
            [(256, 0, 6), (256, 32, 3), (256, 33, 2), (128, 49, 2), (128, 99, 1), (1024, 1, 1)]
        {
            let padded = room.padded(Shape { threads, shared_bytes: kib << 10, cluster: 1, spreads: false });
            assert_eq!(room.real_shared_bytes / (padded.shared_bytes + 1024), blocks, "{threads} threads, {kib} KiB");
        }
    }
}
