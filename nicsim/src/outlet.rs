//! Passes a function's interrupts on to eventfds, and its explanations to the user.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Function, INTERRUPT_VECTORS};

/// Explanations printed before the rest are dropped, when the program has no `tracing` subscriber.
const MAX_PRINTED: u32 = 100;

/// Logs from within a step. A panic in the program's logger would end the function's thread, and so the function.
pub(crate) fn warn(line: fmt::Arguments<'_>) {
    let _ = catch_unwind(AssertUnwindSafe(|| tracing::warn!(target: "nicsim", "{line}")));
}

pub(crate) struct Outlet {
    address: Ipv4Addr,
    interrupts: [Option<File>; INTERRUPT_VECTORS as usize],
    printed: u32,
}

impl Outlet {
    pub(crate) fn new(address: Ipv4Addr) -> Self {
        Self { address, interrupts: Default::default(), printed: 0 }
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.interrupts.iter().flatten().map(File::as_raw_fd)
    }

    /// Vectors that the function does not have are ignored.
    pub(crate) fn set_interrupt(&mut self, vector: u16, eventfd: Option<OwnedFd>) {
        if let Some(line) = self.interrupts.get_mut(usize::from(vector)) {
            *line = eventfd.map(Into::into);
        }
    }

    #[inline(always)]
    pub(crate) fn drain(&mut self, function: &mut Function) {
        if function.has_signals() {
            self.signal(function);
        }
    }

    #[cold]
    fn signal(&mut self, function: &mut Function) {
        for line in function.take_explanations() {
            self.explain(&line);
        }
        let fired = function.take_interrupts();
        for (vector, line) in self.interrupts.iter().enumerate() {
            if let Some(mut eventfd) = line.as_ref().filter(|_| fired >> vector & 1 != 0) {
                // It fails only if its count is full, and then the interrupt is pending anyway.
                let _ = eventfd.write(&1u64.to_ne_bytes());
            }
        }
    }

    pub(crate) fn explain(&mut self, line: &str) {
        let function = self.address;
        if tracing::dispatcher::has_been_set() {
            return warn(format_args!("{function}: {line}"));
        }
        self.printed = self.printed.saturating_add(1);
        let line = match self.printed {
            ..MAX_PRINTED => line,
            MAX_PRINTED => "further explanations need a `tracing` subscriber",
            _ => return,
        };
        // `eprint!` is what the test harness captures, but it panics if standard error is a broken pipe.
        let whole = format!("nicsim: {function}: {line}\n");
        let _ = catch_unwind(|| eprint!("{whole}"));
    }
}
