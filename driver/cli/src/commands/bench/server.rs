//! The side that does as the client asks.

use bareverbs::ProtectionDomain;

use super::control::Control;
use super::loops;
use super::plan::{Plan, Role};
use super::report::Report;
use super::workers::Workers;
use crate::support::failure::{Failure, Outcome};

/// Serves tests until the client has no more, and hands each of its reports to `on_report`.
pub fn serve(
    domain: &ProtectionDomain,
    mut control: Control,
    mut on_report: impl FnMut(&Plan, &Report) -> Outcome,
) -> Outcome {
    let mut serve_all = || {
        while let Some(plan) = control.receive::<Option<Plan>>()? {
            let report = run(domain, &mut control, &plan)
                .map_err(|failure| Failure::new(format!("{}: {failure}", plan.test)))?;
            on_report(&plan, &report)?;
        }
        Ok(())
    };
    serve_all().inspect_err(|failure| control.abort(failure))
}

fn run(domain: &ProtectionDomain, control: &mut Control, plan: &Plan) -> Outcome<Report> {
    plan.check_for(domain.device().info())?;
    let mut workers = Workers::connect(domain, control, plan, Role::Server, &())?;
    workers.run(|_, worker| loops::respond(worker))?;
    control.send(&workers.tally())?;
    // The queue pairs live until the report comes, since the client may still be owed an acknowledgement.
    control.receive()
}
