//! `bind` and `unbind` against a made-up machine.

use bareverbs::host::BindRecord;
use clap::Parser;

use super::fake_kernel::FakeKernel;
use super::sysfs::{PF, device};
use super::*;

const VF: &str = "0000:3b:01.0";

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    args: BindArgs,
}

impl FakeKernel {
    fn bind(&self, line: &str) -> Result<String, String> {
        let args = CommandLine::parse_from(["bind"].into_iter().chain(line.split(' '))).args;
        let bound = Transaction::run(&self.host, self, |transaction| rebind::bind(transaction, &args));
        bound.map(|address| address.to_string()).map_err(|failure| failure.to_string())
    }

    fn unbind(&self, address: &str) -> Result<String, String> {
        Transaction::run(&self.host, self, |transaction| {
            rebind::unbind(transaction, address.parse().unwrap())
        })
        .map_err(|failure| failure.to_string())
    }

    fn record(&self, address: &str) -> Option<BindRecord> {
        self.host.bind_record(address.parse().unwrap()).unwrap()
    }

    #[track_caller]
    fn assert_untouched(&self) {
        assert_eq!(self.driver(PF).as_deref(), Some("mlx5_core"));
        assert_eq!(self.attribute(PF, "driver_override"), "(null)");
        assert_eq!(self.attribute(PF, "sriov_drivers_autoprobe"), "1");
        assert_eq!(self.host.connectx_functions().unwrap().len(), 1);
        assert_eq!((self.record(PF), self.record(VF)), (None, None));
    }

    #[track_caller]
    fn assert_refuses(&self, line: &str, remedy: &str) {
        let message = self.bind(line).unwrap_err();
        assert!(message.contains(remedy), "{message}");
    }
}

#[test]
fn bind_records_the_interface_and_unbind_restores_the_driver() {
    let machine = FakeKernel::new();
    assert_eq!(machine.bind("--force 3B:00.0").unwrap(), PF);
    assert_eq!(machine.driver(PF).as_deref(), Some("vfio-pci"));
    let record = machine.record(PF).unwrap();
    let interface = record.interface.as_ref().unwrap();
    assert_eq!(
        network::describe(interface),
        "address 192.0.2.7/24, VLAN 100, MAC 0c:42:a1:00:00:0f, MTU 4200, gateway 192.0.2.1, static neighbours 1"
    );
    assert!(interface.neighbours.keys().map(ToString::to_string).eq(["192.0.2.8"]));

    machine.bind("--user alice 3b:00.0").unwrap();
    assert_eq!(machine.record(PF), Some(record), "a second bind keeps the record");
    assert_eq!(
        machine.commands.take(),
        [format!("chown -- alice {}", machine.host.group_node(40).display())]
    );

    assert!(machine.unbind(PF).unwrap().contains("back with mlx5_core"));
    machine.assert_untouched();
    assert!(machine.unbind(PF).unwrap().contains("nothing to do"));
}

#[test]
fn an_interface_that_is_up_needs_force() {
    let machine = FakeKernel::new();
    machine.assert_refuses(PF, "--force");
    machine.assert_untouched();
    machine.tree.write(device(PF, "net/ens1/flags"), "0x1002");
    machine.bind(PF).unwrap();
}

#[test]
fn each_obstacle_is_named_with_its_remedy() {
    let machine = FakeKernel::new();
    machine.assert_refuses("--vf --ip 192.0.2.7 3b:00.0", "an address of its own");
    machine.assert_refuses("--vf --vfs 5 3b:00.0", "more than the 4");
    machine.assert_refuses("3c:00.0", "no PCI function");
    machine.tree.write(device(PF, "sriov_totalvfs"), "0");
    machine.assert_refuses("--vf 3b:00.0", "SRIOV_EN=1");
    machine.tree.remove(device(PF, "iommu_group"));
    machine.assert_refuses("--force 3b:00.0", "no IOMMU");
    machine.assert_untouched();
    machine.tree.add_function("0000:00:1f.0", "0x8086", "0x1234", 1);
    machine.assert_refuses("00:1f.0", "no ConnectX (its id is 8086:1234)");
}

