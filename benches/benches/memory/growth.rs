//! Processor time to make, use and drop ever more of each kind of memory, and what watching costs a transfer.

#![allow(unsafe_code, reason = "registers by address, and reads a clock")]

use std::any::Any;

use bareverbs::raw::{Data, MemoryKey, Rights, Segment};
use bareverbs::{Access, Connection, Device, ProtectionDomain, QpOptions, Remote, Request};
use memmap2::MmapMut;

use crate::{Outcome, Report};

const PAGE: usize = 4096;
/// The last is close to the most mappings that VFIO, and so `sim:strict`, allows.
const COUNTS: [usize; 3] = [1_000, 10_000, 65_000];
const BATCH: usize = 50;
const KINDS: [&str; 6] =
    ["buffers", "regions", "keys", "adopted buffers", "raw registrations", "lent ranges"];

/// Of all threads, in microseconds.
fn processor_time() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` outlives the call.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 * 1e6 + time.tv_nsec as f64 / 1e3
}

fn register(domain: &ProtectionDomain, memory: &mut [u8]) -> Outcome<(MemoryKey, Remote)> {
    // SAFETY: every caller drops the key before the memory, and never looks at that.
    let key = unsafe {
        domain.register(memory.as_mut_ptr(), memory.len(), Rights::LOCAL_READ.with_remote(Access::WRITE))
    }?;
    let remote = Remote::new(key.address(), memory.len() as u64, key.key());
    Ok((key, remote))
}

/// Sleeps rather than polls, so that a strict function's waits are not counted.
fn complete(pair: &mut Connection, count: usize) -> Outcome<Vec<Box<dyn Any>>> {
    let one = |_| loop {
        match pair.poll() {
            Some(completion) => {
                break completion.check().map(|()| Box::new(completion) as _).map_err(Into::into);
            }
            None => std::thread::sleep(std::time::Duration::from_micros(20)),
        }
    };
    (0..count).map(one).collect()
}

/// Microseconds for each of `count`, which all exist at once unless they are lent.
fn cost(device: &str, kind: &str, count: usize) -> Outcome<f64> {
    let domain = Device::open(device)?.protection_domain()?;
    let (mut near, _far) = bareverbs::testing::connect(&domain, &domain, &QpOptions::default())?;
    let (region, mut memory) = (domain.region(PAGE)?, MmapMut::map_anon(count * PAGE)?);
    let target = region.export(.., Access::WRITE)?;
    let (start, mut kept) = (processor_time(), Vec::<Box<dyn Any>>::new());
    for batch in memory.chunks_mut(BATCH * PAGE) {
        for page in batch.chunks_mut(PAGE) {
            match kind {
                "buffers" => near.write(domain.buffer(64)?, target.remote())?,
                "adopted buffers" => near.write(domain.adopt(vec![0; 64])?, target.remote())?,
                "regions" | "keys" => {
                    let whole = if kind == "keys" { region.clone() } else { domain.region(64)? };
                    let export = whole.export(.., Access::WRITE)?;
                    near.write(b"used", export.remote())?;
                    kept.push(Box::new(export));
                }
                "raw registrations" => {
                    let (key, remote) = register(&domain, page)?;
                    near.write(b"used", remote)?;
                    kept.push(Box::new(key));
                }
                _ => domain.lend(&page[..64], |loan| {
                    near.write(loan.buffer()?, target.remote())?;
                    Ok(complete(&mut near, 1).map(drop))
                })??,
            };
        }
        if kind != "lent ranges" {
            kept.extend(complete(&mut near, BATCH)?);
        }
    }
    drop(kept);
    bareverbs::cache::flush();
    Ok((processor_time() - start) / count as f64)
}

pub fn many_objects(report: &mut Report) -> Outcome {
    bareverbs::cache::set_limits(bareverbs::cache::Limits::default());
    for device in ["sim", "sim:delay=1us"] {
        println!("Processor time for one of {} on {device}, over one of {}", COUNTS[2], COUNTS[0]);
        for kind in KINDS {
            let each = COUNTS.iter().map(|&count| cost(device, kind, count)).collect::<Outcome<Vec<_>>>()?;
            report.row(&format!("{kind} ({each:.1?} us)"), each[2] / each[0], Some(2.));
        }
    }
    Ok(())
}

pub fn watched_transfer(report: &mut Report) -> Outcome {
    const ROUNDS: usize = 20_000;
    println!("Nanoseconds more for a write to raw memory than to a region, on sim");
    let domain = Device::open("sim")?.protection_domain()?;
    let (mut near, _far) = domain.loopback()?;
    let (region, mut memory, mut source) = (domain.region(PAGE)?, MmapMut::map_anon(PAGE)?, vec![0; PAGE]);
    let (export, (_key, raw), (from, _)) =
        (region.export(.., Access::WRITE)?, register(&domain, &mut memory)?, register(&domain, &mut source)?);
    for len in [8, PAGE as u32] {
        let list = [Segment { address: from.address(), len, key: from.key() }];
        let mut time = |to: Remote| -> Outcome<f64> {
            let start = std::time::Instant::now();
            for _ in 0..ROUNDS {
                // SAFETY: the source is left alone until the request has completed.
                unsafe { near.post_raw(Request::write(Data::Gather(&list), to)) }?;
                while near.poll().is_none() {}
            }
            Ok(start.elapsed().as_secs_f64() * 1e9 / ROUNDS as f64)
        };
        let mut least = [f64::MAX; 2];
        for _ in 0..9 {
            least = [least[0].min(time(export.remote())?), least[1].min(time(raw)?)];
        }
        report.row(&format!("{len} bytes ({:.0} ns to a region)", least[0]), least[1] - least[0], None);
    }
    Ok(())
}
