//! The devices as rdma_cm holds them: opened once, and chosen by address.

use std::net::IpAddr;

use bareverbs::exchange;
use bareverbs::{Device, Endpoint, Transport};

use crate::abi::{ibv_context, ibv_pd};
use crate::ffi::guard::{Errno, Result};
use crate::ibverbs;

#[derive(Clone, Copy)]
pub struct Adapter {
    pub context: *mut ibv_context,
    /// For queues whose makers name no other.
    pub pd: *mut ibv_pd,
    /// As the connection manager numbers it.
    pub port: usize,
}

impl Adapter {
    pub fn device(&self) -> &Device {
        // SAFETY: the context is never closed.
        unsafe { ibverbs::device_of(self.context) }
    }

    pub fn max_reads(&self) -> u8 {
        self.device().info().max_reads as u8
    }

    /// The addresses of its port.
    pub fn endpoint(&self, transport: Transport) -> Endpoint {
        exchange::endpoint(self.device(), transport, 0, 0, 0)
    }

    fn has(&self, ip: IpAddr) -> bool {
        self.endpoint(Transport::Rc).gid().to_ip() == ip.to_canonical()
    }
}

/// Those that could be opened, and have not failed since.
#[derive(Default)]
pub struct Adapters(pub Vec<Adapter>);

impl Adapters {
    /// After this there is at least one.
    pub fn open(&mut self, manager: &mut exchange::Manager) -> Result {
        if self.0.is_empty() {
            let mut count = 0;
            // SAFETY: each call is given what the one before returned, unless that was null.
            unsafe {
                let list = ibverbs::ibv_get_device_list(&raw mut count);
                Errno(libc::ENODEV).unless(!list.is_null())?;
                let contexts = (0..count as usize).map(|index| ibverbs::ibv_open_device(*list.add(index)));
                for context in contexts.filter(|context| !context.is_null()) {
                    let pd = ibverbs::ibv_alloc_pd(context);
                    let opened = (!pd.is_null())
                        .then(|| manager.open(ibverbs::device_of(context)).map_err(Errno::from));
                    match opened {
                        Some(Ok(port)) => self.0.push(Adapter { context, pd, port }),
                        _ => _ = ibverbs::ibv_close_device(context),
                    }
                }
                ibverbs::ibv_free_device_list(list);
            }
        }
        Errno(libc::ENODEV).unless(!self.0.is_empty())
    }

    /// The one that has `source`, or else `destination`, or else is on its subnet, or else the first.
    pub fn choose(&self, source: Option<IpAddr>, destination: IpAddr) -> Result<Adapter> {
        let rank = |adapter: &&Adapter| {
            let has_source = source.is_some_and(|source| adapter.has(source));
            (!has_source, !adapter.has(destination), !adapter.device().is_neighbour(destination))
        };
        self.0.iter().min_by_key(rank).copied().ok_or(Errno(libc::ENODEV))
    }
}
