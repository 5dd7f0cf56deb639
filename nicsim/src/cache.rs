//! Asking for cache lines ahead of their use, and moving them between cores.

#![allow(unsafe_code, reason = "cache instructions")]

pub(crate) const LINE: usize = 64;

/// Asks for the line at `address` ahead of its use.
#[inline(always)]
pub(crate) fn prefetch<const FOR_WRITING: bool>(address: *const Line) {
    macro_rules! either {
        ($write:literal, $read:literal) => {
            // SAFETY: a prefetch has no effect that a program can see.
            unsafe {
                if FOR_WRITING {
                    std::arch::asm!($write, in(reg) address, options(nostack, readonly, preserves_flags));
                } else {
                    std::arch::asm!($read, in(reg) address, options(nostack, readonly, preserves_flags));
                }
            }
        };
    }
    #[cfg(target_arch = "x86_64")]
    either!("prefetchw [{}]", "prefetcht0 [{}]");
    #[cfg(target_arch = "aarch64")]
    either!("prfm pstl1keep, [{}]", "prfm pldl1keep, [{}]");
}

#[inline(always)]
pub(crate) fn prefetch_lines<const FOR_WRITING: bool>(first: *const Line, count: usize) {
    (0..count).for_each(|line| prefetch::<FOR_WRITING>(first.wrapping_add(line)));
}

#[repr(C, align(64))]
pub(crate) struct Line([u8; LINE]);

/// Whether a consumer should write to each line that it has read.
///
/// On AMD's processors a store to a line that another core has only read takes several times as long as one to a line
/// that it has written, and no prefetch hides that. Others are not known to gain.
pub(crate) fn claiming_pays() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
    #[cfg(not(target_arch = "x86_64"))]
    false
}
