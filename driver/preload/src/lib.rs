//! libibverbs and librdmacm over the bareverbs driver, as a library for `LD_PRELOAD`.
//!
//! Its symbols have no versions, so they stand in for those of any rdma-core. No device is opened until a program
//! asks for it.
//!
//! # Safety
//!
//! Each exported function asks of its caller what its man page asks: pointers are valid, and objects came from this
//! library and have not been destroyed. "The caller's contract" in a `SAFETY` comment means that.

#![allow(unsafe_code, reason = "the whole crate is a C interface")]

mod abi;
mod ffi;
mod ibverbs;
mod rdmacm;
mod settings;
mod shims;
