//! Peers that are killed or restarted, and children that inherit a bond.

#![expect(unsafe_code, reason = "fork and waitpid")]

use std::io::{BufRead, BufReader, Read};
use std::net::{SocketAddr, TcpListener};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use bareverbs::Error;
use bareverbs::rails::{BondError, Cause};
use bareverbs::testing::Fabric;

use crate::support::{LARGE, PATIENCE, Pair, options, payload, poll_once, tcp, wait_for};

const RAILS: &str = "BAREVERBS_TEST_RAILS";

/// This test again, as a bond that never receives. It is killed on drop.
struct Server(Child, SocketAddr);

impl Server {
    /// The first thing that a test with a server does.
    fn be_one_if_asked() {
        let Ok(rails) = env::var(RAILS) else { return };
        let options = rails.split(' ').fold(options(), |options, rail| options.rail(rail.parse().unwrap()));
        let bond = options.listen("127.0.0.1:0".parse().unwrap()).open().unwrap();
        eprintln!("{}", bond.primary_address().unwrap());
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
        std::process::exit(0);
    }

    fn start(rails: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", thread::current().name().unwrap()]).env(RAILS, rails);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        Self(child, line.parse().expect(&line))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

/// Kills a server that owes answers to a `send`, a `post` and a `flush`, and gives the cause that they all report.
fn kill(deadline: Duration, restart: bool) -> Cause {
    Server::be_one_if_asked();
    let fabric = Fabric::new();
    // No other test uses this address, so the port stays free.
    let host = if restart { "127.0.8.1:0" } else { "127.0.8.2:0" };
    let rails = format!("{} tcp:{}", fabric.spec(), TcpListener::bind(host).unwrap().local_addr().unwrap());
    let server = Server::start(&rails);
    let client =
        options().deadline(deadline).rail(fabric.spec().parse().unwrap()).rail(tcp()).open().unwrap();
    let peer = client.connect(server.1).unwrap();
    // This fills its window.
    client.send(&peer, &vec![1; 4 << 20]).unwrap();

    let (errors, successor) = thread::scope(|scope| {
        let sending = scope.spawn(|| client.send(&peer, &payload(1, LARGE)));
        wait_for(|| poll_once(client.flush_async(&peer)).is_pending());
        client.post(&peer, vec![2]).unwrap();
        drop(server);
        let successor = restart.then(|| Server::start(&rails));
        ([client.flush(&peer), sending.join().unwrap()].map(Result::unwrap_err), successor)
    });
    let Err(BondError::Ended { cause, .. }) = client.receive() else {
        panic!("the peer's end was not reported")
    };
    for (error, count) in errors.into_iter().zip([2, 1]) {
        let right = matches!(error, BondError::DeliveryUnknown { messages, cause: own, .. } if (messages, own) == (count, cause));
        assert!(right, "{error}");
    }
    assert!(matches!(client.send(&peer, b""), Err(BondError::Ended { .. })));
    if let Some(successor) = successor {
        client.send(&client.connect(successor.1).unwrap(), &payload(2, LARGE)).unwrap();
    }
    cause
}

#[test]
fn sends_to_a_killed_peer_end_at_the_deadline() {
    let deadline = Duration::from_secs(5);
    assert_eq!(kill(deadline, false), Cause::Unreachable(deadline));
}

#[test]
fn sends_to_a_restarted_peer_end_as_soon_as_it_answers() {
    assert_eq!(kill(PATIENCE, true), Cause::Left);
}

#[test]
fn a_fork_under_traffic_leaves_the_parent_its_bond_and_the_child_errors() {
    let fabric = Fabric::new().options("strict");
    let pair = Pair::sims(&fabric, options().rail(tcp().priority(0)), 1);
    let in_child = || {
        let (bond, peer) = (&pair.client, &pair.to_server);
        let results = [
            bond.send(peer, b"child"),
            bond.flush(peer),
            bond.receive().map(drop),
            bond.status(peer).map(drop),
            bond.disconnect(peer),
            bond.add_rail(tcp()).map(drop),
        ];
        assert!(results.iter().all(|result| matches!(result, Err(BondError::Driver(Error::Inherited)))));
        // SAFETY: the child uses the original no more, and exits without dropping it.
        drop(unsafe { std::ptr::read(&pair) });
        let own = Pair::sims(&Fabric::new(), options().rail(tcp()), 1);
        own.client.send(&own.to_server, &payload(1, LARGE)).unwrap();
        assert!(*own.server.receive().unwrap() == payload(1, LARGE));
    };
    pair.streaming(|| {
        for _ in 0..3 {
            ["rdma0", "tcp0"].into_iter().for_each(|rail| pair.sees_traffic_on(rail));
            let mut status = -1;
            // SAFETY: the child never returns into the test harness, and `status` outlives the call.
            unsafe {
                let child = libc::fork();
                if child == 0 {
                    libc::alarm(PATIENCE.as_secs() as u32);
                    libc::_exit(catch_unwind(AssertUnwindSafe(in_child)).is_err().into());
                }
                assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
            }
        }
        ["rdma0", "tcp0"].into_iter().for_each(|rail| pair.sees_traffic_on(rail));
    });
}
