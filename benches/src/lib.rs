//! Instruction counts, and side-by-side runs against peers.
