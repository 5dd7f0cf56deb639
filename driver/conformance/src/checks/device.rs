//! What bring-up leaves behind: a healthy device that describes itself, and makes and frees objects.

use std::collections::HashSet;
use std::thread::{scope, sleep};
use std::time::Instant;

use bareverbs::{Access, QpOptions, Request, Status};

use crate::memory::Target;
use crate::rig::{End, QUIET};
use crate::verdict::{Checked, Stop, for_each, present, same};
use crate::{Check, Rig};

pub const CHECKS: &[Check] = &[
    Check("firmware is healthy", |rig| Ok(rig.near.device().check()?)),
    Check("the port has an address and an MTU", port),
    Check("objects are made and freed", objects),
    Check("threads use the device at once", threads),
    Check("the clock runs at its stated rate", clock),
    Check("completions carry the clock's time", timestamps),
];

fn port(rig: &Rig) -> Checked {
    let port = rig.near.device().port()?;
    ensure!([256, 512, 1024, 2048, 4096].contains(&port.mtu), "the path MTU is {}", port.mtu);
    ensure!(!port.active || port.gid != Default::default(), "the port is active and has no GID");
    Ok(())
}

fn objects(rig: &Rig) -> Checked {
    for_each("round", 0..3, |_| {
        let pd = rig.near.device().protection_domain()?;
        let make = |_| Ok((End::new(&pd, &QpOptions::default())?, Target::new(&pd, 8, Access::READ)?));
        let made = (0..16).map(make).collect::<Checked<Vec<_>>>()?;
        let numbers: HashSet<_> = made.iter().map(|(end, _)| end.qp.number()).collect();
        let keys: HashSet<_> = made.iter().map(|(_, target)| target.remote().key()).collect();
        same("the count of distinct queue pair numbers and keys", (numbers.len(), keys.len()), (16, 16))
    })
}

fn threads(rig: &Rig) -> Checked {
    let work = || {
        let (mut near, mut far) = rig.pair()?;
        for_each("size", (0..20).map(|step| step * 501), |size| near.deliver(&mut far, size))
    };
    scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(work));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().map_err(|_| Stop::failed("a thread panicked"))?)
    })
}

fn clock(rig: &Rig) -> Checked {
    let device = rig.near.device();
    let outer = Instant::now();
    let start = device.clock()?;
    let inner = Instant::now();
    sleep(QUIET);
    let least = inner.elapsed().as_secs_f64();
    let end = device.clock()?;
    let most = outer.elapsed().as_secs_f64();
    let seconds = match device.info().clock_khz {
        0 => {
            (end >> 32).wrapping_sub(start >> 32) as f64
                + (f64::from(end as u32) - f64::from(start as u32)) / 1e9
        }
        khz => end.wrapping_sub(start) as f64 / (f64::from(khz) * 1e3),
    };
    ensure!((least * 0.9..most * 1.1).contains(&seconds), "it counted {seconds} s in {least} to {most} s");
    Ok(())
}

fn timestamps(rig: &Rig) -> Checked {
    let (mut near, mut far) = rig.pair()?;
    let clocks = || Checked::Ok([rig.near.device().clock()?, rig.far.device().clock()?]);
    for_each("message", 0..3, |_| {
        far.offer(8)?;
        let before = clocks()?;
        let stamps = [near.complete(Request::send(b"time"))?, far.received(Status::Success)?];
        let after = clocks()?;
        for_each("end", [0, 1], |end| {
            let (span, stamp) =
                (before[end]..=after[end], present("the timestamp", stamps[end].timestamp())?);
            ensure!(span.contains(&stamp), "the timestamp {stamp} is outside {span:?}");
            Ok(())
        })
    })
}
