//! What the device counts, and what it says of a queue pair.

use bareverbs::{Access, Error, QpOptions, Request, Status};

use super::atomic;
use super::transfer::every_operation;
use crate::memory::Target;
use crate::rig::eventually;
use crate::verdict::{Checked, same, skip_unless};
use crate::{Check, Rig};

pub const CHECKS: &[Check] = &[
    Check("a query gives back what was set", query),
    Check("one-sided operations are counted", served),
    Check("a missing receive and a missing peer are counted", troubles),
    Check("the port counts packets and bytes", port),
];

fn query(rig: &Rig) -> Checked {
    let options =
        QpOptions::default().mtu(512).first_psn(1000).timeout(18).retries(5).rnr_retries(4).rnr_delay(3);
    let (mut near, mut far) = rig.pair_with(&options)?;
    near.deliver(&mut far, 3 * 512)?;
    let (ours, theirs) = (near.qp.query()?.attributes, far.qp.query()?.attributes);
    same("the peer and the MTU", (ours.remote_queue_pair, ours.mtu), (Some(far.qp.number()), Some(512)))?;
    same(
        "the retry settings",
        [ours.timeout, ours.retries, ours.rnr_retries, ours.rnr_delay],
        [18, 5, 4, 3].map(Some),
    )?;
    same("the next sequence numbers", (ours.send_psn, theirs.receive_psn), (Some(1003), Some(1003)))
}

fn supported(rig: &Rig) -> Checked {
    let missing = matches!(rig.near.device().counters(), Err(Error::Invalid { .. }));
    skip_unless(!missing, "firmware gave the device no counters")
}

fn served(rig: &Rig) -> Checked {
    supported(rig)?;
    let ((mut near, mut far), device) = (rig.pair()?, rig.far.device());
    let (before, atomics) = (device.counters()?, atomic::supported(rig).is_ok());
    every_operation(&mut near, &mut far, 8)?;
    every_operation(&mut near, &mut far, 8)?;
    if atomics {
        let target = Target::new(&rig.far, 8, Access::ATOMIC)?;
        near.complete(Request::fetch_add(rig.near.buffer(8)?, target.remote(), 1))?;
    }
    eventually(|| {
        let count = device.counters()?.since(&before);
        let served = [count.writes_served, count.reads_served, count.atomics_served];
        same("the count of writes, reads and atomics", served, [2, 2, atomics.into()])
    })
}

fn troubles(rig: &Rig) -> Checked {
    supported(rig)?;
    let devices = [rig.near.device(), rig.far.device()];
    let before = [devices[0].counters()?, devices[1].counters()?];
    let (mut near, _far) = rig.pair_with(&QpOptions::default().rnr_retries(1))?;
    near.qp.send(b"x")?;
    near.sent(Status::RnrRetryExceeded)?;
    let (mut near, _) = rig.pair_with(&QpOptions::default().timeout(8).retries(1))?;
    near.qp.send(b"x")?;
    near.sent(Status::RetryExceeded)?;
    eventually(|| {
        let (ours, theirs) =
            (devices[0].counters()?.since(&before[0]), devices[1].counters()?.since(&before[1]));
        let counts = [ours.rnr_naks, ours.timeouts, ours.failed_requests, theirs.no_receive];
        ensure!(!counts.contains(&0), "the requester counted {ours:?}, and the responder {theirs:?}");
        Ok(())
    })
}

fn port(rig: &Rig) -> Checked {
    skip_unless(!rig.one_function, "loopback does not pass the port")?;
    let (mut near, mut far) = rig.pair()?;
    let devices = [rig.near.device(), rig.far.device()];
    let before = [devices[0].port_counters()?, devices[1].port_counters()?];
    near.deliver(&mut far, 10 * rig.mtu)?;
    eventually(|| {
        let (ours, theirs) =
            (devices[0].port_counters()?.since(&before[0]), devices[1].port_counters()?.since(&before[1]));
        let (packets, bytes) =
            (ours.packets_sent.min(theirs.packets_received), ours.bytes_sent.min(theirs.bytes_received));
        let counted = packets >= 10 && bytes > 10 * rig.mtu as u64;
        ensure!(
            counted && theirs.receive_errors == 0,
            "the sender counted {ours:?}, and the receiver {theirs:?}"
        );
        Ok(())
    })
}
