//! Cases 18 and 19: a device's end, by SIGKILL or by drops in any order.

use std::any::Any;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bareverbs::{Connector, Device, ProtectionDomain, QpOptions, Status};

use crate::cases::kit::child::Child;
use crate::cases::kit::pages::{LEN, Pages};
use crate::cases::kit::scene::Scene;
use crate::cases::kit::{log, procfs};
use crate::rig::{DEADLINE, eventually};
use crate::verdict::{Checked, for_each, present, refusal, same};

/// Gives up on a dead peer within about a second.
fn connector(pd: &ProtectionDomain) -> Connector {
    Connector::new(pd).queues(QpOptions::default().timeout(15)).timeout(DEADLINE)
}

/// A card has one owner, so only a simulated function gets a peer.
pub fn killed_parent(scene: &Scene) -> Checked {
    // The address is what makes a simulated function the same one when it is opened again.
    let address = Ipv4Addr::from_bits(0x7f80_0000 | std::process::id());
    let named = scene.simulated.then(|| scene.with(&format!("address={address}"))).transpose()?;
    let victim = named.as_ref().unwrap_or(scene);
    let listener = scene.simulated.then(|| TcpListener::bind("127.0.0.1:0")).transpose()?;
    let (ours, mut theirs) = UnixStream::pair()?;
    let mut ours = Some(ours);

    let parent = Child::start(|| {
        drop(ours.take());
        let mut link = victim.open()?;
        link.lends_new_bytes(&mut Pages::private(LEN)?, 1)?;
        let _connection = match &listener {
            Some(listener) => Some(connector(&link.pd).connect(listener.local_addr()?)?),
            None => None,
        };
        let sleeper = Child::start(|| {
            theirs.write_all(b"asleep")?;
            theirs.read_exact(&mut [0])?;
            Ok(theirs.write_all(b"living")?)
        });
        sleeper?.finish()
    })?;
    drop(theirs);
    let mut sleeper = present("the socket", ours)?;
    let mut peer = match &listener {
        Some(listener) => Some(connector(&scene.open()?.pd).accept(listener)?),
        None => None,
    };
    sleeper.read_exact(&mut [0; 6])?;
    refusal("a second opening of the device", Device::open(&victim.device))?;
    drop(parent);

    if let Some(peer) = &mut peer {
        peer.send(b"anyone there?")?;
        let failed = refusal("a send to the dead", peer.wait_timeout(DEADLINE))?;
        same("the peer's status", failed.status(), Some(Status::RetryExceeded))?;
    }
    victim.open()?.lends_new_bytes(&mut Pages::private(LEN)?, 2)?;
    // The child must have been there throughout.
    sleeper.write_all(&[0])?;
    Ok(sleeper.read_exact(&mut [0; 6])?)
}

/// Lent memory whose release can be counted.
struct Counted {
    bytes: Vec<u8>,
    _alive: Arc<()>,
}

impl AsMut<[u8]> for Counted {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

const QUEUE_PAIR: usize = 3;

/// A device, a domain, a completion queue, a queue pair and a buffer. The queue pair is connected to itself. One
/// send is on its way into lent memory, and a second waits for a receive that never comes.
fn at_work(scene: &Scene, alive: &Arc<()>) -> Checked<[Option<Box<dyn Any>>; 5]> {
    let device = Device::open(&scene.device)?;
    let (pd, cq) = (device.protection_domain()?, device.completion_queue(16)?);
    let mut qp = pd.queue_pair(&cq, &QpOptions::default())?;
    qp.connect(&qp.endpoint())?;
    // The buffer that is left shares its registration with one that is posted.
    let mut buffers = pd.buffers(2, LEN)?;
    let lent =
        || pd.adopt(Counted { bytes: vec![0; LEN], _alive: alive.clone() }).map_err(bareverbs::Error::from);
    let (target, unsent) = (lent()?, lent()?);
    qp.receive(target)?;
    qp.send(present("a buffer", buffers.pop())?)?;
    qp.send(unsent)?;
    let things: [Box<dyn Any>; 5] =
        [Box::new(device), Box::new(pd), Box::new(cq), Box::new(qp), Box::new(buffers)];
    Ok(things.map(Some))
}

pub fn drop_orders(scene: &Scene) -> Checked {
    let digits = |number: usize| [1, 5, 25, 125, 625].map(|place| number / place % 5);
    let orders = (0..3125).map(digits).filter(|order| (0..5).all(|thing| order.contains(&thing)));
    let alive = Arc::new(());
    let before = procfs::holdings()?;
    for_each("order", orders.step_by(120 / scene.repeats(120)), |order| {
        let mut things = at_work(scene, &alive)?;
        order.into_iter().for_each(|thing| things[thing] = None);
        same("the count of lent buffers left", Arc::strong_count(&alive) - 1, 0)?;
        log::is_quiet()
    })?;
    eventually(|| same("[threads, descriptors, marked bytes, pinned bytes]", procfs::holdings()?, before))
}

pub fn forgotten(scene: &Scene) -> Checked {
    let alive = Arc::new(());
    let mut things = at_work(scene, &alive)?;
    std::mem::forget(things[QUEUE_PAIR].take());
    drop(things);
    // Long enough for the second send to be tried again.
    std::thread::sleep(5 * crate::rig::QUIET);
    ensure!(Arc::strong_count(&alive) > 1, "the memory of a pending send was freed");
    log::is_quiet()
}
