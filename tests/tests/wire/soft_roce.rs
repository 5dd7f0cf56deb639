//! nicsim against Linux's Soft-RoCE.

use crate::Lab;
use crate::puppet::{Guest, as_strangers, reliable_with_loss};

const SET_UP: &str = "modprobe -a crc32_generic rdma_rxe
    ip address add 10.1.0.1/24 dev wire0
    ip address add fd01::1/64 dev wire0 nodad
    rdma link add rxe0 type rxe netdev wire0";
const LINK: &str = "address=10.1.0.2,mtu=1024,unix=~/host,peer=~/guest";
const GUEST_IPV4: &str = "::ffff:10.1.0.1";

#[test]
#[ignore = "needs the guest rig"]
fn both_directions_verify_and_again_with_loss() {
    let lab = Lab::new();
    let [theirs, ours] = ["guest", "host"].map(|name| lab.path(name).display().to_string());
    let mut guest = Guest::boot(&["--nic", "none", "--wire", &theirs, &ours], SET_UP);
    for (gid, options) in [(GUEST_IPV4, ""), ("fd01::1", "ip=fd01::2/64")] {
        let domain = lab.open("", &format!("{LINK},mac=b8:59:9f:00:00:02,{options}"));
        as_strangers(&mut guest, gid, &domain, &[1, 1023, 1024, 1025, 100_001]);
        assert_eq!(lab.counter("", "bad_icrc"), 0);
        println!("RC and UD with {gid}: {} frames from Soft-RoCE", lab.counter("", "received_frames"));
    }
    reliable_with_loss(&mut guest, GUEST_IPV4, &lab, LINK, [1, 3000, 50_000]);
    guest.end();
}
