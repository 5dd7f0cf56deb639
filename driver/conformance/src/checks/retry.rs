//! A receiver that is not ready, or not there.

use std::time::{Duration, Instant};

use bareverbs::{Access, QpOptions, QpState, Request, Status};

use crate::memory::{Target, filled, pattern};
use crate::rig::End;
use crate::verdict::{Checked, for_each, same};
use crate::{Check, Rig};

pub const CHECKS: &[Check] = &[
    Check("a send waits for a receive", send_waits),
    Check("a write with immediate waits for a receive", write_waits),
    Check("RNR retries run out", rnr_exceeded),
    Check("retries run out when the peer has gone", retry_exceeded),
    Check("a request reaches a peer that connects late", late_peer),
];

/// Code 14 waits 1.28 ms.
const RNR_DELAY: (u8, Duration) = (14, Duration::from_micros(1280));

fn send_waits(rig: &Rig) -> Checked {
    let (mut near, mut far) = rig.pair_with(&QpOptions::default().rnr_delay(RNR_DELAY.0))?;
    let messages = [1, 3 * rig.mtu, 0].map(|size| pattern(size, size));
    for message in &messages {
        near.qp.send(filled(&rig.near, message)?)?;
    }
    for_each("message", 0..messages.len(), |turn| {
        near.stays_quiet()?;
        far.offer(messages[turn].len())?;
        far.received_bytes(&messages[turn])?;
        near.sent(Status::Success).map(drop)
    })?;
    far.offer(1)?;
    far.stays_quiet()
}

fn write_waits(rig: &Rig) -> Checked {
    let (mut near, mut far) = rig.pair_with(&QpOptions::default().rnr_delay(RNR_DELAY.0))?;
    let data = pattern(4, 3 * rig.mtu);
    let mut target = Target::new(&rig.far, data.len(), Access::WRITE)?;
    near.qp.post(Request::write(filled(&rig.near, &data)?, target.remote()).immediate(9))?;
    near.stays_quiet()?;
    far.offer(0)?;
    let got = far.received(Status::Success)?;
    same("the immediate and the length", (got.immediate(), got.byte_len()), (Some(9), data.len()))?;
    near.sent(Status::Success)?;
    target.expected().copy_from_slice(&data);
    target.verify()
}

/// The first of two sends must fail with `status`, no sooner than `least`, and take the second with it.
fn gives_up(near: &mut End, status: Status, least: Duration) -> Checked {
    let start = Instant::now();
    near.qp.send(b"first")?;
    near.qp.send(b"second")?;
    near.sent(status)?;
    ensure!(start.elapsed() >= least, "it gave up after {:?}, before {least:?}", start.elapsed());
    near.sent(Status::Flushed)?;
    near.is_in(QpState::Error)
}

fn rnr_exceeded(rig: &Rig) -> Checked {
    for_each("retries", [0, 3], |retries| {
        let (mut near, far) =
            rig.pair_with(&QpOptions::default().rnr_retries(retries).rnr_delay(RNR_DELAY.0))?;
        gives_up(&mut near, Status::RnrRetryExceeded, RNR_DELAY.1 * retries.into())?;
        far.is_in(QpState::ReadyToSend)
    })
}

fn retry_exceeded(rig: &Rig) -> Checked {
    // Code 10 waits 4.19 ms. A card may round that up, but not down.
    let (mut near, far) = rig.pair_with(&QpOptions::default().timeout(10).retries(2))?;
    drop(far);
    gives_up(&mut near, Status::RetryExceeded, Duration::from_millis(2 * 4))
}

fn late_peer(rig: &Rig) -> Checked {
    let options = QpOptions::default();
    let (mut near, mut far) = (End::new(&rig.near, &options)?, End::new(&rig.far, &options)?);
    near.qp.connect(&far.qp.endpoint())?;
    far.offer(5)?;
    near.qp.send(b"early")?;
    far.stays_quiet()?;
    far.qp.connect(&near.qp.endpoint())?;
    far.received_bytes(b"early")?;
    near.sent(Status::Success).map(drop)
}
