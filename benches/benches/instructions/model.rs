//! The loops in which the model's instructions are counted: two simulated devices, and one thread that steps both.
//!
//! A count covers both ends of a message, its share of the acknowledgements, and what the devices' own threads do
//! meanwhile. It leaves out the driver and the loop.

use std::error::Error;

use bareverbs::{Completion, CompletionQueue, Device, QpOptions, QueuePair, Request};

use crate::callgrind;

/// How many messages, or empty polls, each counted function handles.
const MESSAGES: usize = 1 << 14;
/// One send in so many is signalled.
const BATCH: usize = 64;
const MESSAGE: [u8; 8] = *b"nicsim's";

/// A loop, what it does, and its count on x86-64.
pub const CASES: &[(&str, &str, f64)] = &[
    ("batched", "an 8-byte send, 64 to a doorbell", 444.7),
    ("single", "  with a doorbell of its own", 800.1),
    ("lone", "  as half of a round trip", 1094.9),
    ("idle", "an empty poll", 89.4),
];

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

struct End {
    pair: QueuePair,
    cq: CompletionQueue,
}

impl End {
    fn open() -> Outcome<Self> {
        let device = Device::open("sim")?;
        let (domain, cq) = (device.protection_domain()?, device.completion_queue(2 * BATCH as u32)?);
        let mut pair = domain.queue_pair(&cq, &QpOptions::default())?;
        for buffer in domain.buffers(BATCH, MESSAGE.len())? {
            pair.receive(buffer)?;
        }
        Ok(Self { pair, cq })
    }

    fn wait(&mut self) -> Outcome<Completion> {
        loop {
            if let Some(completion) = self.cq.poll() {
                completion.check()?;
                return Ok(completion);
            }
        }
    }

    fn send(&mut self, number: usize) -> Outcome {
        Ok(self.pair.post(Request::send(&MESSAGE).signalled(number == BATCH))?)
    }

    fn receive(&mut self) -> Outcome {
        let buffer = loop {
            if let Some(buffer) = self.wait()?.into_buffer() {
                break Some(buffer).filter(|buffer| **buffer == MESSAGE);
            }
        };
        Ok(self.pair.receive(buffer.ok_or("a message arrived changed")?)?)
    }
}

/// `round` sends and receives one batch.
#[inline(always)]
fn rounds([sender, receiver]: &mut [End; 2], round: impl Fn(&mut End, &mut End) -> Outcome) -> Outcome {
    for _ in 0..MESSAGES / BATCH {
        round(sender, receiver)?;
        (0..BATCH).try_for_each(|_| sender.wait().map(drop))?;
    }
    Ok(())
}

#[inline(never)]
fn batched(ends: &mut [End; 2]) -> Outcome {
    rounds(ends, |sender, receiver| {
        let mut batch = sender.pair.batch();
        (1..=BATCH).try_for_each(|number| batch.post(Request::send(&MESSAGE).signalled(number == BATCH)))?;
        drop(batch);
        (0..BATCH).try_for_each(|_| receiver.receive())
    })
}

#[inline(never)]
fn single(ends: &mut [End; 2]) -> Outcome {
    rounds(ends, |sender, receiver| {
        (1..=BATCH).try_for_each(|number| sender.send(number))?;
        (0..BATCH).try_for_each(|_| receiver.receive())
    })
}

#[inline(never)]
fn lone([near, far]: &mut [End; 2]) -> Outcome {
    for _ in 0..MESSAGES / BATCH / 2 {
        for number in 1..=BATCH {
            near.send(number)?;
            far.receive()?;
            far.send(number)?;
            near.receive()?;
        }
    }
    // Only `far` still has sends to complete.
    (0..BATCH).try_for_each(|_| far.wait().map(drop))
}

#[inline(never)]
fn idle([_, receiver]: &mut [End; 2]) -> Outcome {
    let quiet = (0..MESSAGES).all(|_| receiver.cq.poll().is_none());
    if quiet { Ok(()) } else { Err("a completion that nothing was posted for".into()) }
}

#[inline(never)]
fn connect() -> Outcome<[End; 2]> {
    let mut ends = [End::open()?, End::open()?];
    let [sender, receiver] = &mut ends;
    sender.pair.connect(&receiver.pair.endpoint())?;
    receiver.pair.connect(&sender.pair.endpoint())?;
    // The first messages make the rings.
    sender.send(BATCH)?;
    receiver.receive()?;
    sender.wait()?;
    Ok(ends)
}

pub fn run() -> Outcome {
    let mut ends = connect()?;
    [batched, single, lone, idle].iter().try_for_each(|counted| counted(&mut ends))
}

pub fn function(name: &str) -> String {
    format!("instructions::model::{name}")
}

/// The count for one message, from a profile that covers only the loop of this name.
pub fn count(profile: &str, name: &str) -> Option<f64> {
    let lent = callgrind::MODEL_CALLS.iter().filter_map(|call| callgrind::inclusive(profile, call));
    let others = callgrind::total(profile)?.checked_sub(callgrind::inclusive(profile, &function(name))?)?;
    Some((others + lent.sum::<u64>()) as f64 / MESSAGES as f64)
}
