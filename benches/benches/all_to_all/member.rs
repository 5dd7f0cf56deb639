//! One of the processes. It reads an order from each line of its input, and answers with a line.

use std::io::{BufRead, stdin};
use std::time::{Duration, Instant};

use bareverbs::{Access, CompletionQueue, Device, Endpoint, QpOptions, Remote};
use bareverbs_benches::command::Result;
use serde_json::{Value, json};

use crate::rings;

/// What goes to each peer: several times a ring's size.
pub const BYTES: usize = WRITES * WRITE_BYTES;
const WRITES: usize = 8;
const WRITE_BYTES: usize = 256 << 10;
const FILLING: u8 = 0x5a;
const POLLS: u32 = 20_000;
const PATIENCE: Duration = Duration::from_secs(120);

pub fn run(peers: usize) -> Result<()> {
    let domain = Device::open("sim")?.protection_domain()?;
    let mut completions = domain.device().completion_queue(peers as u32)?;
    let options = QpOptions::default().send_depth(1).receive_depth(1);
    let mut pairs =
        (0..peers).map(|_| Ok(domain.queue_pair(&completions, &options)?)).collect::<Result<Vec<_>>>()?;
    // All peers write the same bytes to the same place, which keeps the benchmark's own memory small.
    let region = domain.region(WRITE_BYTES)?;
    let export = region.export(.., Access::WRITE)?;
    let mut buffers = domain.buffers(peers, WRITE_BYTES)?;
    buffers.iter_mut().for_each(|buffer| buffer.fill(FILLING));

    let offer = |endpoint: Endpoint| json!([endpoint.to_bytes()[..], export.remote().to_bytes()[..]]);
    println!("{}", Value::from_iter(pairs.iter().map(|pair| offer(pair.endpoint()))));
    let (mut orders, mut remotes) = (stdin().lock().lines(), Vec::new());
    let offers: Vec<[Vec<u8>; 2]> = serde_json::from_str(&orders.next().ok_or("no peers were named")??)?;
    for (pair, [endpoint, remote]) in pairs.iter_mut().zip(offers) {
        pair.connect(&Endpoint::from_bytes(&endpoint)?)?;
        remotes.push(Remote::from_bytes(&remote)?);
    }
    println!("null");

    for order in orders {
        let answer = match serde_json::from_str::<String>(&order?)?.as_str() {
            "write" => {
                for _ in 0..WRITES {
                    for ((pair, buffer), &remote) in pairs.iter_mut().zip(buffers.drain(..)).zip(&remotes) {
                        pair.write(buffer, remote)?;
                    }
                    while buffers.len() < peers {
                        let completion = completions.wait(PATIENCE)?.ok_or("a write did not complete")?;
                        completion.check()?;
                        buffers.extend(completion.into_buffer());
                    }
                }
                Value::Null
            }
            "check" => {
                let mut bytes = vec![0; WRITE_BYTES];
                region.read(0, &mut bytes)?;
                bytes
                    .iter()
                    .all(|&byte| byte == FILLING)
                    .then_some(Value::Null)
                    .ok_or("wrong bytes arrived")?
            }
            "rings" => json!(rings::resident()?),
            "poll" => json!(empty_poll_ns(&mut completions)?),
            other => return Err(format!("unknown order {other}").into()),
        };
        println!("{answer}");
    }
    Ok(())
}

fn empty_poll_ns(completions: &mut CompletionQueue) -> Result<f64> {
    let started = Instant::now();
    if (0..POLLS).any(|_| completions.poll().is_some()) {
        return Err("a poll was not empty".into());
    }
    Ok(started.elapsed().as_nanos() as f64 / f64::from(POLLS))
}
