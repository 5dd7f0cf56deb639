//! The side that chooses the tests and times them.

use bareverbs::ProtectionDomain;

use super::control::Control;
use super::loops;
use super::meter::{Meter, Timing};
use super::plan::{Limit, Plan, Role};
use super::report::Report;
use super::watcher::Watcher;
use super::workers::Workers;
use crate::support::failure::{Failure, Outcome};

pub struct Client<'a> {
    pub domain: &'a ProtectionDomain,
    control: Control,
}

impl<'a> Client<'a> {
    /// Lets `tests` run, and then tells the server that they are over, or why they failed.
    pub fn drive(
        domain: &'a ProtectionDomain,
        control: Control,
        tests: impl FnOnce(&mut Self) -> Outcome,
    ) -> Outcome {
        let mut client = Self { domain, control };
        let outcome = tests(&mut client).and_then(|()| client.control.send(&None::<Plan>));
        outcome.inspect_err(|failure| client.control.abort(failure))
    }

    /// Runs one test, and returns with its report what `watcher` saw of the timed part.
    pub fn run<W: Watcher>(&mut self, plan: &Plan, watcher: &W) -> Outcome<(Report, W::Seen)> {
        self.try_run(plan, watcher).map_err(|failure| Failure::new(format!("{}: {failure}", plan.test)))
    }

    fn try_run<W: Watcher>(&mut self, plan: &Plan, watcher: &W) -> Outcome<(Report, W::Seen)> {
        let Self { domain, control } = self;
        plan.check_for(domain.device().info())?;
        control.send(&Some(plan))?;
        let mut workers = Workers::connect(domain, control, plan, Role::Client, watcher)?;
        let mut measure = |limit: Limit| {
            workers.run(|thread, worker| {
                let mut meter = Meter::start(plan.test, limit.share(thread, plan.threads), thread == 0)?;
                let iters = loops::measure(worker, &mut meter)?;
                Ok(meter.finish(iters))
            })
        };
        plan.warm_up().map(&mut measure).transpose()?;
        watcher.begin();
        let timings = measure(plan.limit)?;
        let seen = watcher.end();
        workers.run(|_, worker| worker.stop_server())?;

        let report = Report::new(plan, &Timing::merge(timings)?, [workers.tally(), control.receive()?]);
        control.send(&report)?;
        Ok((report, seen))
    }
}
