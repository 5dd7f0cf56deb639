//! Rail files, topology, and changes to a bond that is carrying traffic.

use std::fs;
use std::time::Duration;

use bareverbs::host::Host;
use bareverbs::rails::{BondOptions, Rail, RailState};
use bareverbs::testing::Fabric;

use crate::support::{PATIENCE, Pair, options, sim, tcp, wait_for};

const CLEAN: &str = r#"listen = "10.0.0.2:7000"
timeout = "100ms"
window = "8MiB"

[[rail]]
device = "0000:3b:00.1"
weight = 2

[[rail]]
device = "tcp:10.0.0.2"
name = "lan"
"#;

fn load(bytes: impl AsRef<[u8]>) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    BondOptions::load(&file).map(|options| format!("{options:?}")).map_err(|error| error.to_string())
}

#[test]
fn a_file_reads_as_the_builder_does_however_it_was_saved() {
    let built = BondOptions::default()
        .listen("10.0.0.2:7000".parse().unwrap())
        .timeout(Duration::from_millis(100))
        .window(8 << 20)
        .rail("3b:00.1".parse::<Rail>().unwrap().weight(2))
        .rail(Rail::tcp("10.0.0.2:0".parse().unwrap()).name("lan"));
    for text in [CLEAN.into(), CLEAN.replace('\n', "\r\n"), format!("\u{feff}{CLEAN}"), CLEAN.to_uppercase()]
    {
        assert_eq!(load(&text), Ok(format!("{built:?}")), "{text}");
    }
}

#[test]
fn a_bare_number_may_have_a_fraction() {
    for seconds in ["0.1", "1e-1", "+0.100_0"] {
        assert_eq!(load(CLEAN.replace("\"100ms\"", seconds)).unwrap(), load(CLEAN).unwrap());
    }
    assert_eq!(load(CLEAN.replace("\"8MiB\"", "0x80_0000")).unwrap(), load(CLEAN).unwrap());
}

#[test]
fn a_file_past_the_limit_is_refused() {
    let keys: String = (0..100_000).map(|key| format!("key{key} = 1\n")).collect();
    assert!(load(&keys).unwrap_err().contains("longer than 1 MiB"));
    assert!(BondOptions::load("/dev/zero").unwrap_err().to_string().contains("longer than 1 MiB"));
    let padded = |len: usize| format!("{CLEAN}{}", "#".repeat(len - CLEAN.len()));
    assert!(load(padded(1 << 20)).is_ok() && load(padded((1 << 20) + 1)).is_err());
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (right, wrong, line, cause) in [
        ("\"100ms\"", "\"soon\"", 2, "must be a duration"),
        ("\"100ms\"", "\"0ms\"", 2, "between a millisecond and a year"),
        ("\"100ms\"", "nan", 2, "must be a duration"),
        ("\"100ms\"", "-0.5", 2, "must be a duration"),
        ("weight = 2", "weight = 2.5", 7, "1 to 255"),
        ("window", "Timeout", 3, "two spellings"),
        ("window", "widow", 3, "no key \"widow\""),
        ("3b:00.1", "3b.00.1", 6, "a PCI address"),
        ("weight = 2", "weight = 0", 7, "1 to 255"),
        ("weight = 2", "weight = 256", 7, "1 to 255"),
        ("weight = 2", "weight = = 2", 7, ""),
        ("weight = 2", "weight =\u{a0}2", 7, "U+00A0"),
        ("listen = ", "listen =\u{a0} ", 1, "U+00A0"),
        ("\"lan\"", "\u{201c}lan\u{201d}", 11, "U+201C"),
        ("device = \"tcp:10.0.0.2\"", "", 9, "needs a `device`"),
        ("tcp:10.0.0.2", "tcp:0.0.0.0", 10, "peers cannot dial"),
        ("tcp:10.0.0.2", "10.0.0.2", 10, "is written tcp:10.0.0.2"),
        ("\"lan\"", "\"rdma0\"", 11, "already"),
    ] {
        for newline in ["\n", "\r\n"] {
            let error = load(CLEAN.replace(right, wrong).replace('\n', newline)).unwrap_err();
            assert!(error.contains(&format!(", line {line}: ")) && error.contains(cause), "{wrong}: {error}");
        }
    }
    assert!(load("").unwrap_err().contains("no [[rail]]"));
    assert!(load(b"\n\xff\xfe").unwrap_err().contains("line 2: it must be saved as UTF-8"));
}

#[test]
fn messages_leave_by_the_rail_nearest_the_calling_core() {
    let root = tempfile::tempdir().unwrap();
    let nodes = root.path().join("sys/devices/system/node");
    for (node, cores, distances) in [("node0", "", "10 21"), ("node2", "0-3,4-9999", "21 10")] {
        fs::create_dir_all(nodes.join(node)).unwrap();
        fs::write(nodes.join(node).join("cpulist"), format!("{cores}\n")).unwrap();
        fs::write(nodes.join(node).join("distance"), distances).unwrap();
    }
    fs::write(nodes.join("online"), "0,2\n").unwrap();
    let rails = options().timeout(PATIENCE).rail(tcp().numa_node(0)).rail(tcp().numa_node(2));
    let pair = Pair::new(rails.clone().host(Host::at(root.path())), rails);
    (0..20).for_each(|_| pair.client.send(&pair.to_server, b"near").unwrap());
    assert_eq!(["tcp0", "tcp1"].map(|name| pair.rail(name).received_bytes), [0, 80]);
}

#[test]
fn rails_are_added_reweighted_drained_and_removed_under_traffic() {
    let fabric = Fabric::new();
    let pair = Pair::sims(&fabric, options(), 1);
    pair.streaming(|| {
        for (bond, name) in [(&pair.server, "name=server1"), (&pair.client, "name=client1")] {
            assert_eq!(bond.add_rail(sim(&fabric, name)).unwrap(), "rdma1");
        }
        pair.sees_traffic_on("rdma1");
        pair.client.reweight_rail("rdma1", 9).unwrap();
        wait_for(|| pair.rail("rdma1").share > 0.6);
        pair.client.drain_rail("rdma1", true).unwrap();
        wait_for(|| pair.rail("rdma1").state == RailState::Drained);
        pair.sees_traffic_on("rdma0");
        pair.client.drain_rail("RDMA1", false).unwrap();
        pair.server.remove_rail("rdma0").unwrap();
        wait_for(|| pair.client.status(&pair.to_server).unwrap().len() == 1);
        pair.sees_traffic_on("rdma1");
    });
    assert!(pair.server.remove_rail("rdma0").unwrap_err().to_string().contains("[\"rdma1\"]"));
}
