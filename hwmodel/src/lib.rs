//! The ConnectX (mlx5) programming interface: registers, commands, queue entries and RoCE headers.
