//! Settings that make UCX and Open MPI use the device, where they would choose shared memory or TCP.

use std::process::Command;

const DEFAULTS: [(&str, &str); 5] = [
    ("UCX_TLS", "rc_verbs,ud_verbs,self"),
    ("UCX_IB_ROCE_LOCAL_SUBNET", "y"),
    ("OMPI_MCA_pml", "ucx"),
    ("OMPI_MCA_pml_ucx_tls", "any"),
    ("OMPI_MCA_pml_ucx_devices", "any"),
];

/// Sets each one that the user has not.
pub fn set_defaults(command: &mut Command) {
    command.envs(DEFAULTS.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
}
