//! Peers that are stopped, killed or restarted, and children that inherit a bond.

#![expect(unsafe_code, reason = "system calls about processes")]

use std::io::{BufRead, BufReader, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::FromRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use bareverbs::Error;
use bareverbs::rails::{Address, BondError, Cause, RailState};
use bareverbs::testing::Fabric;

use crate::support::{LARGE, PATIENCE, Pair, options, payload, poll_once, tcp, wait_for};

const RAILS: &str = "BAREVERBS_TEST_RAILS";
const PRIMARY: &str = "BAREVERBS_TEST_PRIMARY";
/// A primary address that it connects to.
const CALL: &str = "BAREVERBS_TEST_CALL";
/// It can open no descriptor for its first moments.
const STARVED: &str = "BAREVERBS_TEST_STARVED";
const ECHO: &str = "BAREVERBS_TEST_ECHO";

/// Gives the limit that there was.
fn limit_descriptors(count: u64) -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each pointer is to one rlimit, which outlives the call.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit), 0);
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: count, ..limit }), 0);
    }
    limit.rlim_cur
}

/// This test again, as a bond that never receives unless it is to echo. It is killed on drop.
struct Server(Child, SocketAddr);

impl Server {
    /// The first thing that a test with a server does.
    fn be_one_if_asked() {
        let Ok(rails) = env::var(RAILS) else { return };
        let options = rails.split(' ').fold(options(), |options, rail| options.rail(rail.parse().unwrap()));
        let bond = options.listen(env::var(PRIMARY).unwrap().parse().unwrap()).open().unwrap();
        let usual = env::var_os(STARVED).map(|_| limit_descriptors(0));
        eprintln!("{}", bond.primary_address().unwrap());
        if let Some(usual) = usual {
            thread::sleep(Duration::from_millis(300));
            limit_descriptors(usual);
        }
        if let Ok(primary) = env::var(CALL) {
            bond.send(&bond.connect(primary).unwrap(), b"").unwrap();
        }
        if env::var_os(ECHO).is_some() {
            while let Ok(message) = bond.receive() {
                bond.post_copy(message.peer(), &message).unwrap();
            }
        }
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
        std::process::exit(0);
    }

    fn start(rails: &str) -> Self {
        Self::with(rails, &[])
    }

    fn with(rails: &str, variables: &[(&str, &str)]) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.env(PRIMARY, "127.0.0.1:0").envs(variables.iter().copied());
        command.args(["--exact", "--nocapture", thread::current().name().unwrap()]).env(RAILS, rails);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        Self(child, line.parse().expect(&line))
    }

    fn signal(&self, signal: i32) {
        // SAFETY: it takes no pointer, and the child has not been reaped.
        assert_eq!(unsafe { libc::kill(self.0.id() as i32, signal) }, 0);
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
fn a_peer_that_is_back_at_its_primary_address_with_other_rails_is_noticed() {
    Server::be_one_if_asked();
    let fabric = Fabric::new();
    for (rail, discovers) in [(fabric.spec().to_string(), false), ("tcp:127.0.0.1".to_owned(), true)] {
        // No other test uses this address, so the port stays free.
        let server = Server::with(&rail, &[(PRIMARY, "127.0.8.3:0")]);
        let (client, primary) = (options().rail(rail.parse().unwrap()).open().unwrap(), server.1);
        let peer = match discovers {
            true => client.connect_to(&Address::discover(primary, PATIENCE).unwrap()),
            false => client.connect(primary),
        };
        drop(server);
        let elsewhere = if discovers { rail } else { format!("{rail},address=127.9.9.7") };
        let _successor = Server::with(&elsewhere, &[(PRIMARY, &primary.to_string())]);
        let error = client.send(&peer.unwrap(), b"anyone?").unwrap_err();
        use BondError::{DeliveryUnknown, Ended};
        assert!(
            matches!(error, DeliveryUnknown { cause: Cause::Left, .. } | Ended { cause: Cause::Left, .. }),
            "{error}"
        );
        client.send(&client.connect(primary).unwrap(), b"again").unwrap();
    }
}

#[test]
fn a_peer_that_connected_and_is_back_at_its_own_primary_address_is_noticed() {
    Server::be_one_if_asked();
    let bond = options().rail(tcp()).listen("127.0.0.1:0".parse().unwrap()).open().unwrap();
    let own = bond.primary_address().unwrap().to_string();
    // No other test uses this address, so the port stays free.
    let caller = Server::with("tcp:127.0.0.1", &[(PRIMARY, "127.0.8.4:0"), (CALL, &own), (ECHO, "")]);
    let (peer, primary) = (bond.receive().unwrap().peer().clone(), caller.1.to_string());
    // Each end has by then looked at all its sockets again, and so the primary address is known to be the peer's.
    for _ in 0..10 {
        thread::sleep(Duration::from_millis(1));
        bond.send(&peer, b"echo").unwrap();
        bond.receive().unwrap();
    }
    drop(caller);
    let _successor = Server::with("tcp:127.0.0.1", &[(PRIMARY, &primary)]);
    assert!(matches!(bond.receive(), Err(BondError::Ended { cause: Cause::Left, .. })));
}

#[test]
fn a_client_that_came_while_no_descriptor_was_free_is_answered() {
    Server::be_one_if_asked();
    let server = Server::with("tcp:127.0.0.1", &[(STARVED, "")]);
    Address::discover(server.1, Duration::from_secs(30)).unwrap();
}

fn stop_the_peer(rail: &str) {
    let server = Server::with(&format!("{rail} {rail}"), &[(ECHO, "")]);
    let client = options().rail(rail.parse().unwrap()).rail(rail.parse().unwrap()).open().unwrap();
    let peer = client.connect(server.1).unwrap();
    wait_for(|| client.status(&peer).unwrap().iter().all(|rail| rail.state == RailState::Up));
    let message = |number: usize| payload(number, [8, LARGE, 4096][number % 3]);
    (0..6).for_each(|number| client.post(&peer, message(number)).unwrap());
    server.signal(libc::SIGSTOP);
    (6..12).for_each(|number| client.post(&peer, message(number)).unwrap());
    thread::sleep(Duration::from_millis(1500));
    server.signal(libc::SIGCONT);
    (0..12).for_each(|number| assert!(*client.receive().unwrap() == message(number)));
    let rails = client.status(&peer).unwrap();
    assert!(rails.iter().all(|rail| (rail.failures, rail.resends) == (0, 0)), "{rails:?}");
}

#[test]
fn a_peer_that_is_stopped_costs_no_tcp_rail_anything() {
    Server::be_one_if_asked();
    stop_the_peer("tcp:127.0.0.1");
}

#[test]
fn a_peer_that_is_stopped_costs_no_sim_rail_anything() {
    Server::be_one_if_asked();
    let fabric = Fabric::new();
    stop_the_peer(fabric.spec());
}

#[test]
fn a_forked_child_keeps_no_socket_to_a_primary_address() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let primary = listener.local_addr().unwrap();
    let asking = thread::spawn(move || Address::discover(primary, PATIENCE));
    let asked = listener.accept().unwrap().0;
    let is_kept = |descriptor| {
        // SAFETY: it is only asked for its peer, and never closed.
        let socket = std::mem::ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(descriptor) });
        socket.peer_addr().is_ok_and(|peer| peer == primary)
    };
    assert!((0..4096).any(is_kept));
    let mut status = -1;
    // SAFETY: the child never returns into the test harness, and `status` outlives the call.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit((0..4096).any(is_kept).into());
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    asked.shutdown(std::net::Shutdown::Both).unwrap();
    asking.join().unwrap().unwrap_err();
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
