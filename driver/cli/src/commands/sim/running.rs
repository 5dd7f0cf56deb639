//! `sim list`, `sim stats` and `sim link`: functions that run in other processes.

use nicsim::{Config, LinkLayer, RunningFunction, Stats};
use serde_json::{Map, Value, json};

use crate::support::failure::{Failure, Outcome};
use crate::support::output;

#[derive(clap::Args)]
struct Fabric {
    /// The fabric to look at [default: $BAREVERBS_FABRIC, or this user's own]
    #[arg(long, value_name = "NAME")]
    fabric: Option<String>,
}

#[derive(clap::Args)]
pub struct ListArgs {
    #[command(flatten)]
    fabric: Fabric,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct StatsArgs {
    /// A name or an address from `sim list` [default: all of them]
    function: Option<String>,
    #[command(flatten)]
    list: ListArgs,
}

#[derive(clap::Args)]
pub struct LinkArgs {
    /// What the link is to be
    #[arg(value_parser = ["up", "down"], ignore_case = true)]
    state: String,
    /// A name or an address from `sim list`
    function: String,
    #[command(flatten)]
    fabric: Fabric,
}

impl Fabric {
    fn functions(&self) -> Outcome<Vec<RunningFunction>> {
        Ok(RunningFunction::list(&self.fabric.iter().fold(Config::default(), Config::fabric))?)
    }

    fn function(&self, name: &str) -> Outcome<RunningFunction> {
        let functions = self.functions()?;
        let found =
            functions.iter().find(|function| function.name == name || name.parse() == Ok(function.address));
        found.cloned().ok_or_else(|| {
            let names: Vec<_> = functions.iter().map(|function| function.name.as_str()).collect();
            let others = if names.is_empty() { "none, so check --fabric".into() } else { names.join(", ") };
            Failure::new(format!("no function {name:?} is running on this fabric; it has {others}"))
        })
    }
}

fn link_layer(function: &RunningFunction) -> &'static str {
    if function.link_layer == LinkLayer::InfiniBand { "ib" } else { "eth" }
}

fn link_state(function: &RunningFunction) -> &'static str {
    if function.link_up { "up" } else { "down" }
}

fn describe(function: &RunningFunction) -> Value {
    json!({
        "name": function.name,
        "address": function.address,
        "pid": function.process,
        "link_layer": link_layer(function),
        "link": link_state(function),
    })
}

pub fn list(args: &ListArgs) -> Outcome {
    let functions = args.fabric.functions()?;
    if args.json {
        return functions.iter().try_for_each(|function| output::json(&describe(function)));
    }
    let row = |function: &RunningFunction| {
        let RunningFunction { name, address, process, .. } = function;
        [
            name.clone(),
            address.to_string(),
            process.to_string(),
            link_layer(function).into(),
            link_state(function).into(),
        ]
    };
    output::table(["NAME", "ADDRESS", "PID", "LAYER", "LINK"], functions.iter().map(row))
}

pub fn stats(StatsArgs { function: wanted, list }: &StatsArgs) -> Outcome {
    let functions = match wanted {
        Some(name) => vec![list.fabric.function(name)?],
        None => list.fabric.functions()?,
    };
    let (mut rows, mut outcome) = (Vec::new(), Ok(()));
    for function in &functions {
        match function.stats() {
            Ok(stats) if list.json => output::json(&with_stats(describe(function), stats))?,
            Ok(Stats { counters, faults, .. }) => {
                let faults = faults.into_iter().map(|(rule, count)| (format!("fault {rule}"), count));
                let row = |(name, value): (String, u64)| [function.name.clone(), name, value.to_string()];
                rows.extend(counters.into_iter().chain(faults).map(row));
            }
            Err(nicsim::Error::FunctionGone { .. }) if wanted.is_none() => {}
            Err(error) => outcome = Err(error.into()),
        }
    }
    if !list.json {
        output::table(["NAME", "COUNTER", "VALUE"], rows)?;
    }
    outcome
}

fn with_stats(mut object: Value, stats: Stats) -> Value {
    stats.counters.into_iter().for_each(|(name, value)| object[name] = value.into());
    let mut faults = Map::new();
    for (rule, count) in stats.faults {
        // Rules may share a name, to be counted together.
        let earlier = faults.get(&rule).and_then(Value::as_u64).unwrap_or(0);
        faults.insert(rule, (earlier + count).into());
    }
    object["faults"] = faults.into();
    object
}

pub fn link(args: &LinkArgs) -> Outcome {
    Ok(args.fabric.function(&args.function)?.set_link(args.state.eq_ignore_ascii_case("up"))?)
}
