//! librdmacm, as a front end of the driver's connection manager.
//!
//! An id is a TCP socket, on the port that [`ports`] gives. The socket stays open for as long as the connection lasts,
//! and its end, for any reason, is the disconnection. One thread of the [`manager`] serves all sockets and queues
//! events. Queue pairs are touched only on the program's threads, and only through libibverbs' own functions.

mod abi;
mod adapter;
mod addresses;
mod addrinfo;
mod attributes;
mod calls;
mod channel;
mod connection;
mod endpoints;
mod events;
mod id;
mod key;
mod libfabric;
mod manager;
mod ports;
mod queues;
mod reactor;
mod socket;
