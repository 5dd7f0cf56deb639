//! What many peers cost on nicsim: the memory of the rings between processes that all write to each other, and the
//! time of an empty poll.
//!
//!     cargo bench -p bareverbs-benches --bench all_to_all [-- PROCESSES]
//!
//! It starts itself once for each process. A fabric of two and the large one take turns at the empty polls.

mod member;
mod rings;

use std::collections::HashSet;
use std::env;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bareverbs_benches::command::{Result, main_of};
use bareverbs_benches::statistics::quantile;
use serde_json::{Value, json};

const DEFAULT_PROCESSES: usize = 64;
const POLL_RUNS: usize = 51;
const SAMPLE_EVERY: Duration = Duration::from_millis(5);

/// A process, which answers each line of JSON with one.
struct Member {
    child: Child,
    orders: Option<ChildStdin>,
    answers: BufReader<ChildStdout>,
}

impl Member {
    fn start(fabric: &str, peers: usize) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["--bench", "member", &peers.to_string()]).env("BAREVERBS_FABRIC", fabric);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (orders, answers) = (child.stdin.take(), child.stdout.take().ok_or("no pipe")?);
        Ok(Self { child, orders, answers: BufReader::new(answers) })
    }

    fn order(&mut self, order: &Value) -> Result<()> {
        Ok(self.orders.as_ref().ok_or("no pipe")?.write_all(format!("{order}\n").as_bytes())?)
    }

    fn answer(&mut self) -> Result<Value> {
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        Ok(serde_json::from_str(&line).map_err(|_| "a process has failed")?)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // The end of its input ends it.
        self.orders = None;
        _ = self.child.wait();
    }
}

/// The processes of one fabric.
struct Group(Vec<Member>);

impl Group {
    /// Gives each process a queue pair to every other.
    fn connect(name: &str, count: usize) -> Result<Self> {
        let fabric = format!("{name}-{}", std::process::id());
        let mut members =
            (0..count).map(|_| Member::start(&fabric, count - 1)).collect::<Result<Vec<_>>>()?;
        let offers = members.iter_mut().map(Member::answer).collect::<Result<Vec<_>>>()?;
        for (index, member) in members.iter_mut().enumerate() {
            // A process's queue pair k leads to the one k + 1 places after it.
            let theirs =
                (0..count - 1).map(|pair| offers[(index + pair + 1) % count][count - 2 - pair].clone());
            member.order(&theirs.collect())?;
            member.answer()?;
        }
        Ok(Self(members))
    }

    fn ask_all(&mut self, order: &str) -> Result<Vec<Value>> {
        self.0.iter_mut().try_for_each(|member| member.order(&json!(order)))?;
        self.0.iter_mut().map(Member::answer).collect()
    }

    /// Has all write to each other. Returns the most by which the machine's shared memory grew meanwhile.
    fn write(&mut self) -> Result<u64> {
        let (before, done) = (rings::machine_shared_bytes()?, AtomicBool::new(false));
        std::thread::scope(|scope| {
            let sampler = scope.spawn(|| {
                let mut most = before;
                while !done.load(Ordering::Relaxed) {
                    std::thread::sleep(SAMPLE_EVERY);
                    most = most.max(rings::machine_shared_bytes().unwrap_or(0));
                }
                most - before
            });
            let written = self.ask_all("write");
            done.store(true, Ordering::Relaxed);
            written?;
            Ok(sampler.join().map_err(|_| "the sampler panicked")?)
        })
    }

    /// A page counts once, however many processes map it.
    fn ring_bytes(&mut self) -> Result<usize> {
        let mut pages = HashSet::new();
        for answer in self.ask_all("rings")? {
            for (inode, first, count) in serde_json::from_value::<Vec<rings::Extent>>(answer)? {
                pages.extend((first..first + count).map(|page| (inode, page)));
            }
        }
        if pages.is_empty() {
            return Err("no ring was found".into());
        }
        Ok(pages.len() * rings::page_size())
    }

    /// While the other processes are idle.
    fn empty_poll_ns(&mut self) -> Result<f64> {
        self.0[0].order(&json!("poll"))?;
        Ok(self.0[0].answer()?.as_f64().ok_or("no time")?)
    }
}

fn main() -> ExitCode {
    main_of(|| {
        let arguments: Vec<_> = env::args().skip(1).filter(|argument| argument != "--bench").collect();
        match &arguments[..] {
            [] => measure(DEFAULT_PROCESSES),
            [role, peers] if role == "member" => member::run(peers.parse()?),
            [count] if let Ok(count @ 2..=256) = count.parse() => measure(count),
            _ => Err("expected a number of processes, from 2 to 256".into()),
        }
    })
}

fn measure(count: usize) -> Result<()> {
    let mut groups = [Group::connect("few", 2)?, Group::connect("many", count)?];
    let mut rows = Vec::new();
    for group in &mut groups {
        let started = Instant::now();
        let grown = group.write()?;
        let (seconds, held) = (started.elapsed().as_secs_f64(), group.ring_bytes()?);
        group.ask_all("check")?;
        rows.push((seconds, held as f64 / 1e6, grown as f64 / 1e6, Vec::new()));
    }
    for _ in 0..POLL_RUNS {
        for (group, (.., polls)) in groups.iter_mut().zip(&mut rows) {
            polls.push(group.empty_poll_ns()?);
        }
    }
    println!("processes  peers     writing       rings  peak growth  empty poll");
    for (Group(members), (seconds, held, grown, polls)) in groups.iter().zip(rows) {
        let (count, poll) = (members.len(), quantile(polls, 0.5));
        println!(
            "{count:>9} {:>6} {seconds:>9.2} s {held:>8.1} MB {grown:>9.1} MB {poll:>8.1} ns",
            count - 1
        );
    }
    println!(
        "\nEach process writes {} KiB to each peer, all at once. The rings' pages are counted",
        member::BYTES >> 10
    );
    println!(
        "afterwards, each once. The peak is that of all the machine's shared memory. The poll is a median."
    );
    Ok(())
}