#[test]
fn a_vf_is_made_and_addressed_while_the_pf_stays_up() {
    let machine = FakeKernel::new();
    assert_eq!(machine.bind("--vf --vfs 2 --ip 192.0.2.20 3b:00.0").unwrap(), VF);
    assert_eq!(machine.driver(PF).as_deref(), Some("mlx5_core"));
    assert_eq!(machine.driver(VF).as_deref(), Some("vfio-pci"));
    assert_eq!(machine.commands.take(), ["ip link set dev ens1 vf 0 mac 02:62:c0:00:02:14"]);
    assert_eq!(
        network::describe(&machine.record(VF).unwrap().interface.unwrap()),
        "address 192.0.2.20/24, VLAN 100, MAC 02:62:c0:00:02:14, MTU 4200, gateway 192.0.2.1, static neighbours 1"
    );

    let second = machine.bind("--vf 3b:00.0").unwrap();
    assert_eq!(machine.record(&second).unwrap().interface.unwrap().ip, None, "the PF keeps its address");
    machine.assert_refuses("--vf 3b:00.0", "every VF");
    machine.assert_refuses("--force 3b:00.0", "would destroy");

    assert!(machine.unbind(VF).unwrap().contains("no driver"));
    assert_eq!(machine.driver(&second).as_deref(), Some("vfio-pci"));
    assert!(machine.unbind(&second).unwrap().contains("SR-IOV is off"));
    machine.assert_untouched();
}

#[test]
fn a_representor_is_not_taken_for_the_pfs_interface() {
    let machine = FakeKernel::new();
    machine.tree.write(device(PF, "net/en0sf1/phys_port_name"), "pf0sf1");
    machine.tree.write(device(PF, "net/ens1/phys_port_name"), "p0");
    machine.bind("--vf --ip 192.0.2.20 3b:00.0").unwrap();
    assert!(machine.commands.take()[0].starts_with("ip link set dev ens1 vf 0 "));
    assert_eq!(machine.record(VF).unwrap().interface.unwrap().mtu, Some(4200));
}

#[test]
fn an_infiniband_vf_gets_guids() {
    let machine = FakeKernel::new();
    machine.tree.write(device(PF, "net/ens1/type"), "32");
    machine.bind("--vf 3b:00.0").unwrap();
    let settings: Vec<_> =
        machine.commands.take().iter().map(|line| line.split(' ').nth(7).unwrap().to_owned()).collect();
    assert_eq!(settings, ["node_guid", "port_guid", "state"]);
}

#[test]
fn a_failure_at_any_step_of_bind_is_rolled_back() {
    for line in ["--force --user alice 3b:00.0", "--vf --user alice 3b:00.0"] {
        let succeeds = |&step: &usize| {
            let machine = FakeKernel::new();
            machine.fail_after.set(Some(step));
            let Err(message) = machine.bind(line) else { return true };
            assert!(
                message.contains("injected") && !message.contains("failed too"),
                "{line}, {step}: {message}"
            );
            machine.assert_untouched();
            false
        };
        assert!((0..30).find(succeeds).unwrap() >= 7, "{line} took fewer steps than it must");
    }
}

#[test]
fn a_probe_that_binds_nothing_is_rolled_back() {
    let machine = FakeKernel::new();
    machine.vfio_declines.set(true);
    machine.assert_refuses("--force 3b:00.0", "did not take");
    machine.assert_untouched();
}

#[test]
fn a_failure_at_any_step_of_unbind_leaves_the_function_bound() {
    let machine = FakeKernel::new();
    machine.bind("--force 3b:00.0").unwrap();
    for step in 0..3 {
        machine.fail_after.set(Some(step));
        assert!(machine.unbind(PF).unwrap_err().contains("injected"));
        assert_eq!(machine.driver(PF).as_deref(), Some("vfio-pci"));
        assert!(machine.record(PF).is_some());
    }
}

#[test]
fn unbind_names_the_process_that_has_the_function() {
    let machine = FakeKernel::new();
    machine.bind("--force 3b:00.0").unwrap();
    machine.tree.link("proc/4242/fd/5", "dev/vfio/40");
    machine.tree.write("proc/4242/comm", "trainer");
    assert!(machine.unbind(PF).unwrap_err().contains("process 4242 (trainer)"));
}

#[test]
fn unbind_mends_a_bind_that_was_killed_or_that_left_no_record() {
    let machine = FakeKernel::new();
    machine.bind("--force 3b:00.0").unwrap();
    machine.tree.set_driver(PF, None);
    machine.unbind(PF).unwrap();
    machine.assert_untouched();

    machine.bind("--force 3b:00.0").unwrap();
    machine.tree.remove("run");
    machine.unbind(PF).unwrap();
    machine.assert_untouched();
}
