//! RDMA with no kernel RDMA stack: a ConnectX (mlx5) driver for VFIO and for a software device.

pub mod host;
