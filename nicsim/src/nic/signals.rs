//! What the function has to tell its host: interrupts, and explanations that hardware could not give.

use std::fmt;

/// Explanations beyond this many are dropped until the host collects them.
const MAX_EXPLANATIONS: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct Signals {
    /// One bit for each vector that has fired.
    pub(crate) interrupts: u64,
    pub(crate) explanations: Vec<String>,
    /// The function has been halted, and has nothing more to explain.
    pub(crate) muted: bool,
}

impl Signals {
    #[cold]
    pub(crate) fn explain(&mut self, line: fmt::Arguments<'_>) {
        if !self.muted && self.explanations.len() < MAX_EXPLANATIONS {
            self.explanations.push(line.to_string());
        }
    }
}
