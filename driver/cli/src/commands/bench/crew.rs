//! All of one side's queue pairs, and the threads that they are shared out to.

use std::thread;

use bareverbs::ProtectionDomain;

use super::control::Control;
use super::plan::Plan;
use super::report::Tally;
use super::side::{Role, Side, Watcher};
use crate::support::failure::{Failure, Outcome};

pub struct Crew<P> {
    plan: Plan,
    role: Role,
    /// By thread.
    sides: Vec<Vec<Side<P>>>,
}

impl<P: bareverbs::Probe + Send> Crew<P> {
    /// Each thread's queues are made on a thread of their own, and so get a doorbell page of their own.
    pub fn connect(
        domain: &ProtectionDomain,
        control: &mut Control,
        plan: &Plan,
        role: Role,
        watcher: &impl Watcher<Probe = P>,
    ) -> Outcome<Self> {
        let mut connect = |thread| -> Outcome<Vec<_>> {
            (0..plan.qps).map(|_| Side::connect(domain, control, plan, (role, thread), watcher)).collect()
        };
        let sides = match plan.threads {
            1 => vec![connect(0)?],
            threads => (0..threads)
                .map(|index| {
                    thread::scope(|scope| {
                        join(thread::Builder::new().spawn_scoped(scope, || connect(index))?)
                    })
                })
                .collect::<Outcome<_>>()?,
        };
        tracing::info!(target: "bareverbs::bench::crew", "{} has started", plan.test);
        Ok(Self { plan: *plan, role, sides })
    }

    /// Runs `work` on every thread at once. One that fails drops its queue pairs, so that their peers fail too.
    pub fn run<T: Send>(
        &mut self,
        work: impl Fn(u32, &mut [Side<P>]) -> Outcome<T> + Sync,
    ) -> Outcome<Vec<T>> {
        if let [sides] = &mut self.sides[..] {
            return Ok(vec![work(0, sides)?]);
        }
        let Self { plan, role, sides } = self;
        let work = |index, sides: &mut Vec<Side<P>>| {
            plan.pin(*role, index).and_then(|()| work(index, sides)).inspect_err(|_| sides.clear())
        };
        thread::scope(|scope| {
            let spawn =
                |(index, sides)| thread::Builder::new().spawn_scoped(scope, move || work(index, sides));
            let threads: Vec<_> = (0..).zip(sides).map(spawn).collect();
            threads.into_iter().map(|thread| join(thread?)).collect()
        })
    }

    pub fn tally(&self) -> Tally {
        self.sides.iter().flatten().map(Side::tally).fold(Tally::default(), |sum, tally| Tally {
            checked: sum.checked + tally.checked,
            wrong: sum.wrong + tally.wrong,
        })
    }
}

fn join<T>(thread: thread::ScopedJoinHandle<'_, Outcome<T>>) -> Outcome<T> {
    thread.join().unwrap_or_else(|_| Err(Failure::new("a thread panicked")))
}
