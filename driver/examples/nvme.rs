//! Reads one block from an NVMe-over-RDMA target, such as Linux's, and writes it to stdout.
//!
//! `nvme ADDRESS:PORT SUBSYSTEM-NQN BLOCK` reads from namespace 1. A target's usual port is 4420.

use std::io::Write;
use std::time::Duration;

use bareverbs::{Access, Connection, Connector, Device, Operation, ProtectionDomain};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const HOST_NQN: &str = "nqn.2014-08.org.nvmexpress:uuid:62617265-7665-4262-8273-000000000001";
const QUEUE_DEPTH: u16 = 32;
const NAMESPACE: u32 = 1;
const ANY_CONTROLLER: u16 = 0xffff;

// Opcodes, and the kinds of fabrics command.
const READ: u8 = 0x02;
const IDENTIFY: u8 = 0x06;
const FABRICS: u8 = 0x7f;
const PROPERTY_SET: u8 = 0x00;
const CONNECT: u8 = 0x01;
const PROPERTY_GET: u8 = 0x04;

// The controller's configuration and status.
const CC: u32 = 0x14;
const CSTS: u32 = 0x1c;
/// On, with commands of 2^6 bytes and completions of 2^4.
const ENABLE: u32 = 1 | 6 << 16 | 4 << 20;

/// Zeroes, but for these fields at their offsets.
fn fields<const N: usize>(fields: &[(usize, &[u8])]) -> [u8; N] {
    let mut bytes = [0; N];
    fields.iter().for_each(|(offset, field)| bytes[*offset..][..field.len()].copy_from_slice(field));
    bytes
}

/// A submission queue and its completion queue, which are one connection.
struct Queue(Connection);

impl Queue {
    /// Also gives the controller's id.
    fn connect(
        domain: &ProtectionDomain,
        target: &str,
        nqn: &str,
        id: u16,
        controller: u16,
    ) -> Result<(Self, u16)> {
        let [id, depth, last, controller] =
            [id, QUEUE_DEPTH, QUEUE_DEPTH - 1, controller].map(u16::to_le_bytes);
        let private: [u8; 32] = fields(&[(2, &id), (4, &depth), (6, &last)]);
        let mut queue = Self(Connector::new(domain).rdma_cm().private_data(&private).connect(target)?);
        let mut names: [u8; 1024] = fields(&[
            (0, b"bareverbs-nvme.."),
            (16, &controller),
            (256, nqn.as_bytes()),
            (512, HOST_NQN.as_bytes()),
        ]);
        let result = queue.execute(FABRICS, &[(4, &[CONNECT]), (42, &id), (44, &last)], &mut names)?;
        Ok((queue, result as u16))
    }

    /// Gives the command's result. The target reads or writes `data` itself.
    fn execute(&mut self, opcode: u8, arguments: &[(usize, &[u8])], data: &mut [u8]) -> Result<u32> {
        let region = self.0.domain().region(data.len().max(1))?;
        region.write(0, data)?;
        let export = region.export(.., Access::READ | Access::WRITE)?;
        let (address, key) = (export.remote().address().to_le_bytes(), export.remote().key().to_le_bytes());
        // Both 0x40s say that the data is one keyed block.
        let start: [(_, &[u8]); _] = [
            (0, &[opcode, 0x40]),
            (24, &address),
            (32, &data.len().to_le_bytes()[..3]),
            (35, &key),
            (39, &[0x40]),
        ];
        let buffer = self.0.domain().buffer(16)?;
        self.0.receive(buffer)?;
        self.0.send(&fields::<64>(&[&start[..], arguments].concat()))?;
        let completion = self.0.wait_for(|completion| completion.operation() == Operation::Receive)?;
        let completion = u128::from_le_bytes(completion.data().try_into()?);
        region.read(0, data)?;
        match completion >> 113 {
            0 => Ok(completion as u32),
            status => Err(format!("the target refused opcode {opcode:#x} with status {status:#x}").into()),
        }
    }
}

fn main() -> Result {
    let [target, nqn, block] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: nvme ADDRESS:PORT SUBSYSTEM-NQN BLOCK".into());
    };
    if nqn.len() > 223 {
        return Err("an NQN has at most 223 bytes".into());
    }
    let (block, domain) = (block.parse::<u64>()?, Device::open_default()?.protection_domain()?);

    let (mut admin, controller) = Queue::connect(&domain, target, nqn, 0, ANY_CONTROLLER)?;
    admin.execute(
        FABRICS,
        &[(4, &[PROPERTY_SET]), (44, &CC.to_le_bytes()), (48, &ENABLE.to_le_bytes())],
        &mut [],
    )?;
    // Its low bits are "ready" and "failed".
    while admin.execute(FABRICS, &[(4, &[PROPERTY_GET]), (44, &CSTS.to_le_bytes())], &mut [])? & 3 == 0 {
        std::thread::sleep(Duration::from_millis(10));
    }
    let mut namespace = [0; 4096];
    admin.execute(IDENTIFY, &[(4, &NAMESPACE.to_le_bytes())], &mut namespace)?;
    let format = usize::from(namespace[26] & 0xf);
    let log_block_bytes @ 9..=20 = namespace[128 + 4 * format + 2] else {
        return Err("the subsystem has no namespace 1".into());
    };

    let (mut queue, _) = Queue::connect(&domain, target, nqn, 1, controller)?;
    let mut data = vec![0; 1 << log_block_bytes];
    queue.execute(READ, &[(4, &NAMESPACE.to_le_bytes()), (40, &block.to_le_bytes())], &mut data)?;
    Ok(std::io::stdout().write_all(&data)?)
}
