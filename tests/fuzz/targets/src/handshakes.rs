//! The InfiniBand CM's messages, damaged, for a listener's QP1. An honest client must still get in afterwards.

use std::cell::RefCell;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use bareverbs::testing::Fabric;
use bareverbs::{
    AddressHandle, CompletionQueue, Connector, Device, HubOptions, Listener, Notice, ProtectionDomain,
    QpOptions, QueuePair, Request, Transport,
};
use hwmodel::cm::*;
use hwmodel::cmd::MAD_BASE_VERSION;
use hwmodel::context::PathMtu;
use hwmodel::{Layout, Qpn};

use crate::Reached;
use crate::input::Input;

const PATIENCE: Duration = Duration::from_secs(60);
const SERVER: (Ipv4Addr, u16) = (Ipv4Addr::new(203, 0, 113, 1), 7174);
const HONEST: &[u8] = b"an honest client";

/// Devices take too long to open for each input.
struct Stage {
    listener: Listener,
    server: AddressHandle,
    stranger: QueuePair,
    cq: CompletionQueue,
    client: ProtectionDomain,
    /// Keeps the client's connection manager between inputs.
    _keeper: Listener,
    /// The listener remembers ids for a while, so each input has new ones.
    inputs: u32,
}

thread_local!(static STAGE: RefCell<Stage> = RefCell::new(Stage::new().unwrap()));

fn message(input: &mut Input, first_id: u32) -> [u8; MAD_BYTES] {
    let destination = SERVER.0.to_ipv6_compatible().octets();
    let mut private = [0; 92];
    private[..IpHeader::SIZE]
        .copy_from_slice(&IpHeader::new().set_ip_version(4).set_destination(destination).0);
    let attribute = if input.any() { Attribute(0x10 + input.below(10) as u16) } else { Attribute::REQ };
    let mut header = MadHeader::new();
    header.set_base_version(MAD_BASE_VERSION).set_mgmt_class(CLASS).set_class_version(CLASS_VERSION);
    let mut mad = Req::new()
        .set_header(*header.set_method(METHOD_SEND).set_attr_id(attribute))
        .set_local_comm_id(first_id + input.below(3) as u32)
        .set_service_id(0x106 << 16 | u64::from(SERVER.1))
        .set_local_qpn(Qpn(2 + input.below(3) as u32))
        .set_mtu(PathMtu::BYTES_1024)
        .set_private_data(private)
        .0;
    if input.any() {
        input.damage(&mut mad);
    }
    mad
}

impl Stage {
    fn new() -> bareverbs::Result<Self> {
        let fabric = Fabric::new();
        let open =
            |host| Device::open(&format!("{},ip=203.0.113.{host}/24", fabric.spec()))?.protection_domain();
        let listen = |domain: &ProtectionDomain, address| {
            Listener::bind(
                domain,
                address,
                &domain.pool(4, 64)?,
                &HubOptions::default().max_connections(32).rdma_cm(),
            )
        };
        let (server, client) = (open(1)?, open(2)?);
        let (device, cq) = (client.device(), client.device().completion_queue(4)?);
        let options = QpOptions::default().transport(Transport::Ud).qkey(GENERAL_SERVICES_QKEY);
        let mut stranger = client.queue_pair(&cq, &options.send_depth(1).receive_depth(1).max_inline(300))?;
        stranger.activate()?;
        Ok(Self {
            listener: listen(&server, SERVER)?,
            server: AddressHandle::new(device, &device.path_to(server.device().port()?.gid, 0, None)?)?,
            _keeper: listen(&client, (Ipv4Addr::new(203, 0, 113, 2), 1))?,
            stranger,
            cq,
            client,
            inputs: 0,
        })
    }

    fn send(&mut self, datagram: &[u8]) {
        self.stranger.post(Request::send(datagram).to(&self.server, 1, GENERAL_SERVICES_QKEY)).unwrap();
        self.cq.wait(PATIENCE).unwrap().expect("the datagram did not leave").check().unwrap();
    }

    /// Serves until the honest client has come and gone, and says whether any stranger was accepted.
    fn serve(&mut self, input: &mut Input) -> bool {
        let connector = Connector::new(&self.client).rdma_cm().private_data(HONEST);
        let client = std::thread::spawn(move || connector.connect(SERVER).map(drop).unwrap());
        let (mut honest, mut strangers, start) = (None, Vec::new(), Instant::now());
        loop {
            match self
                .listener
                .wait(PATIENCE.saturating_sub(start.elapsed()))
                .unwrap()
                .expect("no client came")
            {
                Notice::Applied(it) if it.peer_data().starts_with(HONEST) => {
                    honest = self.listener.accept(it, b"").ok()
                }
                Notice::Applied(it) if input.one_in(4) => self.listener.reject(it, "no"),
                Notice::Applied(it) => strangers.extend(self.listener.accept(it, b"")),
                Notice::Left(id, _) if honest == Some(id) => break,
                _ => {}
            }
        }
        client.join().unwrap();
        strangers.iter().for_each(|&id| self.listener.abort(id));
        !strangers.is_empty()
    }
}

pub fn run(input: &mut Input) -> Reached {
    STAGE.with_borrow_mut(|stage| {
        stage.inputs += 1;
        for _ in 0..1 + input.below(8) {
            let mut datagram = message(input, 4 * stage.inputs).to_vec();
            if input.one_in(8) {
                datagram.resize(input.below(300), 0);
            }
            stage.send(&datagram);
        }
        if stage.serve(input) { Reached::WORK } else { Reached::empty() }
    })
}
