//! Turns a message's number into its work request.

use std::ops::Range;

use bareverbs::{Batch, Buffer, Payload, Probe, QueuePair, Remote, Request};

use crate::commands::bench::pattern::Pattern;
use crate::commands::bench::plan::{MAX_INLINE, Plan, Test, Verb};
use crate::support::failure::{Failure, Outcome};

pub struct Messages {
    /// The peer's region.
    pub remote: Remote,
    /// The buffers that no request holds.
    pub free: Vec<Buffer>,
    pub inline: [u8; MAX_INLINE],
}

impl Messages {
    /// Posts one inline message outside a batch, whose last request would be signalled whatever it asked.
    #[inline]
    pub fn post_inline(
        &mut self,
        plan: &Plan,
        queue_pair: &mut QueuePair<impl Probe>,
        number: u64,
        signal: bool,
    ) -> Outcome {
        let payload = &mut self.inline[..plan.size];
        compose(plan, number, payload);
        Ok(match plan.test.verb() {
            Verb::Send => queue_pair.post(Request::send(&*payload).signalled(signal)),
            _ => queue_pair.post(carry(plan, number, &*payload, self.remote)?.signalled(signal)),
        }?)
    }

    /// Posts the messages `numbers`. `signal` says whether the last one is signalled; no other is.
    #[inline]
    pub fn post(
        &mut self,
        plan: &Plan,
        mut batch: Batch<impl Probe>,
        numbers: Range<u64>,
        signal: bool,
    ) -> Outcome {
        let signalled = if signal { numbers.end - 1 } else { u64::MAX };
        // The two loops that decide the message rate are kept clear of every other case.
        let constant = self.inline.get(..plan.size).filter(|_| !plan.verify);
        match (plan.test, constant) {
            (Test::SendBw, Some(payload)) => {
                for number in numbers {
                    batch.post(Request::send(payload).signalled(number == signalled))?;
                }
            }
            (Test::WriteBw, Some(payload)) => {
                for number in numbers {
                    batch.post(Request::write(payload, self.remote).signalled(number == signalled))?;
                }
            }
            _ => {
                for number in numbers {
                    self.post_any(plan, &mut batch, number, number == signalled)?;
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn post_any(
        &mut self,
        plan: &Plan,
        batch: &mut Batch<impl Probe>,
        number: u64,
        signalled: bool,
    ) -> Outcome {
        let remote = self.remote;
        if plan.is_inline() {
            let payload = &mut self.inline[..plan.size];
            compose(plan, number, payload);
            return Ok(batch.post(carry(plan, number, &*payload, remote)?.signalled(signalled))?);
        }
        let mut buffer =
            self.free.pop().ok_or_else(|| Failure::new("a completion came without its buffer"))?;
        let contents = plan.contents_of(number);
        let request = match plan.test.verb() {
            Verb::Send | Verb::Write => {
                compose(plan, number, &mut buffer);
                carry(plan, number, buffer, remote)?
            }
            Verb::Read if plan.verify => {
                Request::read(buffer, remote.slice(Pattern::of_read(contents).1 as u64..)?)
            }
            Verb::Read => Request::read(buffer, remote),
            Verb::Atomic => Request::fetch_add(buffer, remote, plan.contents_of(number + 1) - contents),
        };
        Ok(batch.post(request.signalled(signalled))?)
    }
}

fn compose(plan: &Plan, number: u64, payload: &mut [u8]) {
    if plan.verify {
        Pattern::of_message(plan.contents_of(number)).fill(payload);
    } else if let (Test::WriteLat, Some(last)) = (plan.test, payload.last_mut()) {
        *last = marker(number);
    }
}

/// The send or write that carries `payload`.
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
