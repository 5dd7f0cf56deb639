//! What was made on one device or in one domain is used on another.

use bareverbs::testing::{self, Fabric};
use bareverbs::{Buffer, ProtectionDomain, QpOptions, Result, Status};

use crate::support::*;

/// Makes a buffer of eight zeros, and hands it to a closure.
type Maker = fn(&ProtectionDomain, &mut dyn FnMut(Buffer)) -> Result<()>;

const MAKERS: [Maker; 3] = [
    |domain, work| domain.buffer(8).map(work),
    |domain, work| Ok(domain.adopt(OnePage([0; 8])).map(work)?),
    |domain, work| domain.lend_mut(&mut OnePage([0; 8]).0, |loan| loan.buffer().map(work)),
];

/// Two of these lie at the same offset in their pages, as their keys' addresses then do.
#[repr(align(4096))]
struct OnePage([u8; 8]);

impl AsMut<[u8]> for OnePage {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

#[test]
fn a_buffer_of_one_virtual_fabric_names_nothing_on_its_twin() {
    for make in MAKERS {
        let [(mut sender, mut receiver), (_, twin)] =
            [(); 2].map(|()| Fabric::virtual_time().pair().unwrap());
        let domain = receiver.domain().clone();
        let mut meet = |own: Buffer| {
            let mut post = |stray: Buffer| {
                assert_eq!(stray.segment().key, own.segment().key);
                receiver.receive(stray).unwrap();
                sender.send(b"intruder").unwrap();
                assert_eq!(receiver.wait().unwrap_err().status(), Some(Status::LocalProtection));
            };
            make(twin.domain(), &mut post).unwrap();
            assert!(own.iter().all(|&byte| byte == 0));
        };
        make(&domain, &mut meet).unwrap();
    }
}

#[test]
fn domains_of_two_virtual_fabrics_are_not_connected() {
    // Each has the other's address, so its queue pair would talk to itself.
    let [first, second] = [(); 2].map(|()| Fabric::virtual_time().domain().unwrap());
    assert_says(testing::connect(&first, &second, &QpOptions::default()).unwrap_err(), "different fabrics");
}
