//! Runs another project's server and client.

use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::command::{Result, stdout_of};

const PATIENCE: Duration = Duration::from_secs(10);

/// A TCP port that nothing uses.
pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// Runs `client` once `server` listens on `port`, and returns what the client printed.
pub fn run_pair(server: &mut Command, client: &mut Command, port: u16) -> Result<String> {
    let mut server = server.stdout(Stdio::null()).spawn()?;
    let printed = await_listener(port).and_then(|()| stdout_of(client));
    if printed.is_err() {
        server.kill()?;
    }
    server.wait()?;
    printed
}

/// Looks in the kernel's table, since the server would take a trial connection for its client.
fn await_listener(port: u16) -> Result<()> {
    let (started, listening) = (Instant::now(), format!(":{port:04X} 00000000:0000 0A"));
    while !fs::read_to_string("/proc/net/tcp")?.contains(&listening) {
        if started.elapsed() > PATIENCE {
            return Err("the peer's server did not start".into());
        }
        thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}
