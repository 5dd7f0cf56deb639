//! The devices as rdma_cm holds them: opened once, and chosen by address.

use std::net::IpAddr;
use std::ptr;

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

#[derive(Default)]
pub struct Adapters(Vec<Adapter>);

impl Adapters {
    /// Those that can be opened, of which there is at least one.
    pub fn all(&mut self) -> Result<&[Adapter]> {
        if self.0.is_empty() {
            let mut count = 0;
            // SAFETY: each call is given what the one before returned, unless that was null.
            unsafe {
                let list = ibverbs::ibv_get_device_list(&raw mut count);
                Errno(libc::ENODEV).unless(!list.is_null())?;
                for index in 0..count as usize {
                    let context = ibverbs::ibv_open_device(*list.add(index));
                    let pd = if context.is_null() { ptr::null_mut() } else { ibverbs::ibv_alloc_pd(context) };
                    self.0.extend((!pd.is_null()).then_some(Adapter { context, pd }));
                }
                ibverbs::ibv_free_device_list(list);
            }
        }
        Errno(libc::ENODEV).unless(!self.0.is_empty()).map(|()| &self.0[..])
    }

    /// Of those that `fit`: the one that has the earliest of `addresses`, or else the first.
    pub fn choose(&mut self, addresses: &[IpAddr], fit: impl Fn(&Adapter) -> bool) -> Result<Adapter> {
        let fitting: Vec<_> = self.all()?.iter().copied().filter(fit).collect();
        let owner = addresses.iter().find_map(|&ip| fitting.iter().find(|adapter| adapter.has(ip)));
        owner.or(fitting.first()).copied().ok_or(Errno(libc::ENODEV))
    }
}
