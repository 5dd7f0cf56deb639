//! Verified traffic with one of Linux's RDMA devices, which `wire/puppet.py` drives in a guest.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv6Addr, TcpListener, TcpStream};
use std::process::{Child, Command};
use std::time::Duration;

use bareverbs::{
    Access, Connection, Endpoint, GRH_LEN, Gid, ProtectionDomain, QpOptions, QueuePair, Remote, Request,
    Transport,
};
use bareverbs_tests::DEADLINE;

use crate::{Lab, complete, filled, pattern};

const LOSS: &str = "seed = 1\n[[rule]]\naction = 'drop'\nprobability = '1%'\n\
    [[rule]]\naction = 'drop'\ndirection = 'in'\nprobability = '1%'";
/// Close enough to the end that both directions wrap.
const FIRST_PSN: u32 = 0xff_ffe0;
const IMMEDIATE: u32 = 0x0102_0304;

pub struct Guest {
    rig: Child,
    control: BufReader<TcpStream>,
}

impl Guest {
    /// `set_up` is a script that must leave the guest with one RDMA device.
    pub fn boot(rig_options: &[&str], set_up: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port().to_string();
        let mut rig = Command::new("guest/run")
            .args(["--cpus", "2", "--host-port", &port])
            .args(rig_options)
            .args(["bash", "-ec", &format!("{set_up}\nexec python3 wire/puppet.py 10.0.2.100 {port}")])
            .spawn()
            .unwrap();
        listener.set_nonblocking(true).unwrap();
        loop {
            if let Ok((control, _)) = listener.accept() {
                control.set_nodelay(true).unwrap();
                control.set_read_timeout(Some(DEADLINE)).unwrap();
                return Self { rig, control: BufReader::new(control) };
            }
            assert_eq!(rig.try_wait().unwrap(), None, "the guest ended early");
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    pub fn end(mut self) {
        self.control.get_mut().write_all(b"end\n").unwrap();
        assert!(self.rig.wait().unwrap().success());
    }

    #[track_caller]
    pub fn ask(&mut self, command: &str) -> String {
        self.control.get_mut().write_all(format!("{command}\n").as_bytes()).unwrap();
        let mut answer = String::new();
        assert!(self.control.read_line(&mut answer).unwrap() > 0, "the guest gave up");
        answer.trim().to_owned()
    }

    /// What a script prints, on one line. It must succeed.
    #[track_caller]
    pub fn shell(&mut self, script: &str) -> String {
        self.ask(&format!("shell {}", hex(script.as_bytes())))
    }

    fn put(&mut self, bytes: &[u8]) {
        self.ask(&format!("put {}", hex(bytes)));
    }

    #[track_caller]
    fn holds(&mut self, offset: usize, bytes: &[u8]) {
        assert!(self.ask(&format!("get {}", offset + bytes.len()))[2 * offset..] == hex(bytes));
    }

    #[track_caller]
    fn post(&mut self, opcode: &str, len: usize, to: Remote, [first, second]: [u32; 2]) {
        let answer = self.ask(&format!("post {opcode} {len} {} {} {first} {second}", to.address(), to.key()));
        assert!(answer.starts_with("0 "), "{opcode} of {len} bytes ended with {answer}");
    }

    /// Makes a queue pair that faces ours, and returns its endpoint and its memory.
    fn open(&mut self, transport: &str, gid: &str, ours: &QueuePair) -> (Endpoint, Remote) {
        let (ours, gid) = (ours.endpoint(), gid.parse::<Ipv6Addr>().unwrap());
        let (our_gid, number, qkey) = (Ipv6Addr::from(ours.gid().0), ours.queue_pair(), ours.qkey());
        let mut theirs = ours.to_bytes();
        let [mtu, lid] = [16, 18].map(|at| u16::from_be_bytes([theirs[at], theirs[at + 1]]));
        let answer =
            self.ask(&format!("open {transport} {gid} {our_gid} {lid} {mtu} {number} {FIRST_PSN} {qkey}"));
        let numbers: Vec<u64> = answer.split(' ').map(|number| number.parse().unwrap()).collect();
        // All else is the same at both ends.
        theirs[4..8].copy_from_slice(&(numbers[0] as u32).to_be_bytes());
        theirs[18..20].copy_from_slice(&(numbers[3] as u16).to_be_bytes());
        // With no MAC, as from any program that exchanges only GIDs.
        theirs[20..].copy_from_slice(&[&gid.octets()[..], &[0; 6]].concat());
        (Endpoint::from_bytes(&theirs).unwrap(), Remote::new(numbers[1], 1 << 20, numbers[2] as u32))
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // After a failure the guest may be spinning. The rig takes it along when it is told to end.
        if self.rig.try_wait().unwrap().is_none() {
            let _ = Command::new("kill").arg(self.rig.id().to_string()).status();
            let _ = self.rig.wait();
        }
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// RC and UD, after each side has had to ask for the other's MAC.
pub fn as_strangers(guest: &mut Guest, gid: &str, domain: &ProtectionDomain, sizes: &[usize]) {
    // The driver would otherwise learn from Linux's request, and Linux from the driver's.
    domain.device().path_to(Gid(gid.parse::<Ipv6Addr>().unwrap().octets()), 0, None).unwrap();
    guest.shell("ip neighbour flush all");
    reliable(guest, gid, domain, sizes);
    datagrams(guest, gid, domain);
}

pub fn reliable(guest: &mut Guest, gid: &str, domain: &ProtectionDomain, sizes: &[usize]) {
    let cq = domain.device().completion_queue(512).unwrap();
    let mut pair = domain.queue_pair(&cq, &QpOptions::default().first_psn(FIRST_PSN)).unwrap();
    let (endpoint, theirs) = guest.open("RC", gid, &pair);
    pair.connect(&endpoint).unwrap();
    let end = &mut Connection::from_queues(pair, cq).unwrap();
    for (round, &len) in sizes.iter().enumerate() {
        from_nicsim(guest, end, theirs, len, 4 * round);
        from_linux(guest, end, len, 4 * round + 2);
    }
}

fn from_nicsim(guest: &mut Guest, end: &mut Connection, theirs: Remote, len: usize, salt: usize) {
    let (domain, sent, written) = (&end.domain().clone(), pattern(len, salt), pattern(len, salt + 1));
    guest.ask(&format!("receive {len}"));
    complete(end, Request::send(filled(domain, &sent)).immediate(IMMEDIATE));
    assert_eq!(guest.ask("wait"), format!("0 {len} {IMMEDIATE}"));
    guest.holds(0, &sent);
    complete(end, Request::write(filled(domain, &written), theirs));
    guest.holds(0, &written);
    assert!(complete(end, Request::read(filled(domain, &sent), theirs)).data() == written);

    guest.put(&10u64.to_ne_bytes());
    let word = || domain.buffer(8).unwrap();
    assert_eq!(complete(end, Request::fetch_add(word(), theirs, 5)).fetched(), Some(10));
    assert_eq!(complete(end, Request::compare_swap(word(), theirs, 15, 7)).fetched(), Some(15));
    guest.holds(0, &7u64.to_ne_bytes());
}

fn from_linux(guest: &mut Guest, end: &mut Connection, len: usize, salt: usize) {
    let (domain, sent, read) = (&end.domain().clone(), pattern(len, salt), pattern(len, salt + 1));
    let region = domain.region(len.max(8)).unwrap();
    let export = region.export(.., Access::all()).unwrap();
    let held = |len| {
        let mut bytes = vec![0; len];
        region.read(0, &mut bytes).unwrap();
        bytes
    };
    guest.put(&sent);
    end.receive(domain.buffer(len).unwrap()).unwrap();
    guest.post("SEND_WITH_IMM", len, export.remote(), [IMMEDIATE, 0]);
    let received = end.wait().unwrap();
    assert!(received.data() == sent && received.immediate() == Some(IMMEDIATE));
    guest.post("RDMA_WRITE", len, export.remote(), [0, 0]);
    assert!(held(len) == sent);
    region.write(0, &read).unwrap();
    guest.post("RDMA_READ", len, export.remote(), [0, 0]);
    guest.holds(0, &read);

    region.write(0, &10u64.to_ne_bytes()).unwrap();
    for (opcode, operands, old) in
        [("ATOMIC_FETCH_AND_ADD", [5, 0], 10u64), ("ATOMIC_CMP_AND_SWP", [15, 7], 15)]
    {
        guest.post(opcode, 8, export.remote(), operands);
        guest.holds(0, &old.to_ne_bytes());
    }
    assert_eq!(held(8), 7u64.to_ne_bytes());
}

pub fn datagrams(guest: &mut Guest, gid: &str, domain: &ProtectionDomain) {
    let mut cq = domain.device().completion_queue(512).unwrap();
    let mut pair = domain.queue_pair(&cq, &QpOptions::default().transport(Transport::Ud)).unwrap();
    pair.activate().unwrap();
    let (to, unused) = guest.open("UD", gid, &pair);
    let address = domain.address_handle(&to).unwrap();
    for len in [1, 333, 1024] {
        let (sent, answer) = (pattern(len, 1), pattern(len, 2));
        guest.ask(&format!("receive {}", GRH_LEN + len));
        pair.post(Request::send(filled(domain, &sent)).to(&address, to.queue_pair(), to.qkey())).unwrap();
        cq.wait(DEADLINE).unwrap().unwrap().check().unwrap();
        assert_eq!(guest.ask("wait"), format!("0 {} 0", GRH_LEN + len));
        guest.holds(GRH_LEN, &sent);

        pair.receive(domain.buffer(GRH_LEN + len).unwrap()).unwrap();
        guest.put(&answer);
        guest.post("SEND", len, unused, [0, 0]);
        let received = cq.wait(DEADLINE).unwrap().unwrap();
        assert!(received.data()[GRH_LEN..] == answer && received.source().queue_pair == to.queue_pair());
    }
}

/// Reliable traffic while the host's function, which has these options, loses frames both ways.
pub fn reliable_with_loss(guest: &mut Guest, gid: &str, lab: &Lab, options: &str, sizes: [usize; 3]) {
    std::fs::write(lab.path("loss"), LOSS).unwrap();
    let domain = lab.open("", &format!("{options},faults=~/loss"));
    reliable(guest, gid, &domain, &[sizes; 8].concat());
    let lost = lab.fired("");
    println!("RC at 1% loss: {lost:?} frames lost, outwards and inwards");
    assert!(lost.len() == 2 && lost.iter().all(|&frames| frames >= 5));
}
