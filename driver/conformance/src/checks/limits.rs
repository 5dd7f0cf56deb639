//! Sizes and counts at the device's stated limits work, and those past them are refused with the limit named.

use std::fmt::Display;

use bareverbs::{Access, QpOptions, Request, Status};

use super::lists::{chain, joined};
use crate::memory::{Target, pattern, same_bytes};
use crate::rig::End;
use crate::verdict::{Checked, for_each, present, refusal};
use crate::{Check, Rig};

pub const CHECKS: &[Check] = &[
    Check("queues past the device's limits", past_device_limits),
    Check("requests past a queue pair's limits", past_queue_limits),
    Check("the longest inline data", longest_inline),
    Check("the longest lists", longest_lists),
    Check("queues of depth one", depth_one),
];

#[track_caller]
pub fn refused_naming<T, E: Display>(what: &str, limit: impl Display, result: Result<T, E>) -> Checked {
    let (message, limit) = (refusal(what, result)?.to_string(), limit.to_string());
    let mut numbers = message.split(|c: char| !c.is_ascii_digit());
    ensure!(numbers.any(|number| number == limit), "for {what}, \"{message}\" omits the limit, {limit}");
    Ok(())
}

fn past_device_limits(rig: &Rig) -> Checked {
    let (device, info) = (rig.near.device(), rig.near.device().info());
    let cq = device.completion_queue(End::COMPLETIONS)?;
    let settings = [
        ("scatter list", info.max_scatter, QpOptions::max_scatter as fn(_, _) -> _),
        ("receive depth", info.max_queue_depth, QpOptions::receive_depth),
        ("inline length", info.max_inline, QpOptions::max_inline),
        ("gather list", info.max_gather, QpOptions::max_gather),
    ];
    for (what, limit, set) in settings {
        for_each("value", [limit + 1, u32::MAX], |value| {
            refused_naming(what, limit, rig.near.queue_pair(&cq, &set(QpOptions::default(), value)))
        })?;
    }
    // The shortest requests take one block each, and the driver keeps one back.
    let deepest = QpOptions::default().max_inline(0).send_depth(info.max_queue_depth);
    refused_naming("send depth", info.max_queue_depth - 1, rig.near.queue_pair(&cq, &deepest))?;
    for_each("depth", [info.max_completions + 1, u32::MAX], |depth| {
        refused_naming("a completion queue", info.max_completions, device.completion_queue(depth))
    })?;
    refusal("an MTU of 300", rig.pair_with(&QpOptions::default().mtu(300)))?;
    refusal("a buffer the size of the address space", rig.near.buffer(usize::MAX))?;
    refusal("a region the size of the address space", rig.near.region(usize::MAX)).map(drop)
}

fn past_queue_limits(rig: &Rig) -> Checked {
    let (mut near, mut far) =
        rig.pair_with(&QpOptions::default().max_inline(60).max_gather(1).max_scatter(1))?;
    refusal("2,000 bytes inline", near.qp.send(&[0; 2000]))?;
    let cuts: Vec<_> = (1..70).collect();
    let (data, target) = (pattern(8, 70), Target::new(&rig.far, 70, Access::WRITE)?);
    let refused =
        refusal("a long gather list", near.qp.write(chain(&rig.near, &data, &cuts)?, target.remote()))?;
    let list = present("the refused list", refused.into_buffer())?;
    let refused = refusal("a long scatter list", near.qp.receive(list))?;
    same_bytes("the refused list", &joined(refused.into_buffer())?, &data)?;
    near.deliver(&mut far, 1)?;
    target.verify()
}

fn longest_inline(rig: &Rig) -> Checked {
    let longest = rig.near.device().info().max_inline;
    let (mut near, mut far) = rig.pair_with(&QpOptions::default().send_depth(2).max_inline(longest))?;
    for_each("round", 0..5, |round| {
        let data = pattern(round, longest as usize);
        let mut target = Target::new(&rig.far, data.len(), Access::WRITE)?;
        far.offer(data.len())?;
        near.complete(Request::write(&data[..], target.remote()))?;
        near.complete(Request::send(&data[..]))?;
        far.received_bytes(&data)?;
        target.expected().copy_from_slice(&data);
        target.verify()
    })
}

fn longest_lists(rig: &Rig) -> Checked {
    let longest = rig.near.device().info().max_gather;
    let options =
        QpOptions::default().send_depth(2).receive_depth(2).max_gather(longest).max_scatter(longest);
    let (mut near, mut far) = rig.pair_with(&options)?;
    let cuts = |step| (1..longest as usize).map(|piece| piece * step).collect::<Vec<_>>();
    let message = pattern(9, 5 * longest as usize);
    far.qp.receive(chain(&rig.far, &vec![0; message.len()], &cuts(3))?)?;
    near.complete(Request::send(chain(&rig.near, &message, &cuts(5))?))?;
    same_bytes("the message", &joined(far.received(Status::Success)?.into_buffer())?, &message)
}

fn depth_one(rig: &Rig) -> Checked {
    let (mut near, mut far) = rig.pair_with(&QpOptions::default().send_depth(1).receive_depth(1))?;
    for_each("size", rig.sizes(), |size| near.deliver(&mut far, size))
}
