//! Orders the CPU's accesses as a device sees them.
//!
//! x86-64 keeps stores in order, loads in order, and loads before later stores, uncached MMIO included, so only
//! the compiler needs holding back. On aarch64 the standard fences cover the inner shareable domain and a device is
//! in the outer one. Other architectures get their full fence.

#![cfg_attr(target_arch = "aarch64", expect(unsafe_code, reason = "barrier instructions"))]

macro_rules! barriers {
    ($($(#[$doc:meta])* $name:ident = $aarch64:literal;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub(crate) fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
            #[cfg(target_arch = "aarch64")]
            // SAFETY: a barrier changes no register and no memory.
            unsafe { std::arch::asm!($aarch64, options(nostack, preserves_flags)) };
            #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        }
    )*};
}

barriers! {
    /// Earlier stores to DMA memory are seen before later ones: a WQE before its doorbell record.
    dma_write = "dmb oshst";
    /// Earlier stores to DMA memory are seen before a later store to a register.
    before_doorbell = "dmb oshst";
    /// Earlier loads come before later ones: an entry's owner bit before the rest of it.
    dma_read = "dmb oshld";
    /// Earlier loads come before later stores: reading an entry before handing it back.
    dma_release = "dmb oshld";
}
