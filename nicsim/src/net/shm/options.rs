//! Which fabric to join, and as whom.

use std::net::Ipv4Addr;

use crate::error::Error;
use crate::port::LinkLayer;

/// The longest name, so that a socket's path stays within the kernel's limit.
const MAX_FABRIC_NAME: usize = 48;

/// Which fabric to join, and as whom. A [`Config`](crate::Config) holds one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FabricOptions {
    pub(crate) name: Option<String>,
    pub(crate) address: Option<Ipv4Addr>,
    /// The function's name.
    pub(crate) function: Option<String>,
    pub(crate) link_layer: LinkLayer,
}

/// A fabric's name becomes part of a path. `origin` is the option or the variable that gave it.
pub(crate) fn check_fabric_name(origin: &str, name: &str) -> Result<(), Error> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if plain && !name.starts_with('.') && (1..=MAX_FABRIC_NAME).contains(&name.len()) {
        return Ok(());
    }
    let expected =
        format!("a name has 1 to {MAX_FABRIC_NAME} letters, digits, '-', '_' or '.', and no dot first");
    Err(Error::bad_option(&format!("{origin}={name}"), &expected))
}
