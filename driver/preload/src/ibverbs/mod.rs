//! libibverbs. Functions that take no object, such as `ibv_wc_status_str`, are left to the installed library.

mod address;
mod builder;
mod channel;
mod context;
mod cq;
mod device;
mod events;
mod function;
mod inbox;
mod memory;
mod modify;
mod neighbours;
mod object;
mod poll;
mod post;
mod probed;
mod qp;
mod query;
mod refused;
mod srq;

pub use channel::{ibv_create_comp_channel, ibv_destroy_comp_channel};
pub use context::{device_of, ibv_open_device, learn_neighbour};
pub use cq::{ibv_create_cq, ibv_destroy_cq};
pub use device::{ibv_free_device_list, ibv_get_device_list, listed};
pub use memory::ibv_alloc_pd;
pub use modify::{ibv_modify_qp, mtu_code};
pub use qp::{create_qp_ex, ibv_destroy_qp};
pub use srq::{ibv_create_srq, ibv_destroy_srq};

/// Each device has one port, with one GID and one partition.
const PORT: u8 = 1;
