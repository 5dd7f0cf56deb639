//! Makes one thread's queues and memory, and connects them to the peer's.

use bareverbs::{Access, Buffer, CompletionQueue, Probe, ProtectionDomain, QpOptions, Region};

use super::messages::{Kind, Messages};
use super::{Pair, Shared, Worker};
use crate::commands::bench::control::Control;
use crate::commands::bench::idle::Idle;
use crate::commands::bench::pattern::{Pattern, READ_STARTS};
use crate::commands::bench::plan::{MAX_INLINE, Plan, Role, Test, Verb};
use crate::commands::bench::report::Tally;
use crate::commands::bench::watcher::Watcher;
use crate::support::failure::Outcome;

/// 10 us, the shortest: a receiver that is out of buffers is only busy checking one.
const RNR_DELAY: u8 = 1;

impl<P: Probe> Worker<P> {
    /// Returns once both ends are ready.
    pub fn connect(
        domain: &ProtectionDomain,
        control: &mut Control,
        plan: &Plan,
        (role, thread): (Role, u32),
        watcher: &impl Watcher<Probe = P>,
    ) -> Outcome<Self> {
        let idle = Idle::new(plan.one_core);
        // Before any memory is touched, so that it comes from this CPU's node.
        plan.pin(role, thread)?;
        let (mut pairs, mut queues) = (Vec::with_capacity(plan.qps as usize), Vec::new());
        for id in 0..plan.qps.into() {
            if id == 0 || !plan.shared_cq {
                queues.push(watcher.watch_queue(domain.device().completion_queue(plan.completions())?));
            }
            pairs.push(Pair::connect(domain, control, plan, (role, id), &queues[queues.len() - 1], watcher)?);
        }
        control.exchange(&())?;

        let total = plan.total_depth.unwrap_or(plan.window() * plan.qps);
        let shared = Shared {
            messages: Messages {
                plan: *plan,
                kind: Kind::of(plan),
                inline: [0; MAX_INLINE],
                share: (total / plan.qps).into(),
            },
            device: domain.device().clone(),
            window: plan.window().into(),
            room: total.into(),
            watches_memory: plan.test == Test::WriteLat && !plan.announces_writes(),
            reposts_late: plan.test == Test::SendLat && plan.receives() > 1,
            stopped: 0,
            tally: Tally::default(),
            idle,
        };
        Ok(Self { shared, pairs, queues })
    }
}

impl<P: Probe> Pair<P> {
    fn connect(
        domain: &ProtectionDomain,
        control: &mut Control,
        plan: &Plan,
        (role, id): (Role, u64),
        completions: &CompletionQueue<P>,
        watcher: &impl Watcher<Probe = P>,
    ) -> Outcome<Self> {
        let initiates = role == Role::Client || plan.test.is_ping_pong();
        let is_target = role == Role::Server || plan.test.is_ping_pong();

        let options = QpOptions::default()
            .send_depth(plan.window())
            .receive_depth(plan.receives())
            .max_inline(if plan.is_inline() { plan.size as u32 } else { 0 })
            .rnr_delay(RNR_DELAY);
        let mut queue_pair = domain.queue_pair(completions, &options)?;

        let receive_size = if plan.test.verb() == Verb::Send { plan.size } else { 0 };
        for buffer in buffers(domain, if is_target { plan.receives() } else { 0 }, receive_size)? {
            queue_pair.receive_with_id(buffer, id)?;
        }
        let free =
            buffers(domain, if initiates && !plan.is_inline() { plan.window() } else { 0 }, plan.size)?;
        let region = if is_target { target_region(domain, plan)? } else { domain.region(size_of::<u64>())? };
        let access = match plan.test.verb() {
            Verb::Send | Verb::Read => Access::READ,
            Verb::Write => Access::WRITE,
            Verb::Atomic => Access::ATOMIC,
        };
        let export = region.export(.., access)?;

        let (endpoint, remote) = control.exchange(&(queue_pair.endpoint(), export.remote()))?;
        queue_pair.connect(&endpoint)?;
        Ok(Self {
            queue_pair: watcher.watch_pair(queue_pair),
            id,
            posted: 0,
            unsignalled: 0,
            completed: 0,
            received: 0,
            free,
            spent: None,
            remote,
            region,
            _export: export,
        })
    }
}

/// Untouched memory is all one page of zeros, which would flatter every copy from it.
fn buffers(domain: &ProtectionDomain, count: u32, size: usize) -> Outcome<Vec<Buffer>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    let mut buffers = domain.buffers(count as usize, size)?;
    buffers.iter_mut().for_each(|buffer| buffer.fill(0x5a));
    Ok(buffers)
}

fn target_region(domain: &ProtectionDomain, plan: &Plan) -> Outcome<Region> {
    let len = match plan.test.verb() {
        Verb::Send | Verb::Atomic => 0,
        Verb::Write => plan.slots() as usize * plan.size,
        Verb::Read => Pattern::of_read(READ_STARTS - 1).1 + plan.size,
    };
    let region = domain.region(len.max(1).next_multiple_of(size_of::<u64>()))?;
    if plan.test.verb() == Verb::Read {
        Pattern::of_message(0).fill_region(&region)?;
    }
    Ok(region)
}
