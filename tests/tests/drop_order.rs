//! Device, domain, completion queue, queue pair and memory can be dropped in any order, with work pending.
//!
//! The test has this process to itself, so that it can count what the process holds.

use std::any::Any;
use std::fs;
use std::sync::Arc;

use bareverbs::{Connection, Device, ProtectionDomain, QpOptions, Remote};
use bareverbs_tests::{DEADLINE, eventually};
use procfs_core::FromRead;
use procfs_core::process::{MemoryMaps, VmFlags};
use tracing_subscriber::filter::LevelFilter;

const BYTES: usize = 1 << 16;

/// Threads, descriptors, and bytes of the mappings that the driver and the model keep from a fork.
fn holdings() -> [usize; 3] {
    let count = |folder| fs::read_dir(folder).unwrap().count();
    let maps = MemoryMaps::from_file("/proc/self/smaps").unwrap();
    let marked = maps.iter().filter(|map| map.extension.vm_flags.contains(VmFlags::DC));
    let marked = marked.map(|map| (map.address.1 - map.address.0) as usize).sum();
    [count("/proc/self/task"), count("/proc/self/fd"), marked]
}

/// The `index`th order of five things.
fn order(mut index: usize) -> Vec<usize> {
    let mut left: Vec<usize> = (0..5).collect();
    let pick = |_| {
        let choices = left.len();
        let picked = left.remove(index % choices);
        index /= choices;
        picked
    };
    (0..5).map(pick).collect()
}

fn drop_under_traffic(spec: &str, peer_pd: &ProtectionDomain, order: &[usize]) {
    let options = QpOptions::default().timeout(0).rnr_delay(14);
    let device = Device::open(spec).unwrap();
    let (pd, cq) = (device.protection_domain().unwrap(), device.completion_queue(64).unwrap());
    let mut qp = pd.queue_pair(&cq, &options).unwrap();
    let peer_cq = peer_pd.device().completion_queue(64).unwrap();
    let mut peer = Connection::from_queues(peer_pd.queue_pair(&peer_cq, &options).unwrap(), peer_cq).unwrap();
    peer.connect(&qp.endpoint()).unwrap();
    qp.connect(&peer.endpoint()).unwrap();

    // The buffer that is dropped shares its registration with those that are posted. The peer has no receive, so
    // the send stays pending throughout.
    let mut buffers = pd.buffers(7, BYTES).unwrap();
    qp.send(buffers.pop().unwrap()).unwrap();
    buffers.drain(..5).for_each(|buffer| qp.receive(buffer).unwrap());
    let mut things: [Option<Box<dyn Any>>; 5] = [
        Some(Box::new(device)),
        Some(Box::new(pd)),
        Some(Box::new(cq)),
        Some(Box::new(qp)),
        Some(Box::new(buffers)),
    ];

    for &thing in order {
        peer.send(peer_pd.buffer(BYTES).unwrap()).unwrap();
        things[thing] = None;
        // Until the queue pair goes, it must keep alive whatever it needs.
        if things[3].is_some() {
            assert!(peer.wait_timeout(DEADLINE).unwrap().is_some(), "order {order:?}");
        }
    }
}

#[test]
fn all_120_orders_are_safe_and_leak_nothing() {
    // The model warns of any DMA outside a mapping, and the driver of any memory that it has to leak.
    let warnings = tempfile::NamedTempFile::new().unwrap();
    let log = tracing_subscriber::fmt().with_max_level(LevelFilter::WARN);
    log.with_writer(Arc::new(warnings.reopen().unwrap())).init();
    let warnings = || fs::read_to_string(warnings.path()).unwrap();

    let spec = format!("sim:fabric=drops{}", std::process::id());
    let before = holdings();
    let peer = Device::open(spec.as_str()).unwrap().protection_domain().unwrap();
    assert!(
        holdings().iter().zip(before).all(|(now, before)| *now > before),
        "a device must show in each count"
    );
    for order in (0..120).map(order) {
        drop_under_traffic(&spec, &peer, &order);
        assert_eq!(warnings(), "", "order {order:?}");
    }

    let mut ends = peer.loopback().unwrap();
    ends.0.write(b"no key", Remote::new(0, 8, 0)).unwrap();
    eventually("a refusal shows among the warnings", || !warnings().is_empty());
    drop((ends, peer));
    eventually(&format!("the process is back to {before:?} from {:?}", holdings()), || holdings() == before);
}
