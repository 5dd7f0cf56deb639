//! `devices` and `doctor`, run on made-up machines.

#[path = "support/sysfs.rs"]
mod sysfs;

use std::process::Command;

use serde_json::Value;
use sysfs::{PF, Tree, device};

/// The exit code, and the objects printed.
fn run(tree: &Tree, args: &[&str]) -> (i32, Vec<Value>) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bareverbs"));
    let output = command.args(args).args(["--json", "--sysroot"]).arg(tree.root()).output().unwrap();
    let objects = serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap);
    (output.status.code().unwrap(), objects.collect())
}

fn bound_card() -> Tree {
    let tree = Tree::with_card();
    tree.set_driver(PF, Some("vfio-pci"));
    tree.write("dev/vfio/40", "");
    tree
}

/// Spoils a healthy machine, and expects that to be `doctor`'s only complaint.
#[track_caller]
fn assert_diagnosis(check: &str, status: &str, remedy: &str, spoil: impl FnOnce(&Tree)) {
    let tree = bound_card();
    spoil(&tree);
    let (code, mut findings) = run(&tree, &["doctor"]);
    findings.retain(|finding| finding["status"] != "ok");
    let [finding] = &findings[..] else { panic!("{findings:#?}") };
    assert_eq!((finding["check"].as_str(), finding["status"].as_str()), (Some(check), Some(status)));
    assert!(finding["remedy"].as_str().unwrap().contains(remedy), "{finding}");
    assert_eq!(code, i32::from(status == "fail"));
}

