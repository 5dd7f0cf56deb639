//! A software model of an NVIDIA ConnectX (mlx5) PCI function.
