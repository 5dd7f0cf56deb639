//! Copies between the model and host memory that other threads may be using through atomics.
//!
//! To the compiler `memcpy` would be a data race there, and so would atomics of another width than theirs. So the
//! host's side of each copy is assembly, which reads or writes every byte once, and every aligned word as a whole.

#![allow(unsafe_code, reason = "copies to and from memory that the host has mapped for the device")]

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

const WORD: usize = 8;
const LINE: usize = 64;

/// What one instruction moves.
trait Unit: Copy {
    unsafe fn load(host: *const u8) -> Self;
    unsafe fn store(self, host: *mut u8);
}

macro_rules! units {
    ($($type:ty: $class:ident, $load:literal, $store:literal;)*) => {$(
        impl Unit for $type {
            #[inline(always)]
            unsafe fn load(host: *const u8) -> Self {
                let value;
                // SAFETY: the caller answers for the address.
                unsafe { asm!($load, host = in(reg) host, v = lateout($class) value, options(nostack, preserves_flags, readonly)) };
                value
            }

            #[inline(always)]
            unsafe fn store(self, host: *mut u8) {
                // SAFETY: as above.
                unsafe { asm!($store, host = in(reg) host, v = in($class) self, options(nostack, preserves_flags)) };
            }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
type TwoWords = std::arch::x86_64::__m128i;
#[cfg(target_arch = "x86_64")]
units! {
    u8: reg_byte, "mov {v}, [{host}]", "mov [{host}], {v}";
    u64: reg, "mov {v}, [{host}]", "mov [{host}], {v}";
    TwoWords: xmm_reg, "movups {v}, [{host}]", "movups [{host}], {v}";
}

#[cfg(target_arch = "aarch64")]
type TwoWords = std::arch::aarch64::uint64x2_t;
#[cfg(target_arch = "aarch64")]
units! {
    u8: reg, "ldrb {v:w}, [{host}]", "strb {v:w}, [{host}]";
    u64: reg, "ldr {v}, [{host}]", "str {v}, [{host}]";
    TwoWords: vreg, "ldr {v:q}, [{host}]", "str {v:q}, [{host}]";
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
type TwoWords = [u64; 2];
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
impl<T: Copy> Unit for T {
    unsafe fn load(host: *const u8) -> Self {
        // SAFETY: the caller answers for the address.
        unsafe { host.cast::<T>().read_volatile() }
    }

    unsafe fn store(self, host: *mut u8) {
        // SAFETY: as above.
        unsafe { host.cast::<T>().write_volatile(self) }
    }
}

/// Moves one unit, `at` bytes in, and says where the next starts.
#[inline(always)]
unsafe fn step<T: Unit, const TO_HOST: bool>(host: *mut u8, own: *mut u8, at: usize) -> usize {
    // SAFETY: the caller answers for both ranges.
    unsafe {
        let (host, own) = (host.add(at), own.add(at).cast::<T>());
        if TO_HOST { own.read_unaligned().store(host) } else { own.write_unaligned(T::load(host)) }
    }
    at + size_of::<T>()
}

/// Copies in the order of addresses.
///
/// # Safety
/// `len` bytes at `host` are mapped, as many at `own` are the model's, and the destination is writable.
#[inline(always)]
pub(super) unsafe fn copy<const TO_HOST: bool>(host: *mut u8, own: *mut u8, len: usize) {
    // SAFETY: each arm copies `len` bytes.
    unsafe {
        match len {
            _ if !host.addr().is_multiple_of(WORD) => copy_any::<TO_HOST>(host, own, len),
            8 => _ = step::<u64, TO_HOST>(host, own, 0),
            16 => _ = step::<TwoWords, TO_HOST>(host, own, 0),
            LINE => _ = copy_line::<TO_HOST>(host, own, 0),
            _ => copy_any::<TO_HOST>(host, own, len),
        }
    }
}

#[inline(always)]
unsafe fn copy_line<const TO_HOST: bool>(host: *mut u8, own: *mut u8, mut at: usize) -> usize {
    // SAFETY: the caller answers for a line from `at`.
    unsafe {
        at = step::<TwoWords, TO_HOST>(host, own, at);
        at = step::<TwoWords, TO_HOST>(host, own, at);
        at = step::<TwoWords, TO_HOST>(host, own, at);
        step::<TwoWords, TO_HOST>(host, own, at)
    }
}

#[inline(never)]
unsafe fn copy_any<const TO_HOST: bool>(host: *mut u8, own: *mut u8, len: usize) {
    let mut at = 0;
    // SAFETY: each step stays inside `len`, and all but those of a byte start on a word.
    unsafe {
        while at < len && !(host.addr() + at).is_multiple_of(WORD) {
            at = step::<u8, TO_HOST>(host, own, at);
        }
        if len - at >= WORD && !(host.addr() + at).is_multiple_of(2 * WORD) {
            at = step::<u64, TO_HOST>(host, own, at);
        }
        #[cfg(target_arch = "x86_64")]
        if len - at >= 4 * LINE && is_x86_feature_detected!("avx") {
            at = copy_wide::<TO_HOST>(host, own, at, len);
        }
        while len - at >= LINE {
            at = copy_line::<TO_HOST>(host, own, at);
        }
        while len - at >= WORD {
            at = step::<u64, TO_HOST>(host, own, at);
        }
        while at < len {
            at = step::<u8, TO_HOST>(host, own, at);
        }
    }
}

/// Copies most of at least four lines, from a multiple of 16 in the host, with the registers that `memcpy` would use.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_wide<const TO_HOST: bool>(host: *mut u8, own: *mut u8, mut at: usize, len: usize) -> usize {
    // SAFETY: the caller answers for both ranges, and each round stays inside them.
    unsafe {
        if !(host.addr() + at).is_multiple_of(32) {
            at = step::<TwoWords, TO_HOST>(host, own, at);
        }
        let (from, to) = if TO_HOST { (own, host) } else { (host, own) };
        while len - at >= 2 * LINE {
            asm!(
                "vmovups {a}, [{from}]", "vmovups {b}, [{from} + 32]",
                "vmovups {c}, [{from} + 64]", "vmovups {d}, [{from} + 96]",
                "vmovups [{to}], {a}", "vmovups [{to} + 32], {b}",
                "vmovups [{to} + 64], {c}", "vmovups [{to} + 96], {d}",
                from = in(reg) from.add(at), to = in(reg) to.add(at),
                a = out(ymm_reg) _, b = out(ymm_reg) _, c = out(ymm_reg) _, d = out(ymm_reg) _,
                options(nostack, preserves_flags),
            );
            at += 2 * LINE;
        }
        // Older instructions are slow while the upper halves are in use.
        std::arch::x86_64::_mm256_zeroupper();
    }
    at
}

/// How many of `len` bytes at `address` to write first, so that the last eight come later and no word is split.
#[inline(always)]
pub(crate) fn before_last_word(address: usize, len: usize) -> usize {
    ((address + len).saturating_sub(WORD) & !(WORD - 1)).saturating_sub(address)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::Relaxed;
    use std::time::Duration;

    use hwmodel::Iova;

    use crate::device::dma::{DmaRegion, Iommu};

    fn region_of(words: &[AtomicU64]) -> (Iommu, DmaRegion) {
        let mut iommu = Iommu::default();
        iommu.set_bus_master(true);
        // SAFETY: each test drops the IOMMU first.
        unsafe { iommu.map(0, words.as_ptr() as _, size_of_val(words), true) }.unwrap();
        (iommu, DmaRegion::contiguous(Iova(0), size_of_val(words) as u64))
    }

    #[test]
    fn every_length_is_copied_at_every_offset_and_nothing_else() {
        let words = [const { AtomicU64::new(0) }; 64];
        let (iommu, region) = region_of(&words);
        for (offset, len) in (0..33).flat_map(|offset| (0..450).map(move |len| (offset, len))) {
            let (mut expected, mut back) = (vec![0; 512], vec![0; len]);
            expected[offset..][..len]
                .iter_mut()
                .zip((1..=251).cycle())
                .for_each(|(byte, value)| *byte = value);
            region.write(&iommu, offset as u64, &expected[offset..][..len]).unwrap();
            region.read(&iommu, offset as u64, &mut back).unwrap();
            let written: Vec<_> = words.iter().flat_map(|word| word.swap(0, Relaxed).to_ne_bytes()).collect();
            assert!(written == expected && back == expected[offset..][..len], "{len} bytes at {offset}");
        }
    }

    #[test]
    fn another_thread_never_sees_half_of_a_word() {
        let words = [const { AtomicU64::new(0) }; 4];
        let (iommu, region) = region_of(&words);
        let look = |_| {
            // Each wake interrupts the writer somewhere, even if the two share a core.
            std::thread::sleep(Duration::from_micros(10));
            words[1].load(Relaxed)
        };
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| (0..1000).map(look).find(|word| ![0, u64::MAX].contains(word)));
            while !reader.is_finished() {
                [[0; 20], [0xff; 20]].iter().for_each(|bytes| region.write(&iommu, 0, bytes).unwrap());
            }
            assert_eq!(reader.join().unwrap(), None);
        });
    }
}