#[test]
fn devices_lists_the_simulator_and_only_connectx_functions() {
    let tree = Tree::with_card();
    tree.add_function("0000:00:1f.0", "0x8086", "0x1017", 1);
    tree.add_function("0000:5e:00.0", "0x15b3", "0x1015", 2);
    let (code, devices) = run(&tree, &["devices"]);
    assert_eq!(code, 0);
    assert_eq!((&devices[0]["device"], &devices[0]["ready"]), (&"sim".into(), &true.into()));
    let cards: Vec<_> = devices.iter().filter(|device| device["bus"] == "pci").collect();
    let [card, old] = cards[..] else { panic!("{cards:#?}") };
    let facts =
        ["device", "model", "driver", "iommu_group", "numa_node", "ready"].map(|key| card[key].to_string());
    assert_eq!(facts.join(" "), r#""0000:3b:00.0" "ConnectX-6 Dx" "mlx5_core" 40 1 false"#);
    assert_eq!((&old["status"], &old["numa_node"]), (&"older than ConnectX-5".into(), &Value::Null));
}

#[test]
fn doctor_passes_a_ready_card_and_a_machine_with_none() {
    let tree = bound_card();
    for _ in ["with the card", "without it"] {
        let (code, findings) = run(&tree, &["doctor"]);
        assert!(code == 0 && findings.len() >= 2, "{findings:#?}");
        assert!(findings.iter().all(|finding| finding["status"] == "ok"), "{findings:#?}");
        tree.remove("sys");
    }
}

#[test]
fn doctor_gives_the_remedy_for_each_problem() {
    assert_diagnosis("iommu", "fail", "intel_iommu=on", |tree| tree.remove(device(PF, "iommu_group")));
    assert_diagnosis("driver", "warn", "bind --vf 0000:3b:00.0", |tree| {
        tree.set_driver(PF, Some("mlx5_core"))
    });
    assert_diagnosis("permissions", "fail", "--device /dev/vfio/40", |tree| tree.remove("dev/vfio/40"));
    assert_diagnosis("link", "warn", "x16", |tree| tree.write(device(PF, "current_link_width"), "8"));
    assert_diagnosis("huge-pages", "warn", "transparent_hugepage", |tree| tree.remove("proc/meminfo"));
    assert_diagnosis("fork", "warn", "5.12", |tree| tree.write("proc/sys/kernel/osrelease", "5.10.0-33"));
    assert_diagnosis("vfio", "fail", "modprobe", |tree| tree.remove("sys/bus/pci/drivers/vfio-pci"));
    assert_diagnosis("owner", "warn", "stop that process", |tree| tree.link("proc/7/fd/3", "dev/vfio/40"));
    assert_diagnosis("record", "fail", "rm ", |tree| tree.write(format!("run/bareverbs/{PF}.toml"), "?"));
    assert_diagnosis("memlock", "fail", "--memlock=unlimited", |tree| {
        tree.write(
            "proc/self/limits",
            "Max locked memory         8388608              8388608              bytes",
        );
    });
    assert_diagnosis("group", "fail", "0000:3a:00.1/driver/unbind", |tree| {
        for (address, driver) in [("0000:3a:00.0", "pcieport"), ("0000:3a:00.1", "nvme")] {
            tree.add_function(address, "0x8086", "0x1234", 40);
            tree.set_driver(address, Some(driver));
        }
    });
}

#[test]
fn doctor_sees_through_an_iommu_that_protects_nothing() {
    assert_diagnosis("iommu", "fail", "intel_iommu=on", |tree| {
        tree.write("sys/kernel/iommu_groups/40/name", "vfio-noiommu")
    });
    for (allowed, status) in [("N", "fail"), ("Y", "warn")] {
        assert_diagnosis("interrupts", status, "intremap", |tree| {
            tree.write("proc/interrupts", " 24:  0  PCI-MSI  0-edge  mlx5_async0\nLOC:  9  Local timer");
            tree.write("sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts", allowed);
        });
    }
}

#[test]
fn doctor_follows_a_vfs_frames_through_its_pf() {
    const VF: &str = "0000:3b:01.1";
    let diagnosis = |changes: &[(&str, &str)], bridged: bool| {
        let tree = Tree::with_card();
        for (index, vf) in ["0000:3b:01.0", VF].into_iter().enumerate() {
            tree.add_function(vf, "0x15b3", "0x101e", 50 + index as u32);
            tree.link(device(PF, &format!("virtfn{index}")), device(vf, ""));
            tree.link(device(vf, "physfn"), device(PF, ""));
        }
        tree.set_driver(VF, Some("vfio-pci"));
        tree.write("dev/vfio/51", "");
        changes.iter().for_each(|(path, text)| tree.write(device(PF, &format!("net/{path}")), text));
        if bridged {
            tree.link(device(PF, "net/a1/master"), "sys/class/net/br0");
        }
        let (_, mut findings) = run(&tree, &["doctor", VF]);
        findings.retain(|finding| finding["status"] != "ok");
        findings
            .iter()
            .map(|finding| format!("{} {}", finding["status"], finding["remedy"]))
            .collect::<String>()
    };
    let switchdev = |flags| {
        [
            ("a0/phys_port_name", "pf0vf0"),
            ("a0/flags", "0x1002"),
            ("a1/phys_port_name", "pf0vf1"),
            ("a1/flags", flags),
        ]
    };
    assert_eq!(diagnosis(&[("ens1/carrier", "1")], false) + &diagnosis(&switchdev("0x1003"), true), "");
    for (found, expected) in [
        (diagnosis(&[("ens1/flags", "0x1002")], false), r#""fail" "sudo ip link set ens1 up"#),
        (diagnosis(&[("ens1/carrier", "0")], false), r#""fail" "check the cable"#),
        (diagnosis(&switchdev("0x1002"), true), r#""fail" "`sudo ip link set a1 up"#),
        (diagnosis(&switchdev("0x1003"), false), r#""warn" "put it in a bridge"#),
    ] {
        assert!(found.starts_with(expected), "{found}");
    }
}

#[test]
fn doctor_fails_for_a_named_function_that_is_not_ready() {
    let tree = Tree::with_card();
    assert_eq!(run(&tree, &["doctor", "3B:00.0"]).0, 1);
    assert_eq!(run(&tree, &["doctor", "3c:00.0"]).0, 1);
    assert_eq!(run(&tree, &["doctor", "eth0"]).0, 2);
}

#[test]
fn a_missing_sysroot_is_not_taken_for_a_machine_without_cards() {
    for subcommand in ["devices", "doctor"] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_bareverbs"));
        let output = command.args([subcommand, "--sysroot", "/nonexistent"]).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{subcommand}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("expected a directory"));
    }
}

#[test]
fn a_bad_fabric_name_is_blamed_on_its_variable() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bareverbs"));
    let output = command.arg("doctor").env("BAREVERBS_FABRIC", "a/b").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("BAREVERBS_FABRIC=a/b"), "{output:?}");
}

#[test]
fn doctor_says_why_nothing_is_cached() {
    let output = Command::new(env!("CARGO_BIN_EXE_bareverbs")).arg("doctor").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    let line = text.lines().find(|line| line.split_whitespace().nth(1) == Some("cache")).expect(&text);
    match bareverbs::cache::monitor() {
        Ok(()) => assert!(line.starts_with("ok"), "{line}"),
        Err(reason) => assert!(line.starts_with("warn") && line.ends_with(&reason.to_string()), "{line}"),
    }
}
