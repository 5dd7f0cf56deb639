//! The device files that programs look for.
