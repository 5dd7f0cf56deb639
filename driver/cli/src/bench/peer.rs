//! The server that `bench` starts for itself when it is given no address.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};

use bareverbs::{DeviceSpec, ProtectionDomain};

use super::control::Control;
use super::server;
use crate::failure::{Failure, Outcome};
use crate::system;

pub enum OwnPeer {
    Process(Child),
    /// Only one process can own a PCI function, so its peer is a second queue pair in loopback.
    Thread(JoinHandle<Outcome>),
}

impl OwnPeer {
    pub fn start(domain: &ProtectionDomain, spec: &DeviceSpec) -> Outcome<(Self, Control)> {
        let (ours, theirs) = UnixStream::pair()?;
        let peer = if spec.pci_address().is_some() {
            let (domain, control) = (domain.clone(), Control::local(theirs)?);
            Self::Thread(thread::Builder::new().spawn(move || server::serve(&domain, control, |_| Ok(())))?)
        } else {
            let mut command = Command::new(std::env::current_exe()?);
            command.args(["bench", "--own-peer", "--device", &spec.to_string()]);
            command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
            system::end_with_this_thread(&mut command);
            let child =
                command.spawn().map_err(|error| Failure::new(format!("cannot start the peer: {error}")))?;
            tracing::info!("the peer is process {}", child.id());
            Self::Process(child)
        };
        Ok((peer, Control::local(ours)?))
    }

    /// Sees the peer out, once the client has ended with `outcome` and closed the control channel.
    pub fn finish(self, outcome: Outcome) -> Outcome {
        match self {
            Self::Process(mut child) => {
                // A peer that ends by itself takes its files with it; one in mid-test would be seconds in noticing.
                if outcome.is_err() && !ends_soon(&mut child) {
                    let _ = child.kill();
                }
                let status = child.wait()?;
                outcome?;
                if status.success() {
                    Ok(())
                } else {
                    Err(Failure::new(format!("the peer ended with {status}")))
                }
            }
            Self::Thread(thread) => {
                let theirs = thread.join().unwrap_or_else(|_| Err(Failure::new("the peer panicked")));
                outcome.and(theirs)
            }
        }
    }
}

fn ends_soon(child: &mut Child) -> bool {
    (0..50).any(|_| {
        thread::sleep(std::time::Duration::from_millis(10));
        !matches!(child.try_wait(), Ok(None))
    })
}
