//! Turns a message's number into its work request.

use std::ops::Range;

use bareverbs::{Buffer, Payload, Probe, Remote, Request};

use super::{Pair, Shared};
use crate::commands::bench::pattern::Pattern;
use crate::commands::bench::plan::{Plan, Test, Verb};
use crate::support::failure::{Failure, Outcome};

/// The posts that decide the message rate are kept clear of every other case.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Always the same bytes.
    InlineSend,
    /// Always the same bytes, to the same place.
    InlineWrite,
    /// A buffer as it is.
    BufferSend,
    Other,
}

impl Kind {
    pub fn of(plan: &Plan) -> Self {
        match (plan.test, plan.is_inline()) {
            _ if plan.verify => Self::Other,
            (Test::SendLat | Test::SendBw, true) => Self::InlineSend,
            (Test::SendLat | Test::SendBw, false) => Self::BufferSend,
            (Test::WriteBw, true) => Self::InlineWrite,
            _ => Self::Other,
        }
    }
}

impl<P: Probe> Pair<P> {
    /// Posts the next `count` messages with one doorbell. Only the last may be signalled.
    #[inline(always)]
    pub(super) fn post(&mut self, shared: &mut Shared, count: u64) -> Outcome {
        let numbers = self.posted..self.posted + count;
        self.posted = numbers.end;
        if count > 1 {
            self.post_batch(shared, numbers)?;
            return Ok(());
        }
        // An acknowledgement for each quarter of the window keeps it moving.
        self.unsignalled += 1;
        let signal = 4 * self.unsignalled >= shared.share;
        if signal {
            self.unsignalled = 0;
        }
        if shared.kind == Kind::InlineSend {
            let request = Request::send(&shared.inline[..shared.plan.size]);
            self.queue_pair.post(request.id(self.id).signalled(signal))?;
        } else if shared.kind == Kind::BufferSend {
            let request = Request::send(take(&mut self.free)?);
            self.queue_pair.post(request.id(self.id).signalled(signal))?;
        } else {
            self.post_any(shared, numbers.start, signal)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn post_any(&mut self, shared: &mut Shared, number: u64, signal: bool) -> Outcome {
        let (Shared { plan, inline, .. }, Self { queue_pair, id, free, remote, .. }) = (shared, self);
        Ok(if plan.is_inline() {
            queue_pair.post(of_bytes(plan, number, inline, *remote)?.id(*id).signalled(signal))
        } else {
            queue_pair.post(of_buffer(plan, number, take(free)?, *remote)?.id(*id).signalled(signal))
        }?)
    }

    /// The driver signals the last request of every batch.
    #[inline(never)]
    fn post_batch(&mut self, shared: &mut Shared, numbers: Range<u64>) -> Outcome {
        self.unsignalled = 0;
        let Shared { plan, inline, kind, .. } = shared;
        let (id, remote, mut batch) = (self.id, self.remote, self.queue_pair.batch());
        match kind {
            Kind::InlineSend => {
                let payload = &inline[..plan.size];
                for _ in numbers {
                    batch.post(Request::send(payload).id(id))?;
                }
            }
            Kind::InlineWrite => {
                let payload = &inline[..plan.size];
                for _ in numbers {
                    batch.post(Request::write(payload, remote).id(id))?;
                }
            }
            Kind::Other if plan.is_inline() => {
                for number in numbers {
                    batch.post(of_bytes(plan, number, inline, remote)?.id(id))?;
                }
            }
            Kind::BufferSend | Kind::Other => {
                for number in numbers {
                    batch.post(of_buffer(plan, number, take(&mut self.free)?, remote)?.id(id))?;
                }
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn take(free: &mut Vec<Buffer>) -> Outcome<Buffer> {
    free.pop().ok_or_else(|| Failure::new("a completion came without its buffer"))
}

#[inline(always)]
fn of_bytes<'a>(
    plan: &Plan,
    number: u64,
    space: &'a mut [u8],
    remote: Remote,
) -> Outcome<Request<'static, &'a [u8]>> {
    let payload = &mut space[..plan.size];
    compose(plan, number, payload);
    carry(plan, number, &*payload, remote)
}

#[inline(always)]
fn of_buffer(
    plan: &Plan,
    number: u64,
    mut buffer: Buffer,
    remote: Remote,
) -> Outcome<Request<'static, Buffer>> {
    let contents = plan.contents_of(number);
    Ok(match plan.test.verb() {
        Verb::Send | Verb::Write => {
            compose(plan, number, &mut buffer);
            carry(plan, number, buffer, remote)?
        }
        Verb::Read if plan.verify => {
            Request::read(buffer, remote.slice(Pattern::of_read(contents).1 as u64..)?)
        }
        Verb::Read => Request::read(buffer, remote),
        Verb::Atomic => Request::fetch_add(buffer, remote, plan.contents_of(number + 1) - contents),
    })
}

fn compose(plan: &Plan, number: u64, payload: &mut [u8]) {
    if plan.verify {
        Pattern::of_message(plan.contents_of(number)).fill(payload);
    } else if let (Test::WriteLat, Some(last)) = (plan.test, payload.last_mut()) {
        *last = marker(number);
    }
}

/// The send or write that carries `payload`.
#[inline(always)]
fn carry<D: Payload>(plan: &Plan, number: u64, payload: D, remote: Remote) -> Outcome<Request<'static, D>> {
    Ok(match plan.test.verb() {
        Verb::Send => Request::send(payload),
        _ if plan.announces_writes() => {
            Request::write(payload, remote.slice(slot(plan, number) as u64..)?).immediate(number as u32)
        }
        _ => Request::write(payload, remote),
    })
}

/// Where in the target's region write `number` goes.
pub fn slot(plan: &Plan, number: u64) -> usize {
    (number % plan.slots()) as usize * plan.size
}

/// The last byte of write `number`: never that of the write before, nor that of fresh memory.
#[inline]
pub fn marker(number: u64) -> u8 {
    number as u8 | 0x80
}
