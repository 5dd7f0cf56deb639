//! Turns a message's number into its work request.

use bareverbs::{Buffer, Payload, Remote, Request};

use crate::commands::bench::pattern::Pattern;
use crate::commands::bench::plan::{MAX_INLINE, Plan, Test, Verb};
use crate::support::failure::Outcome;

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

/// What a thread's queue pairs make their requests of.
pub struct Messages {
    pub plan: Plan,
    pub kind: Kind,
    /// The payload of inline messages.
    pub inline: [u8; MAX_INLINE],
    /// A queue pair's part of the total depth. Its unsignalled requests must not take more, or the other pairs would
    /// wait for ever.
    pub share: u64,
}

#[inline(always)]
pub fn of_bytes<'a>(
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
pub fn of_buffer(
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
