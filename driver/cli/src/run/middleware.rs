//! Settings that make UCX and Open MPI use the device, where they would choose shared memory or TCP.

use std::process::Command;

const DEFAULTS: [(&str, &str); 7] = [
    ("UCX_TLS", "rc_verbs,ud_verbs,self"),
    // The device has no interface to route by, nor a netmask, so this makes every GID reachable.
    ("UCX_IB_ROCE_LOCAL_SUBNET", "y"),
    // A strong fence reads with a key that only UCX's own mlx5 code makes. UCX 1.13 would warn of the name.
    ("UCX_FENCE_MODE", "weak"),
    ("UCX_WARN_UNUSED_ENV_VARS", "n"),
    ("OMPI_MCA_pml", "ucx"),
    ("OMPI_MCA_pml_ucx_tls", "any"),
    ("OMPI_MCA_pml_ucx_devices", "any"),
];

/// Sets each one that the user has not.
pub fn set_defaults(command: &mut Command) {
    command.envs(DEFAULTS.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
}
