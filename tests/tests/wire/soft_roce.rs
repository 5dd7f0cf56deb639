//! nicsim against Linux's Soft-RoCE, which `wire/soft_roce.py` drives in a guest.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv6Addr, TcpListener, TcpStream};
use std::process::{Child, Command};
use std::time::Duration;

use bareverbs::{
    Access, Connection, Endpoint, GRH_LEN, ProtectionDomain, QpOptions, QueuePair, Remote, Request, Transport,
};
use bareverbs_tests::DEADLINE;

use crate::{Lab, complete, filled, pattern};

const SET_UP: &str = "modprobe -a crc32_generic rdma_rxe
    ip address add 10.1.0.1/24 dev wire0
    ip address add fd01::1/64 dev wire0 nodad
    for host in 10.1.0.2 fd01::2; do ip neighbour add $host lladdr 02:62:0a:01:00:02 dev wire0; done
    rdma link add rxe0 type rxe netdev wire0
    exec python3 wire/soft_roce.py 10.0.2.100 $0";
const LINK: &str = "address=10.1.0.2,mtu=1024,unix=~/host,peer=~/guest";
const GUEST_MAC: [u8; 6] = [0x52, 0x54, 0, 0, 0, 1];
const GUEST_IPV4: &str = "::ffff:10.1.0.1";
const LOSS: &str = "seed = 1\n[[rule]]\naction = 'drop'\nprobability = '1%'\n\
    [[rule]]\naction = 'drop'\ndirection = 'in'\nprobability = '1%'";
/// Close enough to the end that both directions wrap.
const FIRST_PSN: u32 = 0xff_ffe0;
const IMMEDIATE: u32 = 0x0102_0304;

struct Guest {
    rig: Child,
    control: BufReader<TcpStream>,
}

impl Guest {
    fn boot(lab: &Lab) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port().to_string();
        let mut rig = Command::new("guest/run");
        rig.args(["--nic", "none", "--cpus", "2", "--host-port", &port, "--wire"]);
        let mut rig = rig
            .args([lab.path("guest"), lab.path("host")])
            .args(["bash", "-ec", SET_UP, &port])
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

    #[track_caller]
    fn ask(&mut self, command: &str) -> String {
        self.control.get_mut().write_all(format!("{command}\n").as_bytes()).unwrap();
        let mut answer = String::new();
        assert!(self.control.read_line(&mut answer).unwrap() > 0, "the guest gave up");
        answer.trim().to_owned()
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
        let answer = self.ask(&format!("open {transport} {gid} {our_gid} {number} {FIRST_PSN} {qkey}"));
        let numbers: Vec<u64> = answer.split(' ').map(|number| number.parse().unwrap()).collect();
        // All else is the same at both ends.
        let mut theirs = ours.to_bytes();
        theirs[4..8].copy_from_slice(&(numbers[0] as u32).to_be_bytes());
        theirs[20..].copy_from_slice(&[&gid.octets()[..], &GUEST_MAC].concat());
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

fn reliable(guest: &mut Guest, gid: &str, domain: &ProtectionDomain, sizes: &[usize]) {
    let cq = domain.device().completion_queue(512).unwrap();
    let mut pair = domain.queue_pair(&cq, &QpOptions::default().first_psn(FIRST_PSN)).unwrap();
    let (endpoint, theirs) = guest.open("RC", gid, &pair);
    pair.connect(&endpoint).unwrap();
    let end = &mut Connection::from_queues(pair, cq).unwrap();
    for (round, &len) in sizes.iter().enumerate() {
        from_nicsim(guest, end, theirs, len, 4 * round);
        from_soft_roce(guest, end, len, 4 * round + 2);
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

fn from_soft_roce(guest: &mut Guest, end: &mut Connection, len: usize, salt: usize) {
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

fn datagrams(guest: &mut Guest, gid: &str, domain: &ProtectionDomain) {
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

#[test]
#[ignore = "needs the guest rig"]
fn both_directions_verify_and_again_with_loss() {
    let lab = Lab::new();
    let guest = &mut Guest::boot(&lab);
    for (gid, options) in [(GUEST_IPV4, ""), ("fd01::1", "ip=fd01::2/64")] {
        let domain = lab.open("", &format!("{LINK},{options}"));
        reliable(guest, gid, &domain, &[1, 1023, 1024, 1025, 100_001]);
        datagrams(guest, gid, &domain);
        assert_eq!(lab.counter("", "bad_icrc"), 0);
        println!("RC and UD with {gid}: {} frames from Soft-RoCE", lab.counter("", "received_frames"));
    }

    std::fs::write(lab.path("loss"), LOSS).unwrap();
    let domain = lab.open("", &format!("{LINK},faults=~/loss"));
    reliable(guest, GUEST_IPV4, &domain, &[[1, 3000, 50_000]; 8].concat());
    let lost = lab.fired("");
    println!("RC at 1% loss: {lost:?} frames lost, outwards and inwards");
    assert!(lost.iter().all(|&frames| frames >= 5));

    guest.control.get_mut().write_all(b"end\n").unwrap();
    assert!(guest.rig.wait().unwrap().success());
}
