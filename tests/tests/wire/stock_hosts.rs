//! ARP and neighbour discovery with Linux hosts that have no setting for bareverbs. They take minutes.

use crate::Lab;
use crate::puppet::{Guest, as_strangers, reliable_with_loss};

const TOOLS: [&str; 4] = ["--package", "iputils-arping", "--package", "ndisc6"];
const SIZES: [usize; 2] = [1, 5000];

/// The guest has the addresses 10.0.0.1 and fd00::1 on `interface`. The host's function has `options`.
fn meet(guest: &mut Guest, interface: &str, lab: &Lab, options: &str) {
    guest.shell(&format!(
        "modprobe 8021q
        ip link add link {interface} name tagged up type vlan id 7
        ip address add 10.7.0.1/24 dev tagged
        ip address add fd07::1/64 dev tagged
        until [[ $(ibv_devinfo -v) == *fd07::1* ]]; do sleep 0.1; done"
    ));
    for (number, (ours, theirs, vlan)) in [
        ("10.0.0.2", "::ffff:10.0.0.1", 0),
        ("fd00::2", "fd00::1", 0),
        ("10.7.0.2", "::ffff:10.7.0.1", 7),
        ("fd07::2", "fd07::1", 7),
    ]
    .into_iter()
    .enumerate()
    {
        let (mac, interface) =
            (format!("B8:59:9F:00:00:0{number}"), if vlan == 0 { interface } else { "tagged" });
        let domain = lab.open("", &format!("{options},ip={ours},vlan={vlan},mac={mac}"));
        as_strangers(guest, theirs, &domain, &SIZES);
        let answer = guest.shell(&match ours.contains(':') {
            true => format!("ndisc6 -1 -w 10000 {ours} {interface}"),
            false => format!("arping -c 2 -w 20 -I {interface} {ours}"),
        });
        assert!(answer.contains(&mac), "{answer}");
        println!("RC and UD from {ours} on VLAN {vlan}: {answer}");
    }
    reliable_with_loss(guest, "::ffff:10.0.0.1", lab, &format!("{options},ip=10.0.0.2"), [1, 3000, 50_000]);
}

#[test]
#[ignore = "needs the guest rig"]
fn linuxs_driver_on_the_same_fabric() {
    let lab = Lab::new();
    let nic = format!("eth,name=b,fabric={}", lab.fabric(""));
    let mut guest =
        Guest::boot(&[&["--driver", "mlx5", "--nic", &nic, "--timeout", "900"], &TOOLS[..]].concat(), "");
    meet(&mut guest, "nic0", &lab, "name=a,mtu=1024");
    guest.end();
}

#[test]
#[ignore = "needs the guest rig"]
fn soft_roce_on_the_link_and_behind_a_router() {
    const LINK: &str = "mtu=1024,unix=~/host,peer=~/guest";
    let lab = Lab::new();
    let [theirs, ours] = ["guest", "host"].map(|name| lab.path(name).display().to_string());
    let rig = [&["--nic", "none", "--wire", &theirs, &ours, "--timeout", "900"], &TOOLS[..]].concat();
    let mut guest = Guest::boot(
        &rig,
        "modprobe -a crc32_generic rdma_rxe
        ip address add 10.0.0.1/24 dev wire0
        ip address add fd00::1/64 dev wire0
        rdma link add rxe0 type rxe netdev wire0",
    );
    meet(&mut guest, "wire0", &lab, LINK);
    guest.end();

    // Soft-RoCE works only in the first namespace, so the router is in another.
    let mut guest = Guest::boot(
        &rig,
        "modprobe -a crc32_generic rdma_rxe veth
        ip netns add router
        ip link set wire0 netns router
        ip link add name inner up type veth peer name outer netns router
        for address in '10.0.0.1/24 dev wire0' 'fd00::1/64 dev wire0' '10.9.0.1/24 dev outer' 'fd09::1/64 dev outer'; do
            ip -netns router address add $address
        done
        for interface in wire0 outer; do ip -netns router link set $interface up; done
        ip netns exec router sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
        ip address add 10.9.0.9/24 dev inner
        ip address add fd09::9/64 dev inner
        ip route add 10.0.0.0/24 via 10.9.0.1
        ip route add fd00::/64 via fd09::1
        rdma link add rxe0 type rxe netdev inner",
    );
    for (options, theirs) in
        [("ip=10.0.0.2/24,gateway=10.0.0.1", "::ffff:10.9.0.9"), ("ip=fd00::2/64,gateway=fd00::1", "fd09::9")]
    {
        as_strangers(&mut guest, theirs, &lab.open("", &format!("{LINK},{options}")), &SIZES);
        println!("RC and UD with {options}");
    }
    guest.end();
}
