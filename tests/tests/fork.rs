//! A fork leaves the parent's traffic alone, and keeps the driver's memory from the child.
#![allow(unsafe_code, reason = "fork and waitpid")]

use std::io::{Read, Write, pipe};
use std::ops::Range;

use bareverbs::{Buffer, Refusal};
use bareverbs_tests::{DEADLINE, Peer};
use procfs_core::FromRead;
use procfs_core::process::{MMPermissions, MemoryMap, MemoryMaps, VmFlags};

const MESSAGE_BYTES: usize = 3 * 4096 + 1;

fn mappings(process: &str) -> Vec<MemoryMap> {
    MemoryMaps::from_file(format!("/proc/{process}/smaps")).unwrap().0
}

fn holds(map: &MemoryMap, address: usize) -> bool {
    (map.address.0..map.address.1).contains(&(address as u64))
}

fn kept_from_children(map: &MemoryMap) -> bool {
    map.extension.vm_flags.contains(VmFlags::DC)
}

/// Rewrites the buffer for each message, which is what moves an unprotected parent to a copy of its page.
fn echo(peer: &mut Peer, mut buffers: [Buffer; 2], rounds: Range<u8>) -> [Buffer; 2] {
    for round in rounds {
        let [mut out, back] = buffers;
        out.fill(round);
        peer.connection.receive_with_id(back, 1).unwrap();
        peer.connection.send(out).unwrap();
        let mut done = [(); 2].map(|()| peer.connection.wait_timeout(DEADLINE).unwrap().unwrap());
        done.sort_by_key(|completion| completion.id());
        assert!(done[1].data() == [round; MESSAGE_BYTES], "round {round} came back changed");
        buffers = done.map(|completion| completion.into_buffer().unwrap());
    }
    buffers
}

#[test]
fn the_parent_carries_on_while_a_child_lives() {
    let mut peer = Peer::start(|pd, connection, _| {
        let mut buffer = pd.buffer(MESSAGE_BYTES).unwrap();
        for _ in 0..255 {
            connection.receive(buffer).unwrap();
            let message = connection.wait().unwrap().into_buffer().unwrap();
            connection.send(message).unwrap();
            buffer = connection.wait().unwrap().into_buffer().unwrap();
        }
    });
    let buffers = [(); 2].map(|()| peer.pd.buffer(MESSAGE_BYTES).unwrap());
    let buffers = echo(&mut peer, buffers, 0..50);
    let (region, heap) = (peer.pd.region(8).unwrap(), Box::new(0u8));

    let before = mappings("self");
    let marked = |address: usize| kept_from_children(before.iter().find(|map| holds(map, address)).unwrap());
    let owned = [buffers[0].as_ptr().addr(), region.words().as_ptr().addr()];
    assert!(owned.into_iter().all(marked), "DMA memory lacks dc");
    assert!(
        !marked((&raw const *heap).addr()) && !marked((&raw const heap).addr()),
        "the heap or stack has dc"
    );
    let shared: Vec<_> = before
        .iter()
        .filter(|map| map.perms.contains(MMPermissions::WRITE | MMPermissions::SHARED))
        .collect();
    assert!(
        !shared.is_empty() && shared.iter().all(|map| kept_from_children(map)),
        "a ring lacks dc: {shared:#?}"
    );

    let (mut hold, mut release) = pipe().unwrap();
    // SAFETY: the child takes no lock: it makes one refused post, reads a pipe and exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        drop(release);
        let refused =
            peer.connection.send(b"child").is_err_and(|refused| refused.reason() == Refusal::Inherited);
        let released = hold.read_exact(&mut [0]).is_ok();
        // SAFETY: ends the child without running the parent's destructors.
        unsafe { libc::_exit(i32::from(!(refused && released))) };
    }
    assert!(child > 0, "fork failed");

    let buffers = echo(&mut peer, buffers, 50..250);
    let inherited = mappings(&child.to_string());
    assert!(!inherited.is_empty(), "the child is dead");
    assert!(!inherited.iter().any(|map| owned.iter().any(|&address| holds(map, address))));

    release.write_all(&[0]).unwrap();
    let mut status = -1;
    // SAFETY: `status` outlives the call.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    echo(&mut peer, buffers, 250..255);
    peer.finish();
}
