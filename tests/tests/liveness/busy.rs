//! Packets and replies that wait their turn are not late.

use bareverbs::testing::{Action, Fabric, FaultPlan, Rule};
use bareverbs::{Access, ProtectionDomain, QpOptions, Remote, Request, Status};
use bareverbs_tests::Peer;

use crate::{Pairs, impatient, timeouts, usual};

#[derive(Clone, Copy, Debug)]
enum Work {
    Write,
    Read,
}

/// One request on each queue pair, all at once.
fn run(work: Work, pd: &ProtectionDomain, near: &mut Pairs, remote: Remote, len: usize) {
    let remote = remote.slice(..len as u64).unwrap();
    match work {
        Work::Write => {
            let write = |loan: bareverbs::Loan<'_>| {
                near.pairs.iter_mut().for_each(|pair| pair.write(loan.buffer().unwrap(), remote).unwrap());
                near.expect(near.pairs.len(), Status::Success);
                Ok(())
            };
            pd.lend(&vec![7; len], write).unwrap();
        }
        Work::Read => {
            let buffers = pd.buffers(near.pairs.len(), len).unwrap();
            near.pairs.iter_mut().zip(buffers).for_each(|(pair, into)| pair.read(into, remote).unwrap());
            near.expect(near.pairs.len(), Status::Success);
        }
    }
    assert_eq!(timeouts(pd), 0, "{work:?}");
}

fn between_processes(options: &str, count: usize, queues: &QpOptions, works: &[Work], len: usize) {
    let mut peer = Peer::start_with([options; 2], |_, connection, _| {
        let _pairs = Pairs::across(connection, count, queues);
        Peer::block();
    });
    let mut near = Pairs::across(&mut peer.connection, count, queues);
    works.iter().for_each(|&work| run(work, &peer.pd, &mut near, peer.remote, len));
}

fn rate_limit() -> tempfile::NamedTempFile {
    let plan = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&plan, "[[rule]]\naction = 'rate-limit'\nrate = '100MB/s'").unwrap();
    plan
}

#[test]
fn three_thousand_queue_pairs_share_a_rate_limit() {
    let plan = rate_limit();
    let options = format!("faults={}", plan.path().display());
    between_processes(&options, 3000, &usual(), &[Work::Write, Work::Read], 64 << 10);
}

#[test]
fn a_thousand_busy_queue_pairs_count_no_timeout() {
    between_processes("", 1024, &impatient(), &[Work::Write, Work::Read, Work::Write], 128 << 10);
}

#[test]
fn nor_do_they_on_the_strict_model() {
    between_processes("strict", 256, &impatient(), &[Work::Write, Work::Read], 64 << 10);
}

#[test]
#[ignore = "moves 8 GB"]
fn eight_thousand_queue_pairs_write_a_megabyte_each() {
    between_processes("", 8000, &usual(), &[Work::Write], 1 << 20);
}

fn in_one_process(near: &ProtectionDomain, far: &ProtectionDomain) {
    let region = far.region(128 << 10).unwrap();
    let export = region.export(.., Access::all()).unwrap();
    let [mut pairs, _far] = Pairs::between(near, far, 512, &impatient());
    for work in [Work::Write, Work::Read] {
        run(work, near, &mut pairs, export.remote(), region.len());
    }
}

#[test]
fn nor_within_one_function() {
    let pd = Fabric::new().options("strict").domain().unwrap();
    in_one_process(&pd, &pd);
}

#[test]
fn nor_on_virtual_time() {
    let fabric = Fabric::virtual_time();
    let limit = Action::RateLimit { bytes_per_second: 100_000_000, burst: None };
    fabric.set_faults(&FaultPlan::new(1).rule(Rule::new(limit)));
    in_one_process(&fabric.domain().unwrap(), &fabric.domain().unwrap());
}

#[test]
fn a_queue_pair_that_has_gone_is_noticed_among_busy_ones() {
    let [near, far] = Fabric::new().domains().unwrap();
    let region = far.region(1 << 20).unwrap();
    let export = region.export(.., Access::WRITE).unwrap();
    let [mut pairs, mut theirs] = Pairs::between(&near, &far, 64, &usual());
    drop(theirs.pairs.remove(0));
    for (index, pair) in pairs.pairs.iter_mut().enumerate() {
        pair.post(Request::write(near.buffer(1 << 20).unwrap(), export.remote()).id(index as u64)).unwrap();
    }
    let start = std::time::Instant::now();
    loop {
        assert!(start.elapsed() < bareverbs_tests::DEADLINE);
        let completion = pairs.next();
        let id = completion.id();
        if id == 0 {
            assert_eq!((completion.status(), timeouts(&near)), (Status::RetryExceeded, 8));
            return;
        }
        assert_eq!(completion.status(), Status::Success);
        let again = Request::write(completion.into_buffer().unwrap(), export.remote()).id(id);
        pairs.pairs[id as usize].post(again).unwrap();
    }
}

/// More senders than a socket queues offers of rings, and far more threads than cores.
#[test]
fn a_crowd_of_functions_writes_to_one() {
    let fabric = Fabric::new();
    let target = fabric.domain().unwrap();
    let region = target.region(1 << 20).unwrap();
    let export = region.export(.., Access::WRITE).unwrap();
    let remote = export.remote();
    let senders: Vec<_> = (0..48).map(|_| fabric.domain().unwrap()).collect();
    let mut ends: Vec<_> = senders.iter().map(|pd| Pairs::between(pd, &target, 2, &impatient())).collect();
    std::thread::scope(|scope| {
        for (pd, [near, _]) in senders.iter().zip(&mut ends) {
            scope.spawn(move || run(Work::Write, pd, near, remote, 1 << 20));
        }
    });
}

#[test]
fn a_peer_that_keeps_reading_holds_up_no_request() {
    const LEN: usize = 1 << 20;
    let fabric = Fabric::virtual_time();
    let limit = Action::RateLimit { bytes_per_second: 100_000_000, burst: None };
    fabric.set_faults(&FaultPlan::new(1).rule(Rule::new(limit)));
    let (server, client) = (fabric.domain().unwrap(), fabric.domain().unwrap());
    let [ours, theirs] = [&server, &client].map(|pd| pd.region(LEN).unwrap());
    let [ours, theirs] = [&ours, &theirs].map(|region| region.export(.., Access::all()).unwrap());
    let [mut near, mut far] = Pairs::between(&server, &client, 1, &usual());
    for buffer in client.buffers(4, LEN).unwrap() {
        far.pairs[0].read(buffer, ours.remote()).unwrap();
    }
    let mut read_again = || {
        let buffer = far.next().into_buffer().unwrap();
        far.pairs[0].read(buffer, ours.remote()).unwrap();
    };
    read_again();
    near.pairs[0].write(&[1; 8], theirs.remote()).unwrap();
    let written = (0..16).find_map(|_| {
        read_again();
        near.cq.poll()
    });
    assert_eq!(written.map(|written| written.status()), Some(Status::Success));
}
