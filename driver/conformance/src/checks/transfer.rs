//! Send, write and read at every size where segmentation changes.

use bareverbs::{Access, Operation, QpOptions, Request, Status, Transport};

use crate::memory::{Target, filled, pattern, same_bytes};
use crate::rig::{End, eventually};
use crate::verdict::{Checked, for_each, present, same};
use crate::{Check, Rig};

pub const CHECKS: &[Check] = &[
    Check("send", |rig| send(rig, Transport::Rc, None)),
    Check("send with immediate", |rig| send(rig, Transport::Rc, IMMEDIATE)),
    Check("write", |rig| write(rig, Transport::Rc, None)),
    Check("write with immediate", |rig| write(rig, Transport::Rc, IMMEDIATE)),
    Check("read", read),
    Check("a megabyte each way", megabyte),
    Check("the smallest MTU", smallest_mtu),
    Check("a read sees the write before it", read_after_write),
    Check("a fenced write waits for the read before it", fence),
    Check("more reads than may be outstanding", many_reads),
];

/// Four different bytes, so that a swap shows.
pub const IMMEDIATE: Option<u32> = Some(0x8142_c304);

pub fn with_immediate<D>(request: Request<D>, immediate: Option<u32>) -> Request<D> {
    match immediate {
        Some(value) => request.immediate(value),
        None => request,
    }
}

pub fn send(rig: &Rig, transport: Transport, immediate: Option<u32>) -> Checked {
    const SPARE: usize = 9;
    let (mut near, mut far) = rig.pair_with(&QpOptions::default().transport(transport))?;
    for_each("size", rig.sizes(), |size| {
        let (message, mut room) = (pattern(size, size), pattern(size + 1, size + SPARE));
        far.qp.receive_with_id(filled(&rig.far, &room)?, !(size as u64))?;
        let request = Request::send(filled(&rig.near, &message)?).id(size as u64);
        let sent = near.complete(with_immediate(request, immediate))?;
        same(
            "the send's completion",
            (sent.id(), sent.operation(), sent.queue_pair()),
            (size as u64, Operation::Send, near.qp.number()),
        )?;
        same_bytes("the buffer that came back", sent.data(), &message)?;

        let got = far.received_bytes(&message)?;
        same(
            "the receive's completion",
            (got.id(), got.operation(), got.queue_pair(), got.byte_len(), got.immediate()),
            (!(size as u64), Operation::Receive, far.qp.number(), size, immediate),
        )?;
        let mut buffer = present("the receive's buffer", got.into_buffer())?;
        buffer.set_len(room.len())?;
        room[..size].copy_from_slice(&message);
        same_bytes("the receive's whole buffer", &buffer, &room)
    })
}

pub fn write(rig: &Rig, transport: Transport, immediate: Option<u32>) -> Checked {
    let (mut near, mut far) = rig.pair_with(&QpOptions::default().transport(transport))?;
    for_each("size", rig.sizes(), |size| {
        let (data, mut target) = (pattern(size, size), Target::new(&rig.far, size + 6, Access::WRITE)?);
        far.qp.receive(filled(&rig.far, b"untouched")?)?;
        let request = Request::write(filled(&rig.near, &data)?, target.remote().slice(3..3 + size as u64)?);
        same(
            "the operation",
            near.complete(with_immediate(request, immediate))?.operation(),
            Operation::Write,
        )?;
        target.expected()[3..3 + size].copy_from_slice(&data);
        if immediate.is_some() {
            let got = far.received(Status::Success)?;
            same(
                "the receive's completion",
                (got.operation(), got.byte_len(), got.immediate()),
                (Operation::ReceiveWrite, size, immediate),
            )?;
            let mut buffer = present("the receive's buffer", got.into_buffer())?;
            buffer.set_len(buffer.capacity())?;
            same_bytes("the receive's buffer", &buffer, b"untouched")?;
        }
        // An acknowledgement, and still less an unreliable completion, does not say that the data is in memory.
        eventually(|| target.verify())
    })?;
    far.stays_quiet()
}

