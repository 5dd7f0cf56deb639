//! What `bareverbs bind` notes about a function before its kernel driver, and so its interface, goes away.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Read};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use hwmodel::Mac;
use serde::{Deserialize, Serialize};

use super::{Host, HostError, PciAddress};

/// Under /run, so that a record ends at reboot together with the binding.
const DIRECTORY: &str = "/run/bareverbs";
/// Room for some 400,000 neighbours.
const MAX_MIB: u64 = 16;

/// The state of a function before it was bound to vfio-pci.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct BindRecord {
    /// The kernel driver to go back to.
    pub previous_driver: Option<String>,
    /// Whether `bind --vf` turned SR-IOV on to make this function.
    pub created: bool,
    /// Its place on the network, from which the device's options take their defaults.
    pub interface: Option<InterfaceRecord>,
}

/// A function's place on the network.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct InterfaceRecord {
    /// The kernel interface that these values come from: for a new VF, its PF's.
    pub name: String,
    /// The function's own MAC address.
    #[serde(with = "mac_text", skip_serializing_if = "Option::is_none")]
    pub mac: Option<Mac>,
    /// The interface's MTU: that of Ethernet, not the RDMA path's.
    pub mtu: Option<u32>,
    /// The source address.
    pub ip: Option<IpAddr>,
    /// The length of the prefix that `ip` shares with peers that need no router.
    pub prefix_len: Option<u8>,
    /// The VLAN that `ip` is on.
    pub vlan: Option<u16>,
    /// The router for all other peers.
    pub gateway: Option<IpAddr>,
    /// That router's MAC address, if it is not to be asked for. `bind` leaves it out.
    #[serde(with = "mac_text", skip_serializing_if = "Option::is_none")]
    pub next_hop: Option<Mac>,
    /// The kernel's static neighbours.
    #[serde(with = "neighbours_text")]
    pub neighbours: BTreeMap<IpAddr, Mac>,
}

#[doc(hidden)]
impl Host {
    /// The file that holds the record for `address`.
    pub fn bind_record_path(&self, address: PciAddress) -> PathBuf {
        self.path(format!("{DIRECTORY}/{address}.toml"))
    }

    /// What `bind` recorded; nothing if the function was bound some other way.
    pub fn bind_record(&self, address: PciAddress) -> Result<Option<BindRecord>, HostError> {
        let path = self.bind_record_path(address);
        let text = match read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.map_err(HostError::io("read", &path))?,
        };
        toml::from_str(&text)
            .map_err(|error| HostError::BadRecord { path, reason: error.message().to_owned() })
    }

    /// Replaces the record for `address` in one step. Every user may read it, whatever the umask.
    pub fn save_bind_record(&self, address: PciAddress, record: &BindRecord) -> Result<(), HostError> {
        let path = self.bind_record_path(address);
        let save = || {
            let directory = self.path(DIRECTORY);
            if !directory.exists() {
                fs::create_dir_all(&directory)?;
                fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
            }
            let draft = path.with_extension("new");
            fs::write(&draft, toml::to_string(record).map_err(io::Error::other)?)?;
            fs::set_permissions(&draft, Permissions::from_mode(0o644))?;
            fs::rename(&draft, &path)
        };
        save().map_err(HostError::io("write", &path))
    }

    /// Forgets the record for `address`, if there is one.
    pub fn remove_bind_record(&self, address: PciAddress) -> Result<(), HostError> {
        let path = self.bind_record_path(address);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.map_err(HostError::io("remove", &path)),
        }
    }
}

/// With `--sysroot` it can be any file.
fn read(path: &Path) -> io::Result<String> {
    let found = path.metadata()?;
    if !found.is_file() || found.len() > MAX_MIB << 20 {
        return Err(io::Error::other(format!("a record is a regular file of at most {MAX_MIB} MiB")));
    }
    io::read_to_string(fs::File::open(path)?.take(MAX_MIB << 20))
}

mod mac_text {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Mac;

    pub fn parse<E: Error>(text: &str) -> Result<Mac, E> {
        text.parse().map_err(|_| E::custom(format!("{text:?} is not a MAC address")))
    }

    pub fn serialize<S: Serializer>(mac: &Option<Mac>, serializer: S) -> Result<S::Ok, S::Error> {
        mac.map(|mac| mac.to_string()).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Mac>, D::Error> {
        parse(&String::deserialize(deserializer)?).map(Some)
    }
}

mod neighbours_text {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::{BTreeMap, IpAddr, Mac, mac_text};

    type Table = BTreeMap<IpAddr, Mac>;

    pub fn serialize<S: Serializer>(table: &Table, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(table.iter().map(|(ip, mac)| (ip.to_string(), mac.to_string())))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Table, D::Error> {
        let table = BTreeMap::<IpAddr, String>::deserialize(deserializer)?;
        table.into_iter().map(|(ip, mac)| Ok((ip, mac_text::parse(&mac)?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_survives_its_file_and_damage_is_named() {
        let root = tempfile::tempdir().unwrap();
        let (host, address) = (Host::at(root.path()), "3b:00.0".parse().unwrap());
        assert_eq!(host.bind_record(address).unwrap(), None);

        let mac: Mac = "02:00:00:00:00:01".parse().unwrap();
        let interface = InterfaceRecord {
            name: "eth\"0".into(),
            mac: Some(mac),
            ip: "192.0.2.7".parse().ok(),
            vlan: Some(100),
            neighbours: ["192.0.2.1", "2001:db8::1"].map(|ip| (ip.parse().unwrap(), mac)).into(),
            ..Default::default()
        };
        let record = BindRecord {
            previous_driver: Some("mlx5_core".into()),
            created: false,
            interface: Some(interface),
        };
        host.save_bind_record(address, &record).unwrap();
        assert_eq!(host.bind_record(address).unwrap(), Some(record));

        fs::write(host.bind_record_path(address), "[interface]\nmac = \"02:00\"").unwrap();
        let message = host.bind_record(address).unwrap_err().to_string();
        assert!(message.contains("0000:3b:00.0.toml") && message.contains("not a MAC address"), "{message}");

        fs::write(host.bind_record_path(address), "#".repeat(17 << 20)).unwrap();
        let message = host.bind_record(address).unwrap_err().to_string();
        assert!(message.contains("at most 16 MiB"), "{message}");

        host.remove_bind_record(address).unwrap();
        assert_eq!(host.bind_record(address).unwrap(), None);
    }
}
