//! Exports nicsim's stand-ins for the calls that unmap memory, which keep the model off a region that has gone.

#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]

/// Each is only a jump, so it has no signature that the compiler could hold against the C library's.
macro_rules! export {
    ($($name:ident)*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("jmp {}", sym nicsim::unmapping_calls::$name);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("b {}", sym nicsim::unmapping_calls::$name);
        }
    )*};
}

export!(munmap mmap mmap64 mremap mprotect madvise shmat shmdt brk sbrk syscall malloc_trim realloc free);
