//! All of one side's queue pairs, and the threads that drive them.

use std::thread;

use bareverbs::ProtectionDomain;

use super::control::Control;
use super::plan::{Plan, Role};
use super::report::Tally;
use super::stream::Worker;
use super::watcher::Watcher;
use crate::support::failure::{Failure, Outcome};

pub struct Workers<P> {
    plan: Plan,
    role: Role,
    /// By thread. One that has failed is gone.
    workers: Vec<Option<Worker<P>>>,
}

impl<P: bareverbs::Probe + Send> Workers<P> {
    /// Each thread's queues are made on a thread of their own, and so get a doorbell page of their own.
    pub fn connect(
        domain: &ProtectionDomain,
        control: &mut Control,
        plan: &Plan,
        role: Role,
        watcher: &impl Watcher<Probe = P>,
    ) -> Outcome<Self> {
        let mut connect = |thread| Worker::connect(domain, control, plan, (role, thread), watcher).map(Some);
        let workers = match plan.threads {
            1 => vec![connect(0)?],
            threads => (0..threads)
                .map(|index| {
                    thread::scope(|scope| {
                        join(thread::Builder::new().spawn_scoped(scope, || connect(index))?)
                    })
                })
                .collect::<Outcome<_>>()?,
        };
        tracing::info!(target: "bareverbs::bench::workers", "{} has started", plan.test);
        Ok(Self { plan: *plan, role, workers })
    }

    /// Runs `work` on every thread at once. One that fails drops its queue pairs, so that their peers fail too.
    pub fn run<T: Send>(
        &mut self,
        work: impl Fn(u32, &mut Worker<P>) -> Outcome<T> + Sync,
    ) -> Outcome<Vec<T>> {
        if let [Some(worker)] = &mut self.workers[..] {
            return Ok(vec![work(0, worker)?]);
        }
        let Self { plan, role, workers } = self;
        let work = |index, place: &mut Option<Worker<P>>| {
            let worker = place.as_mut().ok_or_else(|| Failure::new("a thread has failed"))?;
            plan.pin(*role, index).and_then(|()| work(index, worker)).inspect_err(|_| *place = None)
        };
        thread::scope(|scope| {
            let spawn =
                |(index, place)| thread::Builder::new().spawn_scoped(scope, move || work(index, place));
            let threads: Vec<_> = (0..).zip(workers).map(spawn).collect();
            threads.into_iter().map(|thread| join(thread?)).collect()
        })
    }

    pub fn tally(&self) -> Tally {
        self.workers.iter().flatten().map(Worker::tally).fold(Tally::default(), |sum, tally| Tally {
            checked: sum.checked + tally.checked,
            wrong: sum.wrong + tally.wrong,
        })
    }
}

fn join<T>(thread: thread::ScopedJoinHandle<'_, Outcome<T>>) -> Outcome<T> {
    thread.join().unwrap_or_else(|_| Err(Failure::new("a thread panicked")))
}