fn read_back(near: &mut End, target: &mut Target, offset: usize, size: usize) -> Checked {
    let done = near.complete(Request::read(near.pd.buffer(size)?, target.at(offset as isize, size)))?;
    same("the read's completion", (done.operation(), done.byte_len()), (Operation::Read, size))?;
    same_bytes("what was read", done.data(), &target.expected()[offset..offset + size])
}

fn read(rig: &Rig) -> Checked {
    let (mut near, mut far) = rig.pair()?;
    for_each("size", rig.sizes(), |size| {
        let mut target = Target::new(&rig.far, size + 6, Access::READ)?;
        read_back(&mut near, &mut target, 3, size)?;
        target.verify()
    })?;
    far.stays_quiet()
}

/// Sends, writes and reads `size` bytes.
pub fn every_operation(near: &mut End, far: &mut End, size: usize) -> Checked {
    near.deliver(far, size)?;
    let (data, mut target) = (pattern(7, size), Target::new(&far.pd, size, Access::READ | Access::WRITE)?);
    near.complete(Request::write(filled(&near.pd, &data)?, target.remote()))?;
    target.expected().copy_from_slice(&data);
    read_back(near, &mut target, 0, size)?;
    target.verify()
}

fn megabyte(rig: &Rig) -> Checked {
    let (mut near, mut far) = rig.pair()?;
    every_operation(&mut near, &mut far, (1 << 20) + 1)?;
    every_operation(&mut far, &mut near, 1 << 20)
}

fn smallest_mtu(rig: &Rig) -> Checked {
    let (mut near, mut far) = rig.pair_with(&QpOptions::default().mtu(256))?;
    for_each("size", [255, 256, 257, 10_000], |size| every_operation(&mut near, &mut far, size))
}

fn read_after_write(rig: &Rig) -> Checked {
    let (mut near, _far) = rig.pair()?;
    let data = pattern(2, 9 * rig.mtu);
    let target = Target::new(&rig.far, data.len(), Access::READ | Access::WRITE)?;
    let (source, sink) = (filled(&rig.near, &data)?, rig.near.buffer(data.len())?);
    near.qp.write(source, target.remote())?;
    near.qp.read(sink, target.remote())?;
    near.sent(Status::Success)?;
    same_bytes("what was read", near.sent(Status::Success)?.data(), &data)
}

fn fence(rig: &Rig) -> Checked {
    const LEN: usize = 1 << 20;
    let (mut near, _far) = rig.pair()?;
    let mut target = Target::new(&rig.far, LEN, Access::READ | Access::WRITE)?;
    // The write aims at the bytes that the read reaches last.
    let mut batch = near.qp.batch();
    batch.post(Request::read(rig.near.buffer(LEN)?, target.remote()))?;
    batch.post(Request::write(b"too soon", target.at(LEN as isize - 8, 8)).fence())?;
    drop(batch);
    same_bytes("what was read", near.sent(Status::Success)?.data(), target.expected())?;
    near.sent(Status::Success)?;
    target.expected()[LEN - 8..].copy_from_slice(b"too soon");
    eventually(|| target.verify())
}

fn many_reads(rig: &Rig) -> Checked {
    const READS: usize = 100;
    let (mut near, _far) = rig.pair()?;
    let size = rig.mtu + 1;
    let mut target = Target::new(&rig.far, size + READS, Access::READ)?;
    let mut batch = near.qp.batch();
    for (offset, buffer) in rig.near.buffers(READS, size)?.into_iter().enumerate() {
        batch.post(Request::read(buffer, target.at(offset as isize, size)))?;
    }
    drop(batch);
    for_each("read", 0..READS, |offset| {
        same_bytes("what was read", near.sent(Status::Success)?.data(), &target.expected()[offset..][..size])
    })
}
