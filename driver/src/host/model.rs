//! The PCI ids of the mlx5 family.

const MELLANOX: u16 = 0x15b3;

/// A member of the mlx5 family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Model {
    device_id: u16,
    name: &'static str,
    is_virtual: bool,
}

const fn physical(device_id: u16, name: &'static str) -> Model {
    Model { device_id, name, is_virtual: false }
}

const fn virtual_function(device_id: u16, name: &'static str) -> Model {
    Model { device_id, name, is_virtual: true }
}

const CONNECTX_5: u16 = 0x1017;

const MODELS: &[Model] = &[
    physical(0x1011, "Connect-IB"),
    virtual_function(0x1012, "Connect-IB VF"),
    physical(0x1013, "ConnectX-4"),
    virtual_function(0x1014, "ConnectX-4 VF"),
    physical(0x1015, "ConnectX-4 Lx"),
    virtual_function(0x1016, "ConnectX-4 Lx VF"),
    physical(CONNECTX_5, "ConnectX-5"),
    virtual_function(0x1018, "ConnectX-5 VF"),
    physical(0x1019, "ConnectX-5 Ex"),
    virtual_function(0x101a, "ConnectX-5 Ex VF"),
    physical(0x101b, "ConnectX-6"),
    virtual_function(0x101c, "ConnectX-6 VF"),
    physical(0x101d, "ConnectX-6 Dx"),
    // The VFs of ConnectX-6 Dx and of every later card share this id.
    virtual_function(0x101e, "ConnectX VF"),
    physical(0x101f, "ConnectX-6 Lx"),
    physical(0x1021, "ConnectX-7"),
    physical(0x1023, "ConnectX-8"),
    physical(0x1025, "ConnectX-9"),
    physical(0x1027, "ConnectX-10"),
    physical(0x2101, "ConnectX-10 NVLink-C2C"),
    physical(0xa2d2, "BlueField"),
    virtual_function(0xa2d3, "BlueField VF"),
    physical(0xa2d6, "BlueField-2"),
    physical(0xa2dc, "BlueField-3"),
    physical(0xa2df, "BlueField-4"),
];

impl Model {
    /// The model with these PCI ids, if it is of the family.
    pub fn from_ids(vendor_id: u16, device_id: u16) -> Option<Self> {
        MODELS.iter().copied().find(|model| vendor_id == MELLANOX && model.device_id == device_id)
    }

    /// Its PCI device id.
    pub fn device_id(self) -> u16 {
        self.device_id
    }

    /// The product's name, such as `ConnectX-6 Dx`.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// Whether this is an SR-IOV virtual function.
    pub fn is_virtual(self) -> bool {
        self.is_virtual
    }

    /// Whether it speaks the interface of ConnectX-5 and later.
    pub fn is_supported(self) -> bool {
        self.device_id >= CONNECTX_5
    }
}
