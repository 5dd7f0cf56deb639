//! The files that UCX expects beside a verbs device. They appear once the program has listed the devices.

use std::ffi::{CStr, c_char, c_int};

use bareverbs::LinkLayer;

use crate::ibverbs;

/// For `/dev/infiniband/bvN`, the path of another character device that anyone may read and write.
pub(super) fn node(path: &CStr) -> Option<*const c_char> {
    let name = path.to_bytes().strip_prefix(b"/dev/infiniband/")?;
    ibverbs::listed(name).map(|_| c"/dev/null".as_ptr())
}

/// Opens a file in memory for a sysfs attribute. The result is that of `open`.
pub(super) fn open_attribute(path: &CStr, flags: c_int) -> Option<c_int> {
    let reads_file = flags & (libc::O_ACCMODE | libc::O_DIRECTORY) == libc::O_RDONLY;
    let text = gid_type(path).filter(|_| reads_file)?;
    let on_exec = if flags & libc::O_CLOEXEC == 0 { 0 } else { libc::MFD_CLOEXEC };
    // SAFETY: the name ends in a zero, the text is as long as is said, and the descriptor is ours.
    unsafe {
        let file = libc::memfd_create(c"bareverbs-sysfs".as_ptr(), on_exec);
        if file >= 0 && libc::pwrite(file, text.as_ptr().cast(), text.len(), 0) < 0 {
            libc::close(file);
            return Some(-1);
        }
        Some(file)
    }
}

/// Without it UCX takes the port for RoCE v1, and a peer with a kernel driver for unreachable.
fn gid_type(path: &CStr) -> Option<&'static str> {
    let name = path.to_bytes().strip_prefix(b"/sys/class/infiniband/")?;
    let device = ibverbs::listed(name.strip_suffix(b"/ports/1/gid_attrs/types/0")?)?;
    Some(if *device.link_layer.get()? == LinkLayer::Ethernet { "RoCE v2\n" } else { "IB/RoCE v1\n" })
}
