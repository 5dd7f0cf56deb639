//! Bonds of real sim and TCP rails, on real time. The protocol's own tests run on virtual time, in the library.

#![cfg(feature = "sim")]

mod configuring;
mod failover;
mod support;
mod traffic;
