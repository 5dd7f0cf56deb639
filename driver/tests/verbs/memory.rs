//! Buffers, pools, regions and exports.

use bareverbs::{Access, Buffer, Connection, QpOptions, Remote, Status};

use crate::support::*;

#[test]
fn a_buffer_is_one_word_and_shares_no_byte_with_its_neighbours() {
    assert_eq!(size_of::<Option<Buffer>>(), size_of::<usize>());
    let domain = domain();
    for capacity in [0, 1, 9, 64, 65] {
        let mut buffers = domain.buffers(100, capacity).unwrap();
        buffers.iter_mut().zip(0..).for_each(|(buffer, index)| buffer.fill(index));
        assert!(buffers.iter().zip(0..).all(|(buffer, index)| **buffer == vec![index; capacity]));
        assert_says(buffers[0].set_len(capacity + 1).unwrap_err(), &capacity.to_string());
    }
}

#[test]
fn a_long_chain_returns_to_its_pool() {
    let pool = domain().pool(100_000, 1).unwrap();
    let chain = std::iter::from_fn(|| pool.take()).reduce(|tail, mut head| {
        head.chain(tail);
        head
    });
    assert_eq!(pool.available(), 0);
    drop(chain);
    assert_eq!(pool.available(), pool.count());
}

#[test]
fn a_region_copies_at_every_alignment() {
    let region = domain().region(37).unwrap();
    let (mut model, mut seen) = ([0u8; 37], [0u8; 37]);
    for (start, end) in (0..=37).flat_map(|start| (start..=37).map(move |end| (start, end))) {
        model[start..end].iter_mut().zip(start * end..).for_each(|(byte, value)| *byte = value as u8);
        region.write(start, &model[start..end]).unwrap();
        region.read(start, &mut seen[start..end]).unwrap();
        assert_eq!(seen, model);
        region.read(0, &mut seen).unwrap();
        assert_eq!(seen, model);
    }
    assert_says(region.write(30, &[0; 8]).unwrap_err(), "30..38");
    assert!(region.read(usize::MAX, &mut [0]).is_err());
}

fn outcome(near: &mut Connection) -> Status {
    next(near.queues().1).status()
}

#[test]
fn a_peer_reaches_only_what_is_exported_and_only_until_it_is_revoked() {
    let domain = domain();
    let region = domain.region(3 * 4096).unwrap();
    let write = |remote: Remote| {
        let (mut near, _far) = domain.loopback().unwrap();
        near.write(b"12345678", remote).unwrap();
        outcome(&mut near)
    };
    let grant = region.export(4093..4101, Access::WRITE).unwrap();
    let (remote, read_only) = (grant.remote(), region.export(.., Access::READ).unwrap());
    let shifted = |by| Remote::new(remote.address().wrapping_add_signed(by), 8, remote.key());
    let buffer = domain.buffer(8).unwrap();
    let owned = Remote::new(buffer.segment().address, 8, buffer.segment().key);
    for forbidden in [shifted(1), shifted(-1), read_only.remote(), owned] {
        assert_eq!(write(forbidden), Status::RemoteAccess);
    }
    assert_eq!(write(remote), Status::Success);
    let mut bytes = [9; 10];
    region.read(4092, &mut bytes).unwrap();
    assert_eq!((&bytes, &*buffer), (b"\x0012345678\0", &[0; 8][..]));

    grant.revoke();
    // Enough for the key's value to come round again.
    for _ in 0..300 {
        let again = region.export(4093..4101, Access::WRITE).unwrap();
        assert_ne!(again.remote().address(), remote.address());
    }
    assert_eq!(write(remote), Status::RemoteAccess);
}

#[test]
fn a_buffer_of_another_device_touches_nothing_on_this_one() {
    let (_domain, mut near, mut far) = loopback(QpOptions::default());
    let neighbour = far.domain().buffer(8).unwrap();
    far.receive(domain().buffer(8).unwrap()).unwrap();
    near.send(b"astray").unwrap();
    assert_eq!(outcome(&mut far), Status::LocalProtection);
    assert_eq!(*neighbour, [0; 8]);
}
