//! nicsim against Linux's Soft-RoCE.

use crate::Lab;
use crate::puppet::{Guest, datagrams, reliable, reliable_with_loss};

const SET_UP: &str = "modprobe -a crc32_generic rdma_rxe
    ip address add 10.1.0.1/24 dev wire0
    ip address add fd01::1/64 dev wire0 nodad
    for host in 10.1.0.2 fd01::2; do ip neighbour add $host lladdr 02:62:0a:01:00:02 dev wire0; done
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
        let domain = lab.open("", &format!("{LINK},{options}"));
        reliable(&mut guest, gid, &domain, &[1, 1023, 1024, 1025, 100_001]);
        datagrams(&mut guest, gid, &domain);
        assert_eq!(lab.counter("", "bad_icrc"), 0);
        println!("RC and UD with {gid}: {} frames from Soft-RoCE", lab.counter("", "received_frames"));
    }
    reliable_with_loss(&mut guest, GUEST_IPV4, &lab, LINK, [1, 3000, 50_000]);
    guest.end();
}
