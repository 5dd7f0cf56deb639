//! The list of devices, and the function behind each, which starts at its first use and lasts until the process ends.

use std::ffi::{c_char, c_int};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, Mutex, Once, OnceLock};
use std::{mem, ptr};

use bareverbs::{Device, Gid, LinkLayer, Mac, PortInfo};

use super::lock::{count_fork, lock};
use crate::abi::*;
use crate::guard::{self, Errno, Result};
use crate::settings::{self, Profile};

#[repr(C)]
pub struct Listed {
    c: ibv_device,
    /// Providers look here for a pointer of their own, to tell whether the device is theirs.
    not_a_provider: [usize; 16],
    index: usize,
    /// Known from the first open.
    pub link_layer: OnceLock<LinkLayer>,
}

static LISTED: OnceLock<Vec<Listed>> = OnceLock::new();

/// The device of this name, once the program has listed them. It neither locks nor allocates.
pub fn listed(name: &[u8]) -> Option<&'static Listed> {
    LISTED.get()?.iter().find(|device| {
        device
            .c
            .name
            .iter()
            .map(|byte| byte.to_ne_bytes()[0])
            .take_while(|&byte| byte != 0)
            .eq(name.iter().copied())
    })
}

/// Fills a zeroed C string.
pub fn write_text(field: &mut [c_char], text: &str) {
    let room = field.len() - 1;
    field.iter_mut().zip(text.bytes()).take(room).for_each(|(place, byte)| *place = byte as c_char);
}

impl Listed {
    fn new(index: usize) -> Self {
        let mut c =
            ibv_device { node_type: IBV_NODE_CA, transport_type: IBV_TRANSPORT_IB, ..Default::default() };
        let name = format!("bv{index}");
        write_text(&mut c.name, &name);
        write_text(&mut c.dev_name, &name);
        write_text(&mut c.dev_path, &format!("/sys/class/infiniband_verbs/{name}"));
        write_text(&mut c.ibdev_path, &format!("/sys/class/infiniband/{name}"));
        Self { c, not_a_provider: [0; _], index, link_layer: OnceLock::new() }
    }
}

/// What all of a process's opens of one device share.
pub struct Function {
    pub profile: Option<Profile>,
    pub device: Device,
    /// As it was at the start. Only `active` changes.
    pub port: PortInfo,
    /// Peers whose MAC the connection manager has been told.
    pub neighbours: Mutex<std::collections::HashMap<Gid, Mac>>,
}

type Functions = Mutex<Vec<Option<Arc<Function>>>>;

/// A forked child starts again with none, and so never meets a lock that another thread held.
static FUNCTIONS: AtomicPtr<Functions> = AtomicPtr::new(ptr::null_mut());

fn functions() -> &'static Functions {
    extern "C" fn in_child() {
        count_fork();
        FUNCTIONS.store(ptr::null_mut(), Release);
    }
    /// A function with no open context is shut down in order, which leaves nothing of it in the fabric.
    extern "C" fn at_exit() {
        guard::status(|| functions().try_lock().map(|mut started| started.clear()).or(Ok(())));
    }
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers are sound at any time, and this library is never unloaded.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
        libc::atexit(at_exit);
    });
    if FUNCTIONS.load(Acquire).is_null() {
        // The loser of a race leaks an empty list.
        _ = FUNCTIONS.compare_exchange(ptr::null_mut(), Box::into_raw(Box::default()), AcqRel, Acquire);
    }
    // SAFETY: it is set, and never freed.
    unsafe { &*FUNCTIONS.load(Acquire) }
}

/// Threads that `work` starts will take none of the signals that the program expects on its own.
pub fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(libc::sigset_t);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: the set is this thread's earlier mask.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
        }
    }
    // SAFETY: the sets are plain data, which the calls fill.
    let _restore = unsafe {
        let (mut blocked, mut before) = mem::zeroed();
        libc::sigfillset(&mut blocked);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP] {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        Restore(before)
    };
    work()
}

impl Function {
    /// # Safety
    ///
    /// `device` is null, or from the list.
    pub unsafe fn of(device: *mut ibv_device) -> Result<Arc<Self>> {
        // SAFETY: by the caller's promise.
        let &Listed { index, ref link_layer, .. } =
            unsafe { device.cast::<Listed>().as_ref() }.ok_or(Errno::INVALID)?;
        let mut started = lock(functions());
        started.resize(settings::devices().len(), None);
        if let Some(function) = &started[index] {
            return Ok(function.clone());
        }
        let (device, profile) = with_signals_blocked(|| settings::open(index))?;
        if device.spec().pci_address().is_none() {
            guard::note_simulation();
        }
        let function = Self { profile, port: device.port()?, device, neighbours: Mutex::default() };
        link_layer.get_or_init(|| function.port.link_layer);
        Ok(started[index].insert(Arc::new(function)).clone())
    }

    pub fn is_ethernet(&self) -> bool {
        self.port.link_layer == LinkLayer::Ethernet
    }

    /// In network byte order. On Ethernet it is the MAC's EUI-64.
    pub fn guid(&self) -> u64 {
        let [a, b, c, d, e, f] = self.port.mac.0;
        let of_gid = self.port.gid.0.as_chunks().0[1];
        u64::from_ne_bytes(if self.is_ethernet() { [a, b, c, 0xff, 0xfe, d, e, f] } else { of_gid })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    guard::pointer(|| {
        let listed = LISTED.get_or_init(|| (0..settings::devices().len()).map(Listed::new).collect());
        // SAFETY: the array has room for each device and a null; `count` is the caller's.
        unsafe {
            let list = libc::calloc(listed.len() + 1, size_of::<*mut ibv_device>()).cast::<*mut ibv_device>();
            Errno::NO_ROOM.unless(!list.is_null())?;
            listed
                .iter()
                .for_each(|device| list.add(device.index).write(ptr::from_ref(device).cast_mut().cast()));
            if !count.is_null() {
                count.write(listed.len() as c_int);
            }
            Ok(list)
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    // SAFETY: the caller's contract.
    unsafe { libc::free(list.cast()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    // SAFETY: the caller's contract.
    unsafe { device.as_ref() }.map_or(ptr::null(), |device| device.name.as_ptr())
}

/// The kernel has no index for it.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_: *mut ibv_device) -> c_int {
    -1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> u64 {
    // SAFETY: the caller's contract.
    guard::catch(|| Ok(unsafe { Function::of(device) }?.guid())).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    guard::catch(|| Ok(settings::fork_init())).unwrap_or_else(|errno| errno.0)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_int {
    guard::catch(|| Ok(settings::fork_status())).unwrap_or(IBV_FORK_DISABLED)
}
