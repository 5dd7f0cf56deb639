//! bareverbs on the host against Linux's mlx5 driver in a guest, each on an InfiniBand function of its own.

use crate::Lab;
use crate::puppet::{Guest, datagrams, reliable, reliable_with_loss};

/// The name puts it before the guest's function in the fabric's list.
const HOST: &str = "ib,name=a";

#[test]
#[ignore = "needs the guest rig"]
fn both_directions_verify_and_again_with_loss() {
    let lab = Lab::new();
    let kernel = std::env::var("BAREVERBS_GUEST_KERNEL").unwrap_or("6.12".into());
    let nic = format!("ib,name=b,fabric={}", lab.fabric(""));
    let mut guest = Guest::boot(&["--kernel", &kernel, "--driver", "mlx5", "--nic", &nic], "");
    let gid = guest.ask("gid");
    {
        let domain = lab.open("", HOST);
        reliable(&mut guest, &gid, &domain, &[1, 4095, 4096, 4097, 400_001]);
        datagrams(&mut guest, &gid, &domain);
        println!("RC and UD: {} frames from Linux's driver", lab.counter("", "received_frames"));
    }
    reliable_with_loss(&mut guest, &gid, &lab, HOST, [1, 12_000, 200_000]);
    guest.end();
}
