//! The side that chooses the tests, times them and reports.

use std::time::Duration;

use bareverbs::ProtectionDomain;

use super::control::Control;
use super::loops;
use super::meter::Meter;
use super::plan::{Limit, Plan};
use super::report::{Printer, Report};
use super::side::{Role, Side};
use crate::failure::{Failure, Outcome};

const WARM_UP_ITERS: u64 = 10_000;
const WARM_UP_TIME: Duration = Duration::from_millis(20);

pub fn drive(
    domain: &ProtectionDomain,
    mut control: Control,
    plans: &[Plan],
    printer: &mut Printer,
) -> Outcome {
    let mut run_all = || {
        for plan in plans {
            let report = run(domain, &mut control, plan)
                .map_err(|failure| Failure::new(format!("{}: {failure}", plan.test)))?;
            printer.print(&report)?;
        }
        control.send(&None::<Plan>)
    };
    run_all().inspect_err(|failure| control.abort(failure))
}

fn run(domain: &ProtectionDomain, control: &mut Control, plan: &Plan) -> Outcome<Report> {
    plan.check_for(domain.device().info())?;
    control.send(&Some(plan))?;
    let mut side = Side::connect(domain, control, plan, Role::Client)?;
    // A verified run reports exactly the messages that it was asked for.
    if !plan.verify {
        let iters = plan.limit.iters.map_or(WARM_UP_ITERS, |iters| iters.min(WARM_UP_ITERS));
        let limit = Limit { iters: Some(iters), duration: Some(WARM_UP_TIME) };
        loops::measure(&mut side, &mut Meter::start(plan.test, limit)?)?;
    }
    let mut meter = Meter::start(plan.test, plan.limit)?;
    let iters = loops::measure(&mut side, &mut meter)?;
    let timing = meter.finish();
    side.stop_server()?;

    let report = Report::new(plan, iters, &timing, [side.tally(), control.receive()?]);
    control.send(&report)?;
    Ok(report)
}
